"""A kernel that strays takes every model on the GPU with it, so each index that one will follow is checked here."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Recurrence, SampleRequest, Span
from substrate.compiler.formats import MAX_ALTERNATIVES, MAX_REPLAYED, PAGE_ROWS
from substrate.compiler.limits import Limits
from substrate.graph.ops import AXES

MAX_BANS = 256  # ranges, in one sample request


def most_spans(limits: Limits) -> int:
    """The scheduler counts each of a decoder's as an output."""
    return limits.max_samples or limits.max_spans


def check_step(spans: Sequence[Span], limits: Limits, width: int, cache_pages: int, repeats: int) -> None:
    rows = sum(len(span.tokens) for span in spans)
    _check(rows <= limits.max_rows and len(spans) <= most_spans(limits), "the number of rows")
    _check(sum(len(span.requests) for span in spans) <= limits.max_samples, "the number of sample requests")
    for span in spans:
        _check_span(span, limits)
        if limits.decodes:
            _check_pages(span, limits.windows, cache_pages, repeats)
        if limits.state_pages and span.recurrence:
            _check_recurrence(span.recurrence, len(span.tokens), cache_pages)
        if span.coordinates is not None:
            _check_coordinates(span.coordinates, span.position, len(span.tokens), limits.context)
        for request in span.requests:
            _check(0 <= request.row < len(span.tokens), "a sample request's row")
            _check_request(request, width)


def _check_span(span: Span, limits: Limits) -> None:
    rows = len(span.tokens)
    _check(rows > 0 and rows % limits.row_stride == 0, "a span's length")
    _check(0 <= span.position <= (limits.context - rows) * limits.decodes and rows <= limits.context, "a position")
    _check(min(span.tokens) >= 0 and max(span.tokens) < limits.tokens, "a token")
    _check(
        min(limits.max_cross_filled, 1) <= span.cross_filled <= limits.max_cross_filled, "the length of cross-attention"
    )
    _check(0 <= span.second_segment < 2**31, "a segment")
    _check(span.features is not None or not limits.needs_features, "a span's input")


def _check_pages(span: Span, windows: tuple[int, ...], cache_pages: int, repeats: int) -> None:
    listed = ((span.position + len(span.tokens) + repeats - 1) // PAGE_ROWS + 1) * len(windows)
    _check(len(span.pages) >= listed, "a position")
    for table, window in enumerate(windows):  # those that have left a window are never followed
        first = max(span.position + 1 - window, 0) // PAGE_ROWS if window else 0
        seen = span.pages[first * len(windows) + table : listed : len(windows)]
        _check(min(seen) >= 0 and max(seen) < cache_pages, "a page")


def _check_recurrence(own: Recurrence, rows: int, cache_pages: int) -> None:
    pages, known = (*own.old_state, *own.new_state, *own.snapshot), own.known_rows if own.new_state else rows
    _check(min(pages, default=0) >= 0 and max(pages, default=0) < cache_pages, "a state's page")
    _check(0 <= own.replayed <= MAX_REPLAYED and 0 <= rows - known <= MAX_REPLAYED, "a state's draft tokens")
    _check(0 <= own.snapshot_rows <= known, "a state's position")


def _check_coordinates(own: NDArray[np.int32], position: int, rows: int, context: int) -> None:
    _check(own.dtype == np.int32 and own.shape == (rows, len(AXES) + 1), "the shape of a span's coordinates")
    row = np.arange(rows)
    places, ahead = own[:, :-1] + (position + row[:, None]), own[:, -1]
    _check(places.min() >= 0 and places.max() < context, "a row's coordinate")
    _check(ahead.min() >= 0 and (row + ahead).max() < rows, "the end of a row's image")


def _check_request(request: SampleRequest, width: int) -> None:
    _check(0 <= (request.given or 0) < width and 0 <= request.bloc < width, "a scored token or a bloc")
    _check(0 <= (request.alternatives or 0) <= MAX_ALTERNATIVES, "the number of alternatives")
    _check(len(request.biases) <= width and all(0 <= bias[0] < width for bias in request.biases), "a biased token")
    bans = [end for tokens in request.banned for end in (tokens.start, tokens.start + len(tokens))]
    _check(len(request.banned) <= MAX_BANS and all(0 <= end <= width for end in bans), "a banned token")


def _check(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is out of range")
