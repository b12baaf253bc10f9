"""Operations along a tile's rows, and those that gather a row from others. All compute in float32."""

import triton
import triton.language as tl

from substrate.compiler.cuda.kernels.step import (
    CROSS_FILLED,
    FEATURES,
    FIRST_ROW,
    HEIGHT_AXIS,
    IS_LONG,
    PER_SEQUENCE,
    SECOND_SEGMENT,
    WIDTH_AXIS,
    address_at,
    coordinate_of,
    length_of,
    position_of,
    span_of,
    token_of,
)


@triton.jit
def read(x: tl.tensor, STRIDE: tl.constexpr, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x + row * STRIDE + column, inside, 0).to(tl.float32)


@triton.jit
def vector(values: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(values + index, index < SIZE, 0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """What is not a number stays so."""
    return tl.where(x > high, high, tl.where(x < low, low, x))


@triton.jit
def gelu(x: tl.tensor, BY_TANH: tl.constexpr) -> tl.tensor:
    if BY_TANH:  # noqa: SIM108
        share = tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.707106781)
    return x * share


@triton.jit
def row_sum(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(inside, x, 0), 1)[:, None]


@triton.jit
def rms_norm(x: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(row_sum(x * x, inside) / WIDTH + EPSILON)


@triton.jit
def rms_norm_heads(x: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    """For a tile of several heads, whose size is a power of two."""
    heads = x.reshape(x.shape[0] * x.shape[1] // SIZE, SIZE)
    return rms_norm(heads, True, SIZE, EPSILON).reshape(x.shape)


@triton.jit
def layer_norm(x: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    return rms_norm(x - row_sum(x, inside) / WIDTH, inside, WIDTH, EPSILON)


@triton.jit
def normalize(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return x / tl.maximum(tl.sqrt(row_sum(x * x, inside)), 1e-12)


@triton.jit
def to_float8(x: tl.tensor, inside: tl.tensor, scales: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    """`scales` points at each row's, which makes its largest value the largest of E4M3."""
    scale = tl.maximum(tl.max(tl.where(inside, tl.abs(x), 0), 1)[:, None], 1e-20) / 448
    tl.store(scales, scale + 0 * row_sum(x, inside), is_real)  # rounding would hide a value that is not finite
    return (x / scale).to(tl.float8e4nv)


@triton.jit
def angles(
    step: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    HALF: tl.constexpr,
    AFTER_MEMORY: tl.constexpr,
    BY_LENGTH: tl.constexpr,
) -> tl.tensor:
    """The cosines, then the sines. A long sequence's frequencies follow the others. `axes` may be None."""
    span = span_of(step, row, 1)
    position, index = position_of(span, row, 1), column % HALF
    if axes is not None:
        position = coordinate_of(step, row, tl.load(axes + index).to(tl.int32))
    if AFTER_MEMORY:
        position += tl.load(span + CROSS_FILLED)
    if BY_LENGTH:
        index = index + HALF * tl.load(span + IS_LONG)
    turn = position.to(tl.float32) * tl.load(frequencies + index)
    return tl.where(column < HALF, tl.cos(turn), tl.sin(turn))


@triton.jit
def rotate(x: tl.tensor, turns: tl.tensor, FIRST: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """The tile is one head, and `turns` points at each row's angles."""
    lane = tl.arange(0, x.shape[1])[None, :]
    if x.shape[1] == 2 * HALF:  # as in most models, and this takes far fewer registers
        first, second = x.reshape(x.shape[0], 2, HALF).permute(0, 2, 1).split()
        cos, sin = tl.load(turns + tl.arange(0, HALF)[None, :]), tl.load(turns + tl.arange(HALF, 2 * HALF)[None, :])
        turned = tl.join(first * cos - second * sin, second * cos + first * sin).permute(0, 2, 1).reshape(x.shape)
    else:
        is_turned, is_first = (lane >= FIRST) & (lane < FIRST + 2 * HALF), lane < FIRST + HALF
        partner = tl.where(is_turned, tl.where(is_first, lane + HALF, lane - HALF), lane)
        other = tl.gather(x, tl.broadcast_to(partner, x.shape), 1)
        index = tl.maximum(lane - FIRST, 0) % HALF
        cos, sin = tl.load(turns + index), tl.load(turns + HALF + index)
        turned = tl.where(is_turned, x * cos + tl.where(is_first, -other, other) * sin, x)
    return turned


@triton.jit
def table_index(
    step: tl.tensor, row: tl.tensor, ROW_STRIDE: tl.constexpr, BY: tl.constexpr, ENTRIES: tl.constexpr
) -> tl.tensor:
    span = span_of(step, row, ROW_STRIDE)
    if BY == "token":
        index = token_of(step, row)
    elif BY == "position":
        index = position_of(span, row, ROW_STRIDE)
    elif BY == "segment":
        index = (position_of(span, row, ROW_STRIDE) >= tl.load(span + SECOND_SEGMENT)).to(tl.int32)
    elif BY == "height" or BY == "width":
        index = tl.minimum(coordinate_of(step, row, HEIGHT_AXIS if BY == "height" else WIDTH_AXIS), ENTRIES - 1)
    else:
        tl.static_assert(BY == "nothing")
        index = tl.zeros_like(row)
    return index


@triton.jit
def is_overlaid(step: tl.tensor, row: tl.tensor, TOKEN: tl.constexpr) -> tl.tensor:
    return (token_of(step, row) == TOKEN) & (address_at(span_of(step, row, 1) + FEATURES) != 0)


@triton.jit
def window(
    step: tl.tensor,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    centre: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BEFORE: tl.constexpr,
) -> tl.tensor:
    """`ROW_STRIDE` and `WIDTH` are those of `x`."""
    span, away = span_of(step, centre, ROW_STRIDE), column // WIDTH - BEFORE
    position = position_of(span, centre, ROW_STRIDE) + away
    return read(
        x, STRIDE, centre + away, column % WIDTH, inside & (position >= 0) & (position < length_of(span, ROW_STRIDE))
    )


@triton.jit
def average(
    x: tl.tensor, STRIDE: tl.constexpr, first: tl.tensor, column: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    total = read(x, STRIDE, first, column, inside)
    for index in range(1, SIZE):
        total += read(x, STRIDE, first + index, column, inside)
    return total / SIZE


@triton.jit
def pool(
    step: tl.tensor,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    sequence: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:
    span = span_of(step, sequence, PER_SEQUENCE)
    first, rows = tl.load(span + FIRST_ROW) // ROW_STRIDE, length_of(span, ROW_STRIDE)
    pooled = read(x, STRIDE, first + rows - 1 if MODE == "last" else first, column, inside)
    if MODE != "first" and MODE != "last":
        for index in range(1, tl.max(rows)):
            more = read(x, STRIDE, first + index, column, inside & (index < rows))
            if MODE == "max":
                pooled = tl.where(index < rows, tl.maximum(pooled, more, tl.PropagateNan.ALL), pooled)
            elif MODE == "weighted_mean":
                pooled += more * (index + 1)
            else:
                pooled += more
    if MODE == "mean":
        pooled /= rows.to(tl.float32)
    elif MODE == "mean_sqrt":
        pooled /= tl.sqrt(rows.to(tl.float32))
    elif MODE == "weighted_mean":
        pooled /= (rows * (rows + 1) // 2).to(tl.float32)
    return pooled
