"""A conversation's messages, as chat spells them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from substrate.api.calls import Refused
from substrate.api.openai.tools import Kind, check_type
from substrate.core.errors import RequestError
from substrate.core.generation import Message, join_content
from substrate.core.requests import Image
from substrate.core.tools import ToolCall

Detail = Literal["auto", "low", "high", "original"]
Label = Annotated[str, Meta(max_length=1000)]


class ImageUrl(msgspec.Struct):
    url: str
    detail: Detail | None = None

    def to_image(self) -> Image:
        return Image(self.url, "high" if self.detail == "original" else self.detail or "auto")


class Part(msgspec.Struct):
    type: Kind
    text: str | None = None
    image_url: ImageUrl | str | None = None


class FunctionCall(msgspec.Struct):
    name: Label
    arguments: str | dict[str, Any] | None = None  # Ollama's callers send an object


class ChatToolCall(msgspec.Struct):
    id: Label
    function: FunctionCall
    type: Kind | None = None


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: Label | None = None
    reasoning_content: str | None = None
    reasoning: str | dict[str, Any] | None = None
    function_call: Refused = None
    images: Refused = None
    audio: Refused = None

    def to_message(self) -> Message:
        if self.function_call:
            message = "function_call is not supported; send tool_calls"
            raise RequestError(message, code="unsupported_parameter", param="messages")
        if self.images or self.audio:
            message = "a message takes no `images` or `audio`; send an image as an image_url part of its content"
            raise RequestError(message, code="unsupported_parameter", param="messages")
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise RequestError(f"a {self.role} message needs content, and takes no tool_calls", param="messages")
        if self.role == "tool" and not self.tool_call_id:
            raise RequestError("a tool message needs the tool_call_id that it answers", param="messages")
        parts = list(map(_part, self.content)) if isinstance(self.content, list) else [self.content or ""]
        return Message(
            "system" if self.role == "developer" else self.role,
            join_content(*parts),
            self.name,
            tuple(map(_call, self.tool_calls or ())),
            self.tool_call_id,
            self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else None),
        )


def _part(part: Part) -> str | Image:
    if part.type == "text" and part.text is not None:
        return part.text
    if part.type == "image_url" and part.image_url is not None:
        return (ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url).to_image()
    message = f"a part of type {part.type!r} is not taken; send `text` or `image_url`, each with the field of that name"
    raise RequestError(message, param="messages")


def _call(call: ChatToolCall) -> ToolCall:
    check_type(call.type or "function", "messages")
    given = call.function.arguments or ""
    return ToolCall(
        call.id, call.function.name, given if isinstance(given, str) else msgspec.json.encode(given).decode()
    )
