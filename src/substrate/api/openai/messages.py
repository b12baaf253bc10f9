"""The messages of a chat request, and what each becomes in a conversation."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from substrate.api.calls import Refused
from substrate.api.openai.parameters import (
    TypeName,
    check_type,
)
from substrate.core.errors import RequestError
from substrate.core.generation import Message, join_content
from substrate.core.requests import Image
from substrate.core.tools import ToolCall

Detail = Literal["auto", "low", "high", "original"]
Label = Annotated[str, Meta(max_length=1000)]

_TEXT_PARTS = "text", "input_text", "output_text"
_THINKING_PARTS = "thinking", "reasoning", "redacted_thinking"  # the last is sealed for another server's model


class ImageUrl(Struct):
    url: str
    detail: Detail | None = None

    def to_image(self) -> Image:
        return Image(self.url, "high" if self.detail == "original" else self.detail or "auto")


class Thought(Struct):
    text: str = ""


class Part(Struct):
    type: TypeName
    text: str | None = None
    image_url: ImageUrl | str | None = None
    refusal: str | None = None
    thinking: str | list[Thought] | None = None  # Anthropic's is a text, and Mistral's a list
    reasoning: str | None = None

    def to_thinking(self) -> str:
        given = self.thinking or self.reasoning or self.text or ""
        return given if isinstance(given, str) else "".join(each.text for each in given)


class FunctionCall(Struct):
    name: Label
    arguments: str | dict[str, Any] | None = None  # Ollama's callers send an object


class ChatToolCall(Struct):
    function: FunctionCall
    id: Label | None = None
    type: TypeName | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: Label | None = None
    reasoning_content: str | None = None
    reasoning: str | dict[str, Any] | None = None
    thinking: str | dict[str, Any] | None = None  # Ollama's
    refusal: str | None = None
    prefix: bool | None = None  # Mistral's and DeepSeek's continue_final_message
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
        given = self.content if isinstance(self.content, list) else [Part("text", self.content or self.refusal or "")]
        thinking_parts = _THINKING_PARTS if self.role == "assistant" else ()
        thoughts = "\n".join(filter(None, (part.to_thinking() for part in given if part.type in thinking_parts)))
        reasonings = self.reasoning_content, self.reasoning, self.thinking, thoughts
        return Message(
            "system" if self.role == "developer" else self.role,
            join_content(*(_part(part) for part in given if part.type not in thinking_parts)),
            self.name,
            tuple(map(_call, self.tool_calls or ())),
            self.tool_call_id,
            next((each for each in reasonings if each and isinstance(each, str)), None),
        )


def with_call_ids(given: Iterable[Message], param: str) -> tuple[Message, ...]:
    """Some servers give calls no ids. Such a call gets one from its place, and results answer the calls in order."""
    messages, waiting = list[Message](), OrderedDict[str | None, None]()
    for place, message in enumerate(given):
        if message.calls:
            calls = tuple(replace(call, id=call.id or f"call_{place}_{n}") for n, call in enumerate(message.calls))
            message, waiting = replace(message, calls=calls), OrderedDict.fromkeys(call.id for call in calls)
        elif message.role == "tool" and not message.call_id:
            if not waiting:
                raise RequestError("a tool's result needs the tool_call_id or call_id that it answers", param=param)
            message = replace(message, call_id=waiting.popitem(last=False)[0])
        else:
            waiting.pop(message.call_id, None)
        messages.append(message)
    return tuple(messages)


def _part(part: Part) -> str | Image:
    if part.type in _TEXT_PARTS and part.text is not None:
        return part.text
    if part.type == "refusal" and part.refusal is not None:
        return part.refusal
    if part.type == "image_url" and part.image_url is not None:
        return (ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url).to_image()
    message = f"a part of type {part.type!r} is not taken; send `text` or `image_url`, each with the field of that name"
    raise RequestError(message, param="messages")


def _call(call: ChatToolCall) -> ToolCall:
    check_type(call.type or "function", "messages")
    given = call.function.arguments or ""
    return ToolCall(
        call.id or "", call.function.name, given if isinstance(given, str) else msgspec.json.encode(given).decode()
    )
