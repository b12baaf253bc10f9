"""Builds a response from a generation's deltas, and tells of each step in it as an event."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from substrate.api.http.replies import Error, error_body
from substrate.api.openai.parameters import Mode
from substrate.api.openai.replies import ReasoningTokens
from substrate.api.openai.responses.parameters import Reasoning, ResponseTool, ResponseToolChoice, TextFormat
from substrate.core.errors import SubstrateError
from substrate.core.generation import Delta
from substrate.core.requests import Usage
from substrate.core.tools import CallPiece

Stage = Literal["in_progress", "completed", "incomplete"]
_Kind = Literal["reasoning", "message", "function_call"]
_Empty = tuple[()] | UnsetType  # a list that stock clients expect, and that this server never fills

# For each kind of item: the start of its id, and the name of its text in parts and events.
_NAMES: dict[_Kind, tuple[str, Any]] = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class OutputPart(Struct):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: _Empty = UNSET
    logprobs: _Empty = UNSET


class OutputItem(Struct):
    """A function_call has `call_id`, `name` and `arguments`, and the others have `content`."""

    id: str
    type: _Kind
    status: Stage
    role: Literal["assistant"] | UnsetType = UNSET
    content: list[OutputPart] | UnsetType = UNSET
    summary: _Empty = UNSET
    call_id: str | UnsetType = UNSET
    namespace: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET


class InputTokens(Struct):
    cached_tokens: int
    cache_write_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokens
    output_tokens_details: ReasoningTokens


class Incomplete(Struct):
    reason: Literal["max_output_tokens"]


class ResponseText(Struct):
    format: TextFormat


class Response(Struct, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    status: Stage
    error: None
    incomplete_details: Incomplete | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, Any]
    parallel_tool_calls: bool
    previous_response_id: None
    reasoning: Reasoning | None
    store: bool
    temperature: float
    text: ResponseText
    tool_choice: Mode | ResponseToolChoice
    tools: list[ResponseTool]
    top_p: float
    truncation: Literal["disabled"]


class _Event(Struct):
    type: Any
    sequence_number: int


class ResponseEvent(_Event):
    type: Literal["response.created", "response.in_progress", "response.completed", "response.incomplete"]
    response: Response


class ItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class _InItem(_Event, kw_only=True):
    item_id: str
    output_index: int
    content_index: int | UnsetType = UNSET


class PartEvent(_InItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: OutputPart


class DeltaEvent(_InItem):
    type: Literal[
        "response.output_text.delta", "response.reasoning_text.delta", "response.function_call_arguments.delta"
    ]
    delta: str
    logprobs: _Empty = UNSET


class TextEvent(_InItem):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    text: str
    logprobs: _Empty = UNSET


class ArgumentsEvent(_InItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class ErrorEvent(_Event):
    type: Literal["error"]
    code: str
    message: str
    param: str | None
    error: Error  # stock clients raise on this alone


RESPONSE_EVENTS = ResponseEvent, ItemEvent, PartEvent, DeltaEvent, TextEvent, ArgumentsEvent, ErrorEvent


@dataclass
class _Item:
    """An item that is being written. Events are encoded later, so each gets a copy of how it stands."""

    head: OutputItem
    place: dict[str, Any]  # the fields by which events point at it
    pieces: list[str] = field(default_factory=list)

    @property
    def is_call(self) -> bool:
        return self.head.type == "function_call"

    @property
    def logprobs(self) -> _Empty:
        return () if self.head.type == "message" else UNSET

    @property
    def part(self) -> OutputPart:
        return OutputPart(_NAMES[self.head.type][1], "".join(self.pieces), self.logprobs, self.logprobs)

    @property
    def body(self) -> OutputItem:
        if self.is_call:
            return replace(self.head, arguments="".join(self.pieces))
        return replace(self.head, content=[] if self.head.status == "in_progress" else [self.part])


class Output:
    def __init__(self, head: Response, usage: Usage, places: Mapping[str, tuple[str, str]]) -> None:
        """`head` is the response as it begins, and `places` has the functions that are in a namespace."""
        self._head, self._usage, self._places, self._items = head, usage, places, list[_Item]()
        self._calls: dict[int, _Item] = {}
        self._events = self._reasoning_tokens = 0
        self._status: Stage = "in_progress"

    @property
    def response(self) -> Response:
        """Once it has ended."""
        read, written = self._usage.input_tokens, self._usage.output_tokens
        details = InputTokens(self._usage.cached_tokens, 0), ReasoningTokens(self._reasoning_tokens)
        return replace(
            self._head,
            status=self._status,
            incomplete_details=Incomplete("max_output_tokens") if self._status == "incomplete" else None,
            output=[item.body for item in self._items],
            usage=ResponseUsage(read, written, read + written, *details),
        )

    def add(self, delta: Delta) -> Iterator[_Event]:
        if not self._events:
            yield from (ResponseEvent(*self._next(name), self._head) for name in ("created", "in_progress"))
        self._reasoning_tokens += delta.reasoning is not None
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("message", delta.text)
        for piece in delta.calls:
            yield from self._write("function_call", piece.arguments, piece)
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            if self._status == "completed" and all(item.head.type == "reasoning" for item in self._items):
                yield from self._write("message", "")
            for item in (each for each in self._items if each.head.status == "in_progress"):
                yield from self._close(item, self._status if item is self._items[-1] else "completed")

    def end(self) -> list[_Event]:
        return [ResponseEvent(*self._next(self._status), self.response)]

    def fail(self, error: SubstrateError) -> ErrorEvent:
        return ErrorEvent("error", self._events, error.code, error.message, error.param, error_body(error)["error"])

    def _write(self, kind: _Kind, text: str, call: CallPiece | None = None) -> Iterator[_Event]:
        """A call stays open until the end, since an upstream may send the pieces of several by turns."""
        item = self._calls.get(call.index) if call else self._items[-1] if self._items else None
        if not item or item.head.type != kind:
            if self._items and not self._items[-1].is_call:
                yield from self._close(self._items[-1], "completed")
            self._items.append(item := self._open(kind, call))
            yield ItemEvent(*self._next("output_item.added"), item.place["output_index"], item.body)
            if call:
                self._calls[call.index] = item
            else:
                yield PartEvent(*self._next("content_part.added"), item.part, **item.place)
        if text:
            item.pieces.append(text)
            yield DeltaEvent(*self._next(f"{_NAMES[kind][1]}.delta"), text, item.logprobs, **item.place)

    def _open(self, kind: _Kind, call: CallPiece | None) -> _Item:
        head = OutputItem(f"{_NAMES[kind][0]}_{secrets.token_hex(12)}", kind, "in_progress")
        if call:
            head.call_id = call.id or ""
            head.namespace, head.name = self._places.get(call.name or "", (UNSET, call.name or ""))
        elif kind == "message":
            head.role = "assistant"
        else:
            head.summary = ()
        place = {"item_id": head.id, "output_index": len(self._items), "content_index": UNSET if call else 0}
        return _Item(head, place)

    def _close(self, item: _Item, status: Stage) -> Iterator[_Event]:
        item.head.status, done, text = status, self._next(f"{_NAMES[item.head.type][1]}.done"), "".join(item.pieces)
        if item.is_call:
            yield ArgumentsEvent(*done, item.head.name or "", text, **item.place)
        else:
            yield TextEvent(*done, text, item.logprobs, **item.place)
            yield PartEvent(*self._next("content_part.done"), item.part, **item.place)
        yield ItemEvent(*self._next("output_item.done"), item.place["output_index"], item.body)

    def _next(self, name: str) -> tuple[Any, int]:
        """The type and the number of the next event."""
        self._events += 1
        return f"response.{name}", self._events - 1
