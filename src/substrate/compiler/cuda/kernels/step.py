"""Reads what a step is given: the structures of compiler/kernels/step.h, as one array of 32-bit words.

A pointer from one part of that array to another counts bytes from its start.
"""

import ctypes
from typing import Any

import triton
import triton.language as tl

from substrate.compiler import formats, layout, lower
from substrate.graph import ops


def _words(structure: Any, *fields: str) -> list[tl.constexpr]:
    """Where each of these fields is, and then the size of the whole."""
    places = (*(getattr(structure, field).offset for field in fields), ctypes.sizeof(structure))
    return [tl.constexpr(place // 4) for place in places]


PAGE_ROWS = tl.constexpr(formats.PAGE_ROWS)
PER_SAMPLE, PER_SEQUENCE = tl.constexpr(lower.PER_SAMPLE), tl.constexpr(ops.PER_SEQUENCE)
HEIGHT_AXIS, WIDTH_AXIS = tl.constexpr(ops.HEIGHT), tl.constexpr(ops.WIDTH)

SPANS, TOKENS, ROW_SPANS, PAGES, _ = _words(layout.Step, "spans", "tokens", "row_spans", "pages")
REQUESTS, BIASES, ADAPTED, _ = _words(layout.Step, "requests", "biases", "adapted")
RECURRENCES, COORDINATES, _ = _words(layout.Step, "recurrences", "coordinates")
ROW_COUNT, SPAN_COUNT, REQUEST_COUNT, _ = _words(layout.Step, "row_count", "span_count", "request_count")
FEATURES, CROSS_KV, ADAPTER, FIRST_ROW, _ = _words(layout.Span, "features", "cross_kv", "adapter", "first_row")
SPAN_ROWS, POSITION, TABLE, SECOND_SEGMENT, _ = _words(layout.Span, "rows", "position", "table", "second_segment")
CROSS_FILLED, IS_LONG, SPAN_WORDS = _words(layout.Span, "cross_filled", "is_long")
OLD_STATE, REPLAYED, NEW_STATE, _ = _words(layout.Recurrence, "old_state", "replayed", "new_state")
KNOWN_ROWS, SNAPSHOT, _ = _words(layout.Recurrence, "known_rows", "snapshot")
SNAPSHOT_ROWS, RECURRENCE_WORDS = _words(layout.Recurrence, "snapshot_rows")
OFFSETS, AHEAD, COORDINATE_WORDS = _words(layout.Coordinates, "offsets", "ahead")
ALLOWED, SAMPLED_ROW, GIVEN, ALTERNATIVES, _ = _words(layout.SampleRequest, "allowed", "row", "given", "alternatives")
FIRST_BIAS, BIAS_COUNT, BLOC, TOP_K, _ = _words(layout.SampleRequest, "first_bias", "bias_count", "bloc", "top_k")
TEMPERATURE, TOP_P, MIN_P, _ = _words(layout.SampleRequest, "temperature", "top_p", "min_p")
REPETITION_PENALTY, UNIFORM, REQUEST_WORDS = _words(layout.SampleRequest, "repetition_penalty", "uniform")
BIASED, COUNT, REPEATED, BIAS, BIAS_WORDS = _words(layout.LogitBias, "token", "count", "repeated", "bias")
TOKEN, LOGPROB, _ = _words(layout.SampledToken, "token", "logprob")
TOP_TOKENS, TOP_LOGPROBS, SAMPLED_WORDS = _words(layout.SampledToken, "top_tokens", "top_logprobs")


@triton.jit
def listed(step: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """The list that one of the step's pointers leads to."""
    return step + (tl.load(step + FIELD) >> 2)


@triton.jit
def count_rows(step: tl.tensor, ROW_STRIDE: tl.constexpr) -> tl.tensor:
    if ROW_STRIDE == PER_SAMPLE:
        count = tl.load(step + REQUEST_COUNT)
    elif ROW_STRIDE == PER_SEQUENCE:
        count = tl.load(step + SPAN_COUNT)
    else:
        count = tl.load(step + ROW_COUNT) // ROW_STRIDE
    return count


@triton.jit
def token_of(step: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(listed(step, TOKENS) + row)


@triton.jit
def request_of(step: tl.tensor, index: tl.tensor) -> tl.tensor:
    return listed(step, REQUESTS) + index * REQUEST_WORDS


@triton.jit
def sampled_row(step: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(request_of(step, index) + SAMPLED_ROW)


@triton.jit
def span_of(step: tl.tensor, row: tl.tensor, ROW_STRIDE: tl.constexpr) -> tl.tensor:
    if ROW_STRIDE == PER_SAMPLE:
        index = tl.load(listed(step, ROW_SPANS) + sampled_row(step, row))
    elif ROW_STRIDE == PER_SEQUENCE:
        index = row
    else:
        index = tl.load(listed(step, ROW_SPANS) + row * ROW_STRIDE)
    return listed(step, SPANS) + index * SPAN_WORDS


@triton.jit
def position_of(span: tl.tensor, row: tl.tensor, ROW_STRIDE: tl.constexpr) -> tl.tensor:
    return (tl.load(span + POSITION) - tl.load(span + FIRST_ROW) + row * ROW_STRIDE) // ROW_STRIDE


@triton.jit
def length_of(span: tl.tensor, ROW_STRIDE: tl.constexpr) -> tl.tensor:
    return (tl.load(span + POSITION) + tl.load(span + SPAN_ROWS)) // ROW_STRIDE


@triton.jit
def image_word(step: tl.tensor, row: tl.tensor, field: tl.tensor) -> tl.tensor:
    """Of a row's `Coordinates`, which are all 0 in a step that lists none."""
    return tl.load(listed(step, COORDINATES) + row * COORDINATE_WORDS + field, tl.load(step + COORDINATES) != 0, 0)


@triton.jit
def coordinate_of(step: tl.tensor, row: tl.tensor, axis: tl.tensor) -> tl.tensor:
    return position_of(span_of(step, row, 1), row, 1) + image_word(step, row, OFFSETS + axis)


@triton.jit
def address_at(words: tl.tensor) -> tl.tensor:
    return tl.load(words.to(tl.pointer_type(tl.int64)))


@triton.jit
def halves_at(address: tl.tensor) -> tl.tensor:
    """The compiler loads 16 bytes at a time only where it knows that they are aligned."""
    return tl.multiple_of(address.to(tl.pointer_type(tl.bfloat16)), 16)


@triton.jit
def float_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
