"""Products, on the tensor cores, with sums in float32. Weights are the left side, so a tile may have as few as 8 rows.
Integers become bfloat16 in registers. An H100 sums 8-bit floats less finely, which adds 0.3% of error at 14,336 inputs.

A matrix is its rows of codes, each filled to a whole `DEPTH`, and then its scales. backends/cuda/weights.py writes it.

    code  a row of codes                                            scales
    bf16  bfloat16                                                  none
    fp8   8-bit floats, E4M3                                        a float32 for each row
    int8  of each 64 inputs, 16-bit word j holds inputs j (low)     a float32 for each row
          and j + 32
    int4  of each 64 inputs, 16-bit word j holds inputs j (low),    a word for each row, for each 64 inputs in turn:
          j + 16, j + 32 and j + 48                                 the step (low) and level 0, in bfloat16
"""

import triton
import triton.language as tl

from substrate.compiler.cuda import formats
from substrate.compiler.cuda.kernels.step import FIRST_ROW, HEIGHT_AXIS, SPAN_ROWS, WIDTH_AXIS, coordinate_of, span_of

DEPTH, GROUP = tl.constexpr(formats.DEPTH), tl.constexpr(formats.GROUP)
# Converting integers to floats is slow. So two codes at a time are set into the bits of 128.0, which makes each 128
# more than itself. A byte's highest bit is then subtracted in the same form.
_OF_INT4 = """{
    .reg .b32 codes, one, offset;
    mov.b32 one, 0x3F803F80;
    mov.b32 offset, 0xC300C300;
    shr.b32 codes, $1, SHIFT;
    lop3.b32 codes, codes, 0x000F000F, 0x43004300, 0xEA;
    fma.rn.bf16x2 codes, codes, one, offset;
    fma.rn.bf16x2 $0, codes, $2, $3;
}"""
_OF_INT8 = """{
    .reg .b32 codes, signs, minus_one;
    mov.b32 minus_one, 0xBF80BF80;
    shr.b32 codes, $1, SHIFT;
    lop3.b32 signs, codes, 0x00800080, 0x43004300, 0xEA;
    lop3.b32 codes, codes, 0x007F007F, 0x43004300, 0xEA;
    fma.rn.bf16x2 $0, signs, minus_one, codes;
}"""
_LEVELS = tl.constexpr(tuple(_OF_INT4.replace("SHIFT", str(shift)) for shift in (0, 4, 8, 12)))
_BYTES = tl.constexpr(tuple(_OF_INT8.replace("SHIFT", str(shift)) for shift in (0, 8)))


@triton.jit
def wait_for_products(SM: tl.constexpr) -> None:
    """Hopper's tensor cores read a product's weights from registers in the background, and Triton would let the next
    turn unpack its own over them, which spoils tall tiles: https://github.com/triton-lang/triton/issues/9433."""
    if SM == 90:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def levels_at(words: tl.tensor, scales: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Of the codes at one of the four places in each word."""
    given = [words, scales.to(tl.int16), (scales >> 16).to(tl.int16)]
    return tl.inline_asm_elementwise(_LEVELS[PLACE], "=r,r,r,r", given, tl.bfloat16, True, 2)


@triton.jit
def beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Along the last of three axes. It only renames registers."""
    return tl.join(left, right).permute(0, 1, 3, 2).reshape(left.shape[0], left.shape[1], 2 * left.shape[2])


@triton.jit
def unpack_int4(codes: tl.tensor, scales: tl.tensor, OUTPUTS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The next `COUNT` weights of each row."""
    words = tl.load(codes.to(tl.pointer_type(tl.int16)) + tl.arange(0, COUNT // 4)[None, :])
    words = words.reshape(codes.shape[0], COUNT // GROUP, GROUP // 4)
    own = tl.load(scales + tl.arange(0, COUNT // GROUP)[None, :] * OUTPUTS)[:, :, None]
    low = beside(levels_at(words, own, 0), levels_at(words, own, 1))
    return beside(low, beside(levels_at(words, own, 2), levels_at(words, own, 3))).reshape(codes.shape[0], COUNT)


@triton.jit
def unpack_int8(codes: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    words = tl.load(codes.to(tl.pointer_type(tl.int16)) + tl.arange(0, COUNT // 2)[None, :])
    words = words.reshape(codes.shape[0], COUNT // GROUP, GROUP // 2)
    low = tl.inline_asm_elementwise(_BYTES[0], "=r,r", [words], tl.bfloat16, True, 2)
    high = tl.inline_asm_elementwise(_BYTES[1], "=r,r", [words], tl.bfloat16, True, 2)
    return beside(low, high).reshape(codes.shape[0], COUNT)


@triton.jit
def matmul(
    x: tl.tensor,
    is_real: tl.tensor,
    matrix: tl.tensor,
    columns: tl.tensor,
    split: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    TURN: tl.constexpr,
    SPLITS: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """One split's sums, as [columns, rows]. `x` points at the start of each row, and a turn takes `TURN` inputs.
    Each column may have a `matrix` of its own. Only real rows are read, since many loads of one place queue up."""
    FILLED: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH * DEPTH
    BITS: tl.constexpr = 16 if CODE == "bf16" else 4 if CODE == "int4" else 8
    output = tl.minimum(columns, OUTPUTS - 1)[:, None]
    codes = matrix + output.to(tl.int64) * (FILLED * BITS // 8)
    scales = (matrix + OUTPUTS * FILLED * BITS // 8).to(tl.pointer_type(tl.int32)) + output
    if BITS == 8:
        scale = tl.load(scales).to(tl.float32, bitcast=True)
    total = tl.zeros((columns.shape[0], x.shape[0]), tl.float32)
    # The grid has no third axis, but ptxas cannot know that. It would take seconds to unroll a loop of known length.
    for turn in range(tl.program_id(2) + split * (FILLED // TURN) // SPLITS, (split + 1) * (FILLED // TURN) // SPLITS):
        index = turn * TURN + tl.arange(0, TURN)
        inside = is_real[None, :]
        if INPUTS < FILLED:
            inside &= index[:, None] < INPUTS
        inputs = tl.load(x[None, :] + index[:, None], inside, 0.0)
        if CODE == "int4" or CODE == "int8":
            wait_for_products(SM)  # no load moves ahead of it, and so no unpacking does
        if CODE == "int4":
            weights = unpack_int4(codes + turn * (TURN // 2), scales + turn * (TURN // GROUP) * OUTPUTS, OUTPUTS, TURN)
        elif CODE == "int8":
            weights = unpack_int8(codes + turn * TURN, TURN)
        else:
            weights = tl.load(codes.to(x.dtype) + index[None, :])
        total = tl.dot(weights, inputs, total)
    if BITS == 8:
        total *= scale
    return total


@triton.jit
def look_up(
    table: tl.tensor,
    index: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    ENTRIES: tl.constexpr,
    WIDTH: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """Reads rows back out of a matrix, so that a tied embedding is stored once."""
    FILLED: tl.constexpr = (WIDTH + DEPTH - 1) // DEPTH * DEPTH
    codes = table.to(tl.pointer_type(tl.int8 if CODE == "int8" else tl.bfloat16))
    if CODE == "int8":
        column = column // GROUP * GROUP + column % 32 * 2 + column % GROUP // 32
    values = tl.load(codes + index.to(tl.int64) * FILLED + column, inside, 0).to(tl.float32)
    if CODE == "int8":
        values *= tl.load((table + ENTRIES * FILLED).to(tl.pointer_type(tl.float32)) + index)
    return values


@triton.jit
def stretched_place(step: tl.tensor, row: tl.tensor, AXIS: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """An image's last patch is in its far corner."""
    span = span_of(step, row, 1)
    last = coordinate_of(step, tl.load(span + FIRST_ROW) + tl.load(span + SPAN_ROWS) - 1, AXIS)
    return tl.minimum(coordinate_of(step, row, AXIS), last).to(tl.float32) * (SIDE - 1) / tl.maximum(last, 1)


@triton.jit
def look_up_stretched(
    table: tl.tensor,
    step: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    SIDE: tl.constexpr,
    ENTRIES: tl.constexpr,
    WIDTH: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """A square table, interpolated at each row's patch."""
    down, across = stretched_place(step, row, HEIGHT_AXIS, SIDE), stretched_place(step, row, WIDTH_AXIS, SIDE)
    total = tl.zeros(inside.shape, tl.float32)
    for corner in tl.static_range(4):
        y, x = down.to(tl.int32) + corner // 2, across.to(tl.int32) + corner % 2
        index = tl.minimum(y, SIDE - 1) * SIDE + tl.minimum(x, SIDE - 1)  # an entry past the edge has no share
        share = (1 - tl.abs(down - y)) * (1 - tl.abs(across - x))
        total += look_up(table, index, column, inside, ENTRIES, WIDTH, CODE) * share
    return total
