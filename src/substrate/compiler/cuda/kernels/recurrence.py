"""The gated delta rule, with the short convolution before it. A program keeps one head of one sequence in registers, or
some of a large head's columns, and takes its rows one by one. So the bits do not depend on the steps.

States are as in compiler/kernels/recurrence.h, but that a matrix lies row by row. A probe may later read their pages as
keys and values, and the low half of a float32 can be any bfloat16, even a NaN. So each number here gives up its last
bit, and is stored with that zero in the highest place of the low half's exponent, which keeps that half under 2.
"""

import triton
import triton.language as tl

from substrate.compiler.cuda.kernels.step import (
    FIRST_ROW,
    KNOWN_ROWS,
    NEW_STATE,
    OLD_STATE,
    PAGES,
    PER_SEQUENCE,
    RECURRENCE_WORDS,
    RECURRENCES,
    REPLAYED,
    SNAPSHOT,
    SNAPSHOT_ROWS,
    SPAN_ROWS,
    listed,
    span_of,
)

_KEPT_ROWS = tl.constexpr(4)  # of inputs, that are stored at a time
_PADDED_KEYS, _PADDED_VALUES, _GATES = tl.constexpr(16), tl.constexpr(64), tl.constexpr(16)  # as in `lower.Recur`


@triton.jit
def shortened(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -2).to(tl.float32, bitcast=True)


@triton.jit
def store_shortened(words: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    bits = x.to(tl.int32, bitcast=True)
    tl.store(words, (bits & -0x8000) | ((bits & 0x7FFE) >> 1), inside)


@triton.jit
def load_shortened(words: tl.tensor, inside: tl.tensor) -> tl.tensor:
    bits = tl.load(words, inside, 0)
    return ((bits & -0x8000) | ((bits & 0x3FFF) << 1)).to(tl.float32, bitcast=True)


@triton.jit
def head_in(
    step: tl.tensor, cache: tl.tensor, state: tl.tensor, number: tl.tensor, HEAD: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """Its words, in the state whose pages are listed from that place on. `HEAD` and `PAGE` count words too."""
    page = tl.load(listed(step, PAGES) + state + number // (PAGE // HEAD), state >= 0, 0)
    return cache.to(tl.pointer_type(tl.int32)) + page.to(tl.int64) * PAGE + number % (PAGE // HEAD) * HEAD


@triton.jit
def inputs_of(part: tl.tuple, past: tl.tuple, row: tl.tensor, exists: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """Rows count from the span's first, and those before it are in the old state.

    A `part` is a head's queries, keys, values or one of its gates: where the span's first row has them, the stride of
    rows, their places among the `INPUTS` that a state keeps of a row, and which of the lanes are real."""
    given, stride, place, is_real = part
    old, has_old = past
    new = shortened(tl.load(given + row * stride, exists & is_real & (row >= 0), 0))
    return tl.where(row >= 0, new, load_shortened(old + row * INPUTS + place, exists & is_real & (row < 0) & has_old))


@triton.jit
def convolve(
    part: tl.tuple, past: tl.tuple, row: tl.tensor, is_tap: tl.tensor, taps: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    x = tl.sum(inputs_of(part, past, row, is_tap, INPUTS) * taps, 0)
    return x * tl.sigmoid(x)


@triton.jit
def unit(x: tl.tensor) -> tl.tensor:
    """As a column."""
    return (x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6))[:, None]


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # adding 1 to it would lose a slow head's fade
    return tl.maximum(x, 0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def keep_inputs(
    words: tl.tensor, parts: tl.tuple, past: tl.tuple, first: tl.tensor, end: tl.tensor, INPUTS: tl.constexpr
) -> None:
    for start in range(first, end, _KEPT_ROWS):
        row = start + tl.arange(0, _KEPT_ROWS)[:, None]
        for index in tl.static_range(len(parts)):
            inputs = inputs_of(parts[index], past, row, row < end, INPUTS)
            store_shortened(words + (row - first) * INPUTS + parts[index][2], inputs, (row < end) & parts[index][3])


@triton.jit
def recur(
    step: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    fades: tl.tensor,
    strengths: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    taps: tl.tensor,
    log_rates: tl.tensor,
    fade_biases: tl.tensor,
    first_head: tl.tensor,
    sequence: tl.tensor,
    first_column: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    LANES: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    KEY_AT: tl.constexpr = (KEY_SIZE + _PADDED_KEYS - 1) // _PADDED_KEYS * _PADDED_KEYS
    VALUES: tl.constexpr = (VALUE_SIZE + _PADDED_VALUES - 1) // _PADDED_VALUES * _PADDED_VALUES
    INPUTS: tl.constexpr = 2 * KEY_AT + VALUES + _GATES
    span, own = span_of(step, sequence, PER_SEQUENCE), listed(step, RECURRENCES) + sequence * RECURRENCE_WORDS
    first_row, rows, replayed = tl.load(span + FIRST_ROW), tl.load(span + SPAN_ROWS), tl.load(own + REPLAYED)
    old_state, new_state, snapshot = tl.load(own + OLD_STATE), tl.load(own + NEW_STATE), tl.load(own + SNAPSHOT)
    known_rows, snapshot_rows = tl.load(own + KNOWN_ROWS), tl.load(own + SNAPSHOT_ROWS)

    head, one = first_column // VALUE_SIZE, tl.zeros((1, 1), tl.int32)
    key_lane, lane = tl.arange(0, KEY_LANES)[None, :], first_column % VALUE_SIZE + tl.arange(0, LANES)[None, :]
    is_key, is_value = key_lane < KEY_SIZE, lane < VALUE_SIZE
    query_channel = head // (HEADS // KEY_HEADS) * KEY_SIZE + key_lane
    key_channel, value_channel = (
        KEY_HEADS * KEY_SIZE + query_channel,
        2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + lane,
    )
    x, gate = x + first_row * STRIDE, first_row * GATE_STRIDE + head + one
    parts = (
        (x + query_channel, one + STRIDE, key_lane, is_key),
        (x + key_channel, one + STRIDE, KEY_AT + key_lane, is_key),
        (x + value_channel, one + STRIDE, 2 * KEY_AT + lane, is_value),
        (fades + gate, one + GATE_STRIDE, one + (INPUTS - _GATES), one == 0),
        (strengths + gate, one + GATE_STRIDE, one + (INPUTS - _GATES + 1), one == 0),
    )
    tap = tl.arange(0, TAP_LANES)[:, None]
    is_tap = tap < TAPS
    query_taps = tl.load(taps + query_channel * TAPS + tap, is_tap & is_key, 0)
    key_taps = tl.load(taps + key_channel * TAPS + tap, is_tap & is_key, 0)
    value_taps = tl.load(taps + value_channel * TAPS + tap, is_tap & is_value, 0)
    rate, fade_bias = tl.exp(tl.load(log_rates + head)), tl.load(fade_biases + head)

    matrix_row = tl.arange(0, KEY_LANES)[:, None]
    entry, inside = matrix_row * VALUES + lane, (matrix_row < KEY_SIZE) & is_value
    old = head_in(step, cache, old_state, first_head + head, HEAD, PAGE)
    past = old + KEY_SIZE * VALUES + (TAPS - 1 + replayed) * INPUTS, old_state >= 0
    matrix = load_shortened(old + entry, inside & (old_state >= 0))
    first = -replayed
    for stretch in range(3):  # up to the snapshot, up to the new state, and the draft tokens
        state = tl.where(stretch == 0, snapshot, tl.where(stretch == 1, new_state, -1))
        end = tl.where(
            stretch == 2, rows, tl.where(state < 0, first, tl.where(stretch == 0, snapshot_rows, known_rows))
        )
        for row in range(first, end):
            met = row - (TAPS - 1) + tap
            query = unit(convolve(parts[0], past, met, is_tap, query_taps, INPUTS))
            key = unit(convolve(parts[1], past, met, is_tap, key_taps, INPUTS))
            value = convolve(parts[2], past, met, is_tap, value_taps, INPUTS)[None, :]
            matrix *= tl.exp(-rate * softplus(inputs_of(parts[3], past, row + one, True, INPUTS) + fade_bias))
            strength = tl.sigmoid(inputs_of(parts[4], past, row + one, True, INPUTS))
            matrix = shortened(matrix + key * ((value - tl.sum(key * matrix, 0)[None, :]) * strength))
            answer = tl.sum(query * matrix, 0)[None, :] * KEY_SIZE**-0.5
            tl.store(out + (first_row + row) * OUT_STRIDE + head * VALUE_SIZE + lane, answer, is_value & (row >= 0))
        if state >= 0:
            words = head_in(step, cache, state, first_head + head, HEAD, PAGE)
            store_shortened(words + entry, matrix, inside)
            keep_inputs(
                words + KEY_SIZE * VALUES, parts, past, end - (TAPS - 1), tl.where(stretch == 0, end, rows), INPUTS
            )
        first = end
