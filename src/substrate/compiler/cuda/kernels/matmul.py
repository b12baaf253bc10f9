"""Products. Weights become bfloat16 in registers and go through the tensor cores, with sums in float32.

A matrix is its rows of codes, each filled to a whole `DEPTH`, and then its scales. backends/cuda/weights.py writes it.

    bits  a row of codes                                            scales
    16    bfloat16                                                  none
    8     int8                                                      a float32 for each row
    4     byte j of every 64 holds inputs j (low) and j + 64        a word for each row, for each 64 inputs in turn:
                                                                    the step (low) and level 0, in bfloat16
"""

import triton
import triton.language as tl

from substrate.compiler.cuda import formats

DEPTH, GROUP = tl.constexpr(formats.DEPTH), tl.constexpr(formats.GROUP)


@triton.jit
def inputs_at(x: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, INPUTS: tl.constexpr) -> tl.tensor:
    """`x` points at the start of each row."""
    index = first + tl.arange(0, COUNT)[None, :]
    if INPUTS % DEPTH == 0:  # noqa: SIM108
        values = tl.load(x + index)
    else:
        values = tl.load(x + index, index < INPUTS, 0)
    return values


@triton.jit
def level(codes: tl.tensor, word: tl.tensor) -> tl.tensor:
    step, lowest = (word << 16).to(tl.float32, bitcast=True), (word >> 16 << 16).to(tl.float32, bitcast=True)
    return codes.to(tl.float32) * step + lowest


@triton.jit
def matmul(
    x: tl.tensor, matrix: tl.tensor, column: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    FILLED: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH * DEPTH
    output = tl.minimum(column, OUTPUTS - 1)
    codes, scales = matrix + output.to(tl.int64) * (FILLED * BITS // 8), matrix + OUTPUTS * FILLED * BITS // 8
    total = tl.zeros((x.shape[0], column.shape[1]), tl.float32)
    for first in range(0, FILLED, DEPTH):
        if BITS == 4:
            both = tl.load(codes + first // 2 + tl.arange(0, GROUP)[:, None])
            words = scales.to(tl.pointer_type(tl.int32)) + first // GROUP * OUTPUTS + output
            low, high = level(both & 15, tl.load(words)), level(both >> 4, tl.load(words + OUTPUTS))
            total = tl.dot(inputs_at(x, first, GROUP, INPUTS), low.to(tl.bfloat16), total)
            total = tl.dot(inputs_at(x, first + GROUP, GROUP, INPUTS), high.to(tl.bfloat16), total)
        else:
            values = codes.to(tl.pointer_type(tl.int8 if BITS == 8 else tl.bfloat16))
            weights = tl.load(values + first + tl.arange(0, DEPTH)[:, None])
            total = tl.dot(inputs_at(x, first, DEPTH, INPUTS), weights.to(tl.bfloat16), total)
    if BITS == 8:
        total *= tl.load(scales.to(tl.pointer_type(tl.float32)) + output)
    return total


@triton.jit
def look_up(
    table: tl.tensor,
    index: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    ENTRIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Reads rows back out of a matrix, so that a tied embedding is stored once."""
    FILLED: tl.constexpr = (WIDTH + DEPTH - 1) // DEPTH * DEPTH
    codes = table.to(tl.pointer_type(tl.int8 if BITS == 8 else tl.bfloat16))
    values = tl.load(codes + index.to(tl.int64) * FILLED + column, inside, 0).to(tl.float32)
    if BITS == 8:
        values *= tl.load((table + ENTRIES * FILLED).to(tl.pointer_type(tl.float32)) + index)
    return values
