"""Writes a step's spans as the words that compiler/cuda/kernels/step.py reads.

A kernel that strays takes every model on the card with it, so each index that one will follow is checked here.
"""

import struct
from array import array
from collections.abc import Sequence

import numpy as np

from substrate.backends.contract import SampleRequest, Span
from substrate.backends.cuda.adapter import CudaAdapter
from substrate.backends.cuda.room import Memory
from substrate.compiler.formats import MAX_ALTERNATIVES, PAGE_ROWS
from substrate.compiler.plan import Plan

_HEAD, _SPAN, _DRAW = struct.Struct("6i"), struct.Struct("2q8i"), struct.Struct("10i5f")
_NUDGE = struct.Struct("2if")
_MAX_BANS = 256  # ranges, in one draw


class InputWriter:
    def __init__(self, plan: Plan, cache_pages: int) -> None:
        self._limits, self._site_layout, self._cache_pages = plan.limits, plan.site_layout, cache_pages
        self._width = plan.width

    def write(self, spans: Sequence[Span]) -> bytearray:
        """The head, rows, spans and draws; and then the lists that those point at."""
        limits = self._limits
        rows, draws = sum(len(span.tokens) for span in spans), sum(len(span.draws) for span in spans)
        _check(rows <= limits.max_rows and len(spans) <= limits.max_spans, "the number of rows")
        _check(draws <= limits.max_draws, "the number of draws")
        spans_at = _HEAD.size // 4 + 2 * rows
        draws_at = spans_at + len(spans) * _SPAN.size // 4
        adapted = any(span.adapter for span in spans)
        words = bytearray(_HEAD.pack(rows, len(spans), draws, adapted, spans_at, draws_at))
        words += bytes(4 * draws_at + draws * _DRAW.size - len(words))
        by_row, next_page, draw_at = list[int](), 0, 4 * draws_at
        for index, span in enumerate(spans):
            self._check_span(span)
            first_row, span_at = len(by_row) // 2, spans_at + index * _SPAN.size // 4
            by_row += [word for token in span.tokens for word in (token, span_at)]
            pages = self._pages(span, next_page)
            places = first_row, len(span.tokens), span.position, _append(words, pages.tobytes()), span.second_segment
            flags = span.recalled, span.is_long, span.features is not None
            _SPAN.pack_into(words, 4 * span_at, self._memory(span), self._adapter(span), *places, *flags)
            next_page += len(pages)
            for draw in span.draws:
                _check(0 <= draw.row < len(span.tokens), "a draw's row")
                words[draw_at : draw_at + _DRAW.size] = self._draw(draw, first_row, words)
                draw_at += _DRAW.size
        words[_HEAD.size : 4 * spans_at] = array("i", by_row).tobytes()
        return words

    def _check_span(self, span: Span) -> None:
        limits, rows = self._limits, len(span.tokens)
        _check(rows > 0 and rows % limits.fold == 0, "a span's length")
        _check(0 <= span.position <= (limits.context - rows) * limits.decodes and rows <= limits.context, "a position")
        _check(min(span.tokens) >= 0 and max(span.tokens) < limits.tokens, "a token")
        _check(min(limits.max_recalled, 1) <= span.recalled <= limits.max_recalled, "a memory's length")
        _check(span.second_segment >= 0, "a segment")
        if (given := span.features) is None:
            _check(not limits.needs_features, "a span's input")
        else:
            _check(limits.takes(given, rows), "the shape of a span's features")

    def _pages(self, span: Span, next_page: int) -> "array[int]":
        """An encoder's sequences take the pages of its one step in turn."""
        windows, count = self._limits.windows, (span.position + len(span.tokens) - 1) // PAGE_ROWS + 1
        if not self._limits.decodes:
            return array("i", range(next_page, next_page + count))
        pages = array("i", span.pages[: count * len(windows)])
        _check(len(pages) == count * len(windows), "a position")
        for table, window in enumerate(windows):  # those that have left a window are never followed
            first = max(span.position + 1 - window, 0) // PAGE_ROWS if window else 0
            seen = span.pages[first * len(windows) + table : len(pages) : len(windows)]
            _check(min(seen) >= 0 and max(seen) < self._cache_pages, "a page")
        return pages

    def _memory(self, span: Span) -> int:
        if not self._limits.memory_bytes:
            return 0
        memory = span.memory
        _check(isinstance(memory, Memory) and memory.size == self._limits.memory_bytes, "a span's input")
        assert isinstance(memory, Memory)
        return memory.address

    def _adapter(self, span: Span) -> int:
        if not (adapter := span.adapter):
            return 0
        if not isinstance(adapter, CudaAdapter) or self._site_layout not in adapter.copies:
            raise ValueError("a span's adapter is for another program")
        return adapter.copies[self._site_layout].data_ptr()

    def _draw(self, draw: SampleRequest, first_row: int, words: bytearray) -> bytes:
        """Adds its lists to `words`."""
        width, sampling = self._width, draw.sampling
        _check(0 <= (draw.given or 0) < width and 0 <= draw.bloc < width, "a scored token or a bloc")
        _check(0 <= (draw.alternatives or 0) <= MAX_ALTERNATIVES, "the number of alternatives")
        _check(len(draw.nudges) <= width and all(0 <= nudge[0] < width for nudge in draw.nudges), "a biased token")
        bans = [end for tokens in draw.banned for end in (tokens.start, tokens.start + len(tokens))]
        _check(len(draw.banned) <= _MAX_BANS and all(0 <= end <= width for end in bans), "a banned token")
        allowed_at = 0
        if draw.allowed is not None:
            _check(8 * draw.allowed.nbytes >= width, "the size of a draw's mask")
            allowed_at = _append(words, np.asarray(draw.allowed[: -(-width // 32)]).tobytes())
        return _DRAW.pack(
            first_row + draw.row,
            -1 if draw.given is None else draw.given,
            -1 if draw.alternatives is None else draw.alternatives,
            *(_append(words, b"".join(_NUDGE.pack(*nudge) for nudge in draw.nudges)), len(draw.nudges)),
            *(_append(words, array("i", bans).tobytes()), len(draw.banned), allowed_at, draw.bloc, sampling.top_k),
            *(sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty, draw.uniform),
        )


def most_bytes(plan: Plan) -> int:
    """That any step is written in."""
    limits, width = plan.limits, plan.width
    span = _SPAN.size + 4 * len(limits.windows) * -(-limits.context // PAGE_ROWS)
    draw = _DRAW.size + width * _NUDGE.size + 8 * _MAX_BANS + 4 * -(-width // 32)
    return _HEAD.size + 8 * limits.max_rows + limits.max_spans * span + limits.max_draws * draw


def _append(words: bytearray, more: bytes) -> int:
    words += more
    return (len(words) - len(more)) // 4


def _check(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is out of range")
