"""Reads what a step is given: one array of 32-bit words, which backends/cuda/inputs.py writes."""

import triton
import triton.language as tl

from substrate.compiler import formats, lower
from substrate.graph import ops

PAGE_ROWS = tl.constexpr(formats.PAGE_ROWS)
PER_DRAW, PER_SEQUENCE = tl.constexpr(lower.PER_DRAW), tl.constexpr(ops.PER_SEQUENCE)

# The head. A name that ends in _AT is a place in the array. Then each row has its token and its span's place.
ROWS, SPANS, DRAWS, ADAPTED, SPANS_AT, DRAWS_AT, HEAD_WORDS = map(tl.constexpr, range(7))
# A span. Its memory and its adapter are addresses, of two words each.
MEMORY, ADAPTER = tl.constexpr(0), tl.constexpr(2)
FIRST_ROW, SPAN_ROWS, POSITION, PAGES_AT, SECOND_SEGMENT, RECALLED, IS_LONG, HAS_FEATURES, SPAN_WORDS = map(
    tl.constexpr, range(4, 13)
)
# A draw. From its temperature on, it holds floats.
DRAWN_ROW, GIVEN, ALTERNATIVES, NUDGES_AT, NUDGES, BANS_AT, BANS, ALLOWED_AT, BLOC, TOP_K = map(tl.constexpr, range(10))
TEMPERATURE, TOP_P, MIN_P, REPETITION_PENALTY, UNIFORM, DRAW_WORDS = map(tl.constexpr, range(10, 16))


@triton.jit
def count_rows(step: tl.tensor, FOLD: tl.constexpr) -> tl.tensor:
    if FOLD == PER_DRAW:
        count = tl.load(step + DRAWS)
    elif FOLD == PER_SEQUENCE:
        count = tl.load(step + SPANS)
    else:
        count = tl.load(step + ROWS) // FOLD
    return count


@triton.jit
def token_of(step: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(step + HEAD_WORDS + 2 * row)


@triton.jit
def draw_of(step: tl.tensor, index: tl.tensor) -> tl.tensor:
    return step + tl.load(step + DRAWS_AT) + index * DRAW_WORDS


@triton.jit
def drawn_row(step: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(draw_of(step, index) + DRAWN_ROW)


@triton.jit
def span_of(step: tl.tensor, row: tl.tensor, FOLD: tl.constexpr) -> tl.tensor:
    if FOLD == PER_DRAW:
        at = tl.load(step + HEAD_WORDS + 2 * drawn_row(step, row) + 1)
    elif FOLD == PER_SEQUENCE:
        at = tl.load(step + SPANS_AT) + row * SPAN_WORDS
    else:
        at = tl.load(step + HEAD_WORDS + 2 * row * FOLD + 1)
    return step + at


@triton.jit
def position_of(span: tl.tensor, row: tl.tensor, FOLD: tl.constexpr) -> tl.tensor:
    return (tl.load(span + POSITION) - tl.load(span + FIRST_ROW) + row * FOLD) // FOLD


@triton.jit
def length_of(span: tl.tensor, FOLD: tl.constexpr) -> tl.tensor:
    return (tl.load(span + POSITION) + tl.load(span + SPAN_ROWS)) // FOLD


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
