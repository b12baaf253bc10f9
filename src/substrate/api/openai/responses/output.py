"""Builds a response from a generation's deltas, and tells of each step in it as an event."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from substrate.api.http.replies import error_body
from substrate.core.errors import SubstrateError
from substrate.core.generation import Delta
from substrate.core.requests import Usage
from substrate.core.tools import CallPiece

Body = dict[str, Any]
_Kind = Literal["reasoning", "message", "function_call"]

# For each kind of item: the start of its id, the name of its events, and the field that has its whole text.
_NAMES: dict[_Kind, tuple[str, str, str]] = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
}


@dataclass
class _Item:
    kind: _Kind
    index: int
    call: CallPiece | None
    called: Body  # a call's name, and its namespace if it has one
    suffix: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    status: str = "in_progress"

    @property
    def place(self) -> Body:
        place = {"item_id": f"{_NAMES[self.kind][0]}_{self.suffix}", "output_index": self.index}
        return place if self.call else place | {"content_index": 0}

    @property
    def part(self) -> Body:
        more: Body = {"annotations": [], "logprobs": []} if self.kind == "message" else {}
        return {"type": _NAMES[self.kind][1], "text": "".join(self.pieces)} | more

    @property
    def body(self) -> Body:
        body: Body = {"id": self.place["item_id"], "type": self.kind, "status": self.status}
        if self.call:
            return body | {"call_id": self.call.id, **self.called, "arguments": "".join(self.pieces)}
        content: list[Body] = [] if self.status == "in_progress" else [self.part]
        more: Body = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return body | {"content": content} | more


class Output:
    def __init__(self, head: Body, usage: Usage, places: Mapping[str, tuple[str, str]]) -> None:
        """`head` has the response's fields that never change, and `places` the functions that are in a namespace."""
        self._head, self._usage, self._places, self._items = head, usage, places, list[_Item]()
        self._calls: dict[int, _Item] = {}
        self._events = self._reasoning_tokens = 0
        self._status = "in_progress"

    @property
    def response(self) -> Body:
        usage = {
            "input_tokens": self._usage.input_tokens,
            "input_tokens_details": {"cached_tokens": self._usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": self._usage.input_tokens + self._usage.output_tokens,
        }
        return self._head | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.body for item in self._items],
            "usage": None if self._status == "in_progress" else usage,
        }

    def add(self, delta: Delta) -> Iterator[Body]:
        if not self._events:
            yield from (self._event(name, response=self.response) for name in ("created", "in_progress"))
        self._reasoning_tokens += delta.reasoning is not None
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("message", delta.text)
        for piece in delta.calls:
            yield from self._write("function_call", piece.arguments, piece)
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            if status == "completed" and all(item.kind == "reasoning" for item in self._items):
                yield from self._write("message", "")
            for item in (each for each in self._items if each.status == "in_progress"):
                yield from self._close(item, status if item is self._items[-1] else "completed")
            self._status = status

    def end(self) -> list[Body]:
        return [self._event(self._status, response=self.response)]

    def fail(self, error: SubstrateError) -> Body:
        """Stock clients raise on `error` alone."""
        fields = {"type": "error", "code": error.code, "message": error.message, "param": error.param}
        return {**self._event(""), **fields, **error_body(error)}

    def _write(self, kind: _Kind, text: str, call: CallPiece | None = None) -> Iterator[Body]:
        """A call stays open until the end, since an upstream may send the pieces of several by turns."""
        item = self._calls.get(call.index) if call else self._items[-1] if self._items else None
        if not item or item.kind != kind:
            if self._items and not self._items[-1].call:
                yield from self._close(self._items[-1], "completed")
            place = self._places.get(name := (call and call.name) or "")
            called = {"namespace": place[0], "name": place[1]} if place else {"name": name}
            self._items.append(item := _Item(kind, len(self._items), call, called))
            yield self._event("output_item.added", output_index=item.index, item=item.body)
            if call:
                self._calls[call.index] = item
            else:
                yield self._event("content_part.added", **item.place, part=item.part)
        if text:
            item.pieces.append(text)
            yield self._text_event(item, "delta", delta=text)

    def _close(self, item: _Item, status: str) -> Iterator[Body]:
        item.status, name = status, {"name": item.called["name"]} if item.call else {}
        yield self._text_event(item, "done", **name, **{_NAMES[item.kind][2]: "".join(item.pieces)})
        if not item.call:
            yield self._event("content_part.done", **item.place, part=item.part)
        yield self._event("output_item.done", output_index=item.index, item=item.body)

    def _text_event(self, item: _Item, stage: str, /, **fields: object) -> Body:
        more: Body = {"logprobs": []} if item.kind == "message" else {}
        return self._event(f"{_NAMES[item.kind][1]}.{stage}", **item.place, **fields, **more)

    def _event(self, name: str, /, **fields: object) -> Body:
        self._events += 1
        return {"type": f"response.{name}", "sequence_number": self._events - 1} | fields
