"""A request's input items, as a conversation."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from substrate.api.openai.messages import Detail, ImageUrl, Label, Part, Thought, with_call_ids
from substrate.api.openai.parameters import TypeName
from substrate.core.errors import RequestError
from substrate.core.generation import Content, Message, join_content
from substrate.core.requests import Image
from substrate.core.tools import ToolCall

_TEXTS = "input_text", "output_text", "reasoning_text", "text"
_THOUGHTS = "thinking", "reasoning", "reasoning_text", "redacted_thinking"  # the last is sealed for another model


class ItemPart(msgspec.Struct):
    type: TypeName
    text: str | None = None
    image_url: str | None = None
    detail: Detail | None = None
    file_id: str | None = None
    refusal: str | None = None
    thinking: str | list[Thought] | None = None
    reasoning: str | None = None


class Item(msgspec.Struct):
    type: TypeName | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    call_id: Label | None = None
    name: Label | None = None
    namespace: Label | None = None
    arguments: str | dict[str, Any] | None = None
    output: str | list[ItemPart] | None = None


def needs_storage(what: str, advice: str, param: str) -> RequestError:
    message = f"{what} needs stored content, and this server keeps none; {advice}"
    return RequestError(message, code="unsupported_parameter", param=param)


def full_name(namespace: str | None, name: str) -> str:
    """What the model calls a function. Upstreams may take no dot in a name."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def to_messages(instructions: str | None, items: Sequence[Item]) -> tuple[Message, ...]:
    """An assistant's thinking, text and calls are items of their own here, and one message to a template."""
    given = [*([Message("system", instructions)] if instructions else []), *map(_message, items)]
    messages: list[Message] = []
    for role, group in itertools.groupby(given, lambda message: message.role):
        run = list(group)
        messages += [_merged(run)] if role in ("system", "assistant") else run
    return with_call_ids(messages, "input")


def _merged(run: Sequence[Message]) -> Message:
    return Message(
        run[0].role,
        join_content(*(each.content for each in run)),
        calls=tuple(call for each in run for call in each.calls),
        reasoning=next((each.reasoning for each in run if each.reasoning), None),
    )


def _message(item: Item) -> Message:
    match item.type or ("message" if item.role or item.content is not None else "item_reference"):
        case "message" if item.role == "assistant" and isinstance(parts := item.content, list):
            thoughts = (Part(x.type, x.text, thinking=x.thinking, reasoning=x.reasoning) for x in parts)
            reasoning = "\n".join(filter(None, (x.to_thinking() for x in thoughts if x.type in _THOUGHTS)))
            return Message("assistant", _content([x for x in parts if x.type not in _THOUGHTS]), reasoning=reasoning)
        case "message" if item.role and item.content is not None:
            return Message("system" if item.role == "developer" else item.role, _content(item.content))
        case "function_call" if item.name:
            given, name = item.arguments or "", full_name(item.namespace, item.name)
            arguments = given if isinstance(given, str) else msgspec.json.encode(given).decode()
            return Message("assistant", "", calls=(ToolCall(item.call_id or "", name, arguments),))
        case "function_call_output" if item.output is not None:
            return Message("tool", _content(item.output), call_id=item.call_id)
        case "reasoning":
            return Message("assistant", "", reasoning=text if isinstance(text := _content(item.content), str) else None)
        case "item_reference":
            raise needs_storage("an item that is only an id", "send the item itself", "input")
    kinds = (
        "message (role, content), function_call (call_id, name), function_call_output (call_id, output) and reasoning"
    )
    raise RequestError(
        f"an item of type {item.type or 'message'!r} is not taken as it is; these are: {kinds}", param="input"
    )


def _content(given: str | Sequence[ItemPart] | None) -> Content:
    return given if isinstance(given, str) else join_content(*map(_part, given or ()))


def _part(part: ItemPart) -> str | Image:
    if part.file_id:
        raise needs_storage("file_id", "send an image as a data: URL", "input")
    if part.type in _TEXTS and part.text is not None:
        return part.text
    if part.type == "refusal":
        return part.refusal or part.text or ""
    if part.type == "input_image" and part.image_url:
        return ImageUrl(part.image_url, part.detail).to_image()
    message = f"a part of type {part.type!r} is not taken; send input_text with `text`, or input_image with `image_url`"
    raise RequestError(message, param="input")
