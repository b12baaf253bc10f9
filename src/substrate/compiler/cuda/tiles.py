"""How a kernel's output is cut among the GPU's programs. These sizes are reasoned, and have not been tuned."""

from dataclasses import dataclass
from typing import Literal

from substrate.compiler import lower
from substrate.compiler.cuda.formats import DEPTH
from substrate.compiler.fuse import Kernel, grain_of
from substrate.compiler.limits import Limits
from substrate.graph import ops

Style = Literal["rows", "product", "experts", "attention", "shrink", "route", "sample"]

FEW_ROWS = 16  # the least that the tensor cores take. A step of no more is bound by memory, and gets narrow tiles.
_MANY_ROWS = 64
_ROW_VALUES = 2048  # in the tile of a kernel that has no product
_STYLES: dict[type[ops.Op], Style] = {
    lower.Attend: "attention",
    lower.Shrink: "shrink",
    ops.Route: "route",
    lower.Sample: "sample",
    lower.ExpertMatmul: "experts",
    lower.Matmul: "product",
}


@dataclass(frozen=True)
class TileShape:
    """Triton's blocks are powers of two, so a tile's `columns` may leave some of its `lanes` empty."""

    style: Style
    rows: int
    columns: int
    lanes: int
    warps: int = 4
    stages: int = 1  # turns of its loop whose loads it would have in flight
    stage_bytes: int = 1  # of shared memory, for each of those


def batch_buckets(limits: Limits) -> list[int]:
    """The numbers of rows that steps are captured for. Media never come in few."""
    buckets = [rows for rows in (FEW_ROWS, *(_MANY_ROWS << shift for shift in range(16))) if rows < limits.max_rows]
    return [*buckets[limits.needs_features :], limits.max_rows]


def tile_of(kernel: Kernel, few_rows: bool) -> TileShape:
    styles = [_STYLES[type(x.op)] for x in kernel.tensors if type(x.op) in _STYLES]
    style: Style = styles[0] if styles else "rows"
    rows, width = FEW_ROWS if few_rows else _MANY_ROWS, kernel.width
    if attend := kernel.attention:
        size, sharing = attend.layer.head_size, attend.sharing
        lanes = lanes_for(size)
        return TileShape(style, max(rows // sharing, 1), sharing * size, lanes, 4, 3, 4 * keys_for(lanes) * lanes)
    if style in ("shrink", "route"):
        return TileShape(style, 1, width, lanes_for(width), 4, 3, 4 * FEW_ROWS * DEPTH)
    if style == "sample":
        return TileShape(style, 1, width, min(lanes_for(width), 8192), 16 if width > 8192 else 4)
    grains = {grain_of(x) for x in kernel.tensors} - {1}
    if len(grains) > 1:
        raise TypeError(f"no tile holds both {' and '.join(map(str, grains))} columns as one")
    if style == "rows":
        lanes = lanes_for(columns := max(grains, default=min(width, _ROW_VALUES)))
        return TileShape(style, min(max(_ROW_VALUES // lanes, 1), FEW_ROWS), columns, lanes, 8 if lanes > 2048 else 4)
    # A hundred and more processors must all stream weights, so a narrow matrix is cut finely.
    lanes = lanes_for(columns := max(grains, default=32 if few_rows and width <= 8192 else 64))
    depth = max(x.inputs[0].width for x in kernel.tensors if type(x.op) in _STYLES)
    stages = min(-(-depth // DEPTH), 8 if few_rows else 4)
    return TileShape(style, rows, columns, lanes, 8 if rows * lanes >= 8192 else 4, stages, 2 * DEPTH * (rows + lanes))


def tiles_down(kernel: Kernel, tile: TileShape, bucket: int, limits: Limits) -> int:
    """Enough for any step of up to `bucket` rows and samples. Programs that a step does not need end at once."""
    first = kernel.tensors[0]
    rows = min(-(-bucket // max(first.row_stride, 1)) * first.copies, limits.rows_of(first))
    if tile.style == "experts" and kernel.routes:
        return min(rows, rows // tile.rows + kernel.routes.inputs[0].width)
    return {"route": 1, "attention": rows}.get(tile.style, -(-rows // tile.rows))


def shared_bytes(capability: int) -> int:
    """The most that one program may have."""
    return {80: 163, 87: 163, 90: 227, 100: 227}.get(capability, 99) * 1024


def lanes_for(count: int) -> int:
    return max(1 << (count - 1).bit_length(), 16)


def keys_for(lanes: int) -> int:
    """Positions between two corrections of the running softmax."""
    return min(8192 // lanes, 64)
