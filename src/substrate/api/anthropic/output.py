"""Builds a message from a generation's deltas, and tells of each step in it as an event."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from substrate.api.decoding import decode_json
from substrate.api.http.replies import AnthropicErrorReply
from substrate.core.errors import RequestError, mismatch
from substrate.core.generation import Delta, GenerateRequest
from substrate.core.requests import Usage

StopReason = Literal["end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"]
_SIGNATURE = "unsigned"  # nothing checks it, but some clients drop thinking that has none


class TextBlock(Struct, tag="text"):
    text: str = ""


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(Struct):
    input_tokens: int  # that did not come from the cache
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int


class Ending(Struct):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageReply(Ending, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[OutputBlock]
    usage: MessageUsage


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputDelta(Struct, tag="input_json_delta"):
    partial_json: str


class MessageStart(Struct):
    type: Literal["message_start"]
    message: MessageReply


class BlockStart(Struct):
    type: Literal["content_block_start"]
    index: int
    content_block: OutputBlock


class BlockDelta(Struct):
    type: Literal["content_block_delta"]
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputDelta


class BlockStop(Struct):
    type: Literal["content_block_stop"]
    index: int


class MessageDelta(Struct):
    type: Literal["message_delta"]
    delta: Ending
    usage: MessageUsage


class MessageStop(Struct):
    type: Literal["message_stop"]


MESSAGE_EVENTS = MessageStart, BlockStart, BlockDelta, BlockStop, MessageDelta, MessageStop, AnthropicErrorReply


@dataclass
class _Written:
    head: OutputBlock  # as it begins
    pieces: list[str] = field(default_factory=list)

    def whole(self, may_be_cut: bool) -> OutputBlock:
        text = "".join(self.pieces)
        if not isinstance(self.head, ToolUseBlock):
            return TextBlock(text) if isinstance(self.head, TextBlock) else ThinkingBlock(text, _SIGNATURE)
        try:
            return ToolUseBlock(self.head.id, self.head.name, decode_json(text.encode() or b"{}", dict[str, Any]))
        except RequestError:
            if may_be_cut:
                return self.head
            raise mismatch(f"a call of {self.head.name}", "its arguments are not a JSON object") from None


class Output:
    def __init__(self, request: GenerateRequest, usage: Usage, shows_thinking: bool) -> None:
        self._id, self._request, self._usage = f"msg_{secrets.token_hex(12)}", request, usage
        self._shows_thinking, self._has_begun = shows_thinking, False
        self._blocks: list[_Written] = []
        self._calls: dict[int, int] = {}  # the block of each
        self._last = Delta(0, "")

    @property
    def message(self) -> MessageReply:
        """Once it has ended."""
        return self._message(self._ending, [each.whole(self._last.finish_reason == "length") for each in self._blocks])

    def add(self, delta: Delta) -> Iterator[Struct]:
        if not self._has_begun:
            self._has_begun = True
            yield MessageStart("message_start", self._message(Ending(None, None), []))
        if delta.reasoning and self._shows_thinking:
            yield from self._go_on_with(ThinkingBlock())
            yield self._write(len(self._blocks) - 1, delta.reasoning, ThinkingDelta)
        if delta.text:
            yield from self._go_on_with(TextBlock())
            yield self._write(len(self._blocks) - 1, delta.text, TextDelta)
        for piece in delta.calls:
            if piece.index not in self._calls:
                self._calls[piece.index] = len(self._blocks)
                yield from self._open(ToolUseBlock(piece.id or "", piece.name or "", {}))
            yield self._write(self._calls[piece.index], piece.arguments, InputDelta)
        if delta.finish_reason:
            self._last = delta
            yield from () if self._blocks else self._open(TextBlock())

    def end(self) -> list[Struct]:
        return [*self._close(), MessageDelta("message_delta", self._ending, self._counts), MessageStop("message_stop")]

    @property
    def _ending(self) -> Ending:
        last, limit = self._last, self._request.max_tokens
        if last.finish_reason == "length":
            is_at_limit = last.is_cut or (limit and self._usage.output_tokens >= limit)
            return Ending("max_tokens" if is_at_limit else "model_context_window_exceeded", None)
        if self._calls:
            return Ending("tool_use", None)
        return Ending("stop_sequence" if last.stop else "end_turn", last.stop)

    @property
    def _counts(self) -> MessageUsage:
        usage = self._usage
        return MessageUsage(
            max(usage.input_tokens - usage.cached_tokens, 0), usage.output_tokens, usage.cached_tokens, 0
        )

    def _message(self, ending: Ending, content: list[OutputBlock]) -> MessageReply:
        reason, model = ending.stop_reason, self._request.model
        return MessageReply(reason, ending.stop_sequence, self._id, "assistant", model, content, self._counts)

    def _go_on_with(self, head: OutputBlock) -> list[Struct]:
        return [] if self._blocks and self._blocks[-1].head == head else self._open(head)

    def _open(self, head: OutputBlock) -> list[Struct]:
        events = [*self._close(), BlockStart("content_block_start", len(self._blocks), head)]
        self._blocks.append(_Written(head))
        return events

    def _write(self, index: int, text: str, kind: type[TextDelta | ThinkingDelta | InputDelta]) -> BlockDelta:
        self._blocks[index].pieces.append(text)
        return BlockDelta("content_block_delta", index, kind(text))

    def _close(self) -> Iterator[Struct]:
        if (index := len(self._blocks) - 1) >= 0:
            if isinstance(self._blocks[index].head, ThinkingBlock):
                yield BlockDelta("content_block_delta", index, SignatureDelta(_SIGNATURE))
            yield BlockStop("content_block_stop", index)
