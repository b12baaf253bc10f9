"""A request's messages and their content blocks, as a conversation."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from substrate.api.openai.messages import Label, with_call_ids
from substrate.api.openai.parameters import TypeName
from substrate.core.errors import RequestError
from substrate.core.generation import Message, join_content
from substrate.core.requests import Image
from substrate.core.tools import ToolCall

# Claude Code sends this as its first system block. It differs in each request, so nothing after it would be cached.
_BILLING = "x-anthropic-billing-header:"


class Source(Struct):
    type: TypeName
    media_type: TypeName | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class Block(Struct):
    type: TypeName
    text: str | None = None
    thinking: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None
    id: Label | None = None
    name: Label | None = None
    input: dict[str, Any] | None = None
    tool_use_id: Label | None = None
    content: "str | list[Block] | dict[str, Any] | None" = None  # an object in a server tool's result
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


def to_messages(system: str | list[Block] | None, turns: Sequence[Turn]) -> tuple[Message, ...]:
    """Turns of one role that follow each other are one message."""
    opening = join_content(*_parts([x for x in _blocks(system) if not (x.text or "").startswith(_BILLING)], "system"))
    messages = [Message("system", opening)] if opening else []
    for role, run in itertools.groupby(turns, lambda turn: turn.role):
        blocks = [block for turn in run for block in _blocks(turn.content)]
        messages += [_said(blocks)] if role == "assistant" else _heard(role, blocks)
    return with_call_ids(messages, "messages")


def _said(blocks: Sequence[Block]) -> Message:
    """Redacted thinking is sealed for another server's model, and is left out."""
    uses = [each for each in blocks if each.type == "tool_use"]
    if not all(each.name for each in uses):
        raise RequestError("a tool_use block needs its `name`", param="messages")
    return Message(
        "assistant",
        join_content(*_parts([x for x in blocks if x.type not in ("tool_use", "thinking", "redacted_thinking")])),
        calls=tuple(ToolCall(x.id or "", x.name or "", msgspec.json.encode(x.input or {}).decode()) for x in uses),
        reasoning="\n".join(each.thinking for each in blocks if each.thinking) or None,
    )


def _heard(role: str, blocks: Sequence[Block]) -> Iterator[Message]:
    """Few templates show an image in a tool's result, so it goes into the user's message that follows."""
    results, shown = [each for each in blocks if each.type == "tool_result"], list[Image]()
    for result in results:
        parts = _parts(_blocks(result.content))
        shown += (part for part in parts if isinstance(part, Image))
        texts = (part for part in parts if isinstance(part, str))
        yield Message("tool", join_content("Error:" if result.is_error else "", *texts), call_id=result.tool_use_id)
    content = join_content(*shown, *_parts([each for each in blocks if each.type != "tool_result"]))
    if content or not results:
        yield Message(role, content)


def _blocks(content: str | list[Block] | dict[str, Any] | None) -> list[Block]:
    if isinstance(content, dict):
        raise RequestError("a block's content is a text, or a list of blocks", param="messages")
    return [Block("text", content)] if isinstance(content, str) else content or []


def _parts(blocks: Sequence[Block], param: str = "messages", may_nest: bool = True) -> list[str | Image]:
    return [part for block in blocks for part in _parts_of(block, param, may_nest)]


def _parts_of(block: Block, param: str, may_nest: bool) -> list[str | Image]:
    source = block.source if isinstance(block.source, Source) else Source("")
    heading = [block.title or "", block.context or ""]
    match block.type, source.type:
        case "text", _ if block.text is not None:
            return [block.text]
        case "image", "base64" if source.data:
            return [Image(f"data:{source.media_type or 'image/*'};base64,{source.data}")]
        case "image", "url" if source.url:
            return [Image(source.url)]
        case "image", _:
            fault = "an image needs a source of type base64 with its `data`, or of type url"
        case _ if isinstance(block.citations, dict) and block.citations.get("enabled"):
            fault = "citations are not supported; leave them out"
        case "document", "text" if source.data is not None:
            return [*heading, source.data]
        case "document", "content" if may_nest:
            return [*heading, *_parts(_blocks(source.content), param, may_nest=False)]
        case "document", _:
            fault = "a document cannot be read from a PDF, a URL or a file; send its text, or its pages as images"
        case "search_result", _ if may_nest and isinstance(block.source, str):
            return [*heading, block.source, *_parts(_blocks(block.content), param, may_nest=False)]
        case _:
            fault = f"a block of type {block.type!r} is not taken here, or lacks a field"
    raise RequestError(fault, code="unsupported_parameter", param=param)
