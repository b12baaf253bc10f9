"""Packs a step's spans into the one block of memory that kernels read, and reads the tokens that they sampled.

compiler/kernels/step.h says what each field means. Indices are checked by each back end, and not here.
"""

import ctypes
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from substrate.backends.contract import Recurrence, SampledToken, SampleRequest, Span, TokenFeed
from substrate.compiler import layout
from substrate.compiler.formats import PAGE_ROWS
from substrate.compiler.limits import Limits

# A repetition penalty makes thousands of these, and `struct` packs them faster than ctypes does.
_BIAS = struct.Struct("".join(kind._type_ for _, kind in layout.LogitBias._fields_))
_STEP_BYTES, _SPAN_BYTES, _REQUEST_BYTES = map(ctypes.sizeof, (layout.Step, layout.Span, layout.SampleRequest))
SAMPLED_BYTES = ctypes.sizeof(layout.SampledToken)


def pack_step(
    spans: Sequence[Span],
    limits: Limits,
    width: int,
    locate: Callable[[Span], tuple[int, int]],
    movable: bool = False,
) -> bytearray:
    """A `Step`, and then all that it lists. `locate` gives the addresses of a span's cross-attention keys and values
    and of its adapter. In a `movable` block, pointers into the block itself count from its start."""
    tokens, row_spans, pages = array("i"), array("i"), array("i")
    packed, requests, biases, masks = list[Any](), list[Any](), bytearray(), dict[int, bytes]()
    recurrences = list[Any]()
    for index, span in enumerate(spans):
        first_row, rows, table, (cross_kv, adapter) = len(tokens), len(span.tokens), len(pages), locate(span)
        if span.features is not None and not limits.takes(span.features, rows):
            raise ValueError("the shape of a span's features is out of range")
        packed.append(
            layout.Span(
                features=None if span.features is None else span.features.ctypes.data,
                cross_kv=cross_kv,
                adapter=adapter,
                first_row=first_row,
                rows=rows,
                position=span.position,
                table=table,
                second_segment=span.second_segment,
                cross_filled=span.cross_filled,
                is_long=span.is_long,
            )
        )
        tokens.extend(span.tokens)
        row_spans += array("i", [index]) * rows
        if limits.decodes:
            pages.extend(span.pages[: -(-limits.context // PAGE_ROWS) * len(limits.windows)])
        else:  # an encoder's sequences take the pages of its one step in turn
            pages.extend(range(table, table - (-rows // PAGE_ROWS)))
        if limits.state_pages:
            recurrences.append(_pack_recurrence(span.recurrence or Recurrence(), limits, pages))
        for request in span.requests:
            if request.allowed is not None:
                masks[len(requests)] = mask = request.allowed[: -(-width // 32)].tobytes()
                if 8 * len(mask) < width:
                    raise ValueError("the size of a sample request's mask is out of range")
            requests.append(_pack_request(request, first_row, biases))

    lists = {"spans": b"".join(packed), "requests": b"".join(requests), "tokens": tokens.tobytes()}
    lists |= {"row_spans": row_spans.tobytes(), "pages": pages.tobytes(), "biases": bytes(biases)}
    optional = {"recurrences": b"".join(recurrences), "coordinates": _pack_coordinates(spans)}
    lists |= {name: data for name, data in optional.items() if data}
    block = bytearray().join([bytes(_STEP_BYTES), *lists.values(), *masks.values()])
    step = layout.Step.from_buffer(block)
    step.span_count, step.row_count, step.page_count = len(spans), len(tokens), len(pages)
    step.request_count, step.bias_count = len(requests), len(biases) // _BIAS.size
    step.adapted = any(span.adapter for span in spans)
    address = _STEP_BYTES + (0 if movable else ctypes.addressof(step))
    for name, data in lists.items():
        setattr(step, name, address)
        address += len(data)
    for index, mask in masks.items():
        place = _STEP_BYTES + len(spans) * _SPAN_BYTES + index * _REQUEST_BYTES
        layout.SampleRequest.from_buffer(block, place).allowed = address
        address += len(mask)
    return block


def repeats_of(spans: Sequence[Span], feeds: Sequence[TokenFeed]) -> int:
    """How many further steps all of the feeds allow."""
    if len(feeds) != len(spans) or any(len(span.tokens) != 1 or len(span.requests) != 1 for span in spans):
        raise ValueError("a repeated step has one row, one sample request and one feed for each span")
    return min(len(feed.uniforms) for feed in feeds)


def most_bytes(limits: Limits, width: int, biases: int, spans: int) -> int:
    """The size of the largest block, if no sample request has more than so many biases and bans."""
    span = _SPAN_BYTES + 4 * len(limits.windows) * -(-limits.context // PAGE_ROWS)
    span += ctypes.sizeof(layout.Recurrence) + 3 * 4 * limits.state_pages
    request = _REQUEST_BYTES + biases * _BIAS.size + 4 * -(-width // 32)
    return (
        _STEP_BYTES
        + (8 + ctypes.sizeof(layout.Coordinates)) * limits.max_rows
        + spans * span
        + limits.max_samples * request
    )


def read_sampled(written: Sequence[Any], spans: Sequence[Span], width: int) -> list[SampledToken]:
    """`written` has a `layout.SampledToken` for each sample request."""
    sampled = []
    for request, each in zip((request for span in spans for request in span.requests), written, strict=True):
        count = min(request.alternatives or 0, width)
        likeliest = list(zip(each.top_tokens[:count], each.top_logprobs, strict=False)) if count else ()
        sampled.append(SampledToken(each.token, each.logprob, likeliest))
    return sampled


def _pack_recurrence(recurrence: Recurrence, limits: Limits, pages: "array[int]") -> Any:
    """Adds its own to `pages`."""

    def listed(state: Sequence[int]) -> int:
        if len(state) not in (0, limits.state_pages):
            raise ValueError("the size of a state is out of range")
        pages.extend(state)
        return len(pages) - len(state) if state else -1

    return layout.Recurrence(
        old_state=listed(recurrence.old_state),
        replayed=recurrence.replayed,
        new_state=listed(recurrence.new_state),
        known_rows=recurrence.known_rows,
        snapshot=listed(recurrence.snapshot),
        snapshot_rows=recurrence.snapshot_rows,
    )


def _pack_coordinates(spans: Sequence[Span]) -> bytes:
    if all(span.coordinates is None for span in spans):
        return b""
    size = ctypes.sizeof(layout.Coordinates)
    packed = [bytes(size * len(x.tokens)) if x.coordinates is None else x.coordinates.tobytes() for x in spans]
    if any(len(own) != size * len(span.tokens) for own, span in zip(packed, spans, strict=True)):
        raise ValueError("the shape of a span's coordinates is out of range")
    return b"".join(packed)


def _pack_request(request: SampleRequest, first_row: int, biases: bytearray) -> Any:
    """Adds its own to `biases`."""
    sampling, first_bias = request.sampling, len(biases) // _BIAS.size
    biases += b"".join([_BIAS.pack(token, 1, repeated, bias) for token, repeated, bias in request.biases])
    biases += b"".join([_BIAS.pack(tokens.start, len(tokens), False, -math.inf) for tokens in request.banned])
    return layout.SampleRequest(
        row=first_row + request.row,
        given=-1 if request.given is None else request.given,
        alternatives=-1 if request.alternatives is None else request.alternatives,
        first_bias=first_bias,
        bias_count=len(biases) // _BIAS.size - first_bias,
        bloc=request.bloc,
        top_k=sampling.top_k,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        uniform=request.uniform,
    )
