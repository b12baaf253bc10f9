"""Products, on the tensor cores, with sums in float32. Weights are the left side, so a tile may have as few as 8 rows.

A matrix is its rows of codes, each filled to a whole `DEPTH`, and then its scales. backends/cuda/weights.py writes it.

    code  a row of codes                                            scales
    bf16  bfloat16                                                  none
    fp8   8-bit floats, E4M3                                        a float32 for each row
    int8  bytes, which become bfloat16 in registers                 a float32 for each row
    int4  of each 64 inputs, 16-bit word j holds inputs j (low),    a word for each row, for each 64 inputs in turn:
          j + 16, j + 32 and j + 48                                 the step (low) and level 0, in bfloat16
"""

import triton
import triton.language as tl

from substrate.compiler.cuda import formats
from substrate.compiler.cuda.kernels.overlap import prefetch

DEPTH, GROUP = tl.constexpr(formats.DEPTH), tl.constexpr(formats.GROUP)
_LINE = tl.constexpr(128)  # bytes of the cache
# Two codes at a time. Set into the bits of 128.0, a code is 128 more than itself, so no conversion is needed.
_LEVELS = tl.constexpr("""{
    .reg .b32 codes, one, offset;
    mov.b32 one, 0x3F803F80;
    mov.b32 offset, 0xC300C300;
    shr.b32 codes, $1, SHIFT;
    lop3.b32 codes, codes, 0x000F000F, 0x43004300, 0xEA;
    fma.rn.bf16x2 codes, codes, one, offset;
    fma.rn.bf16x2 $0, codes, $2, $3;
}""")
_SHIFTED = tl.constexpr(tuple(_LEVELS.value.replace("SHIFT", str(4 * place)) for place in range(4)))


@triton.jit
def levels_at(words: tl.tensor, scales: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Of the codes at one of the four places in each word."""
    given = [words, scales.to(tl.int16), (scales >> 16).to(tl.int16)]
    return tl.inline_asm_elementwise(_SHIFTED[PLACE], "=r,r,r,r", given, tl.bfloat16, True, 2)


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
def prefetch_weights(
    matrix: tl.tensor,
    columns: tl.tensor,
    split: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    SPLITS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """About the first `LINES` that a split will read of each row."""
    ahead = tl.minimum(tl.arange(0, LINES)[None, :] * _LINE, ROW_BYTES // SPLITS - 1)
    prefetch(
        matrix
        + tl.minimum(columns, OUTPUTS - 1)[:, None].to(tl.int64) * ROW_BYTES
        + split * ROW_BYTES // SPLITS
        + ahead
    )


@triton.jit
def matmul(
    x: tl.tensor,
    matrix: tl.tensor,
    columns: tl.tensor,
    split: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    TURN: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """One split's sums, as [columns, rows]. `x` points at the start of each row, and a turn takes `TURN` inputs."""
    FILLED: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH * DEPTH
    BITS: tl.constexpr = 16 if CODE == "bf16" else 4 if CODE == "int4" else 8
    KIND: tl.constexpr = tl.bfloat16 if CODE == "bf16" else tl.int8 if CODE == "int8" else tl.float8e4nv
    output = tl.minimum(columns, OUTPUTS - 1)[:, None]
    codes = matrix + output.to(tl.int64) * (FILLED * BITS // 8)
    scales = (matrix + OUTPUTS * FILLED * BITS // 8).to(tl.pointer_type(tl.int32)) + output
    if BITS == 8:
        scale = tl.load(scales).to(tl.float32, bitcast=True)
    total = tl.zeros((columns.shape[0], x.shape[0]), tl.float32)
    # The grid has no third axis, but ptxas cannot know that. It would take seconds to unroll a loop of known length.
    for turn in range(tl.program_id(2) + split * (FILLED // TURN) // SPLITS, (split + 1) * (FILLED // TURN) // SPLITS):
        index = turn * TURN + tl.arange(0, TURN)
        if INPUTS == FILLED:
            inputs = tl.load(x[None, :] + index[:, None])
        else:
            inputs = tl.load(x[None, :] + index[:, None], index[:, None] < INPUTS, 0.0)
        if CODE == "int4":
            weights = unpack_int4(codes + turn * (TURN // 2), scales + turn * (TURN // GROUP) * OUTPUTS, OUTPUTS, TURN)
        else:
            weights = tl.load(codes.to(tl.pointer_type(KIND)) + index[None, :]).to(inputs.dtype)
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
    values = tl.load(codes + index.to(tl.int64) * FILLED + column, inside, 0).to(tl.float32)
    if CODE == "int8":
        values *= tl.load((table + ENTRIES * FILLED).to(tl.pointer_type(tl.float32)) + index)
    return values
