"""A kernel that strays takes every model on the GPU with it, so each index that one will follow is checked here."""

from collections.abc import Sequence

from substrate.backends.contract import SampleRequest, Span
from substrate.compiler.formats import MAX_ALTERNATIVES, PAGE_ROWS
from substrate.compiler.limits import Limits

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


def _check_request(request: SampleRequest, width: int) -> None:
    _check(0 <= (request.given or 0) < width and 0 <= request.bloc < width, "a scored token or a bloc")
    _check(0 <= (request.alternatives or 0) <= MAX_ALTERNATIVES, "the number of alternatives")
    _check(len(request.biases) <= width and all(0 <= bias[0] < width for bias in request.biases), "a biased token")
    bans = [end for tokens in request.banned for end in (tokens.start, tokens.start + len(tokens))]
    _check(len(request.banned) <= MAX_BANS and all(0 <= end <= width for end in bans), "a banned token")


def _check(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is out of range")
