"""How a kernel's output is cut among the GPU's programs.

A product has a few candidates, and backends/cuda/tuning.py times them. They are the best of some hundreds on an H100.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from substrate.compiler import lower
from substrate.compiler.cuda.formats import DEPTH, GROUP, MAX_SAMPLES, code_of
from substrate.compiler.formats import round_up
from substrate.compiler.fuse import Kernel, grain_of
from substrate.compiler.limits import Limits
from substrate.compiler.plan import Plan
from substrate.core.errors import SetupError
from substrate.graph import ops

Style = Literal["rows", "product", "experts", "streams", "prompts", "recurrence", "shrink", "route", "sample"]

_FEWEST_ROWS = 8  # that the tensor cores take
_PROGRAMS = 264  # that keep memory busy: two for each multiprocessor of an H100
_LEAST_PROGRAMS = 128
_ROW_VALUES = 2048  # in the tile of a kernel that has no product
_TILE_VALUES = 2**15  # of a product: the sums that eight warps have registers for
_STAGE_BYTES = 48 * 1024  # so that three stages fit in an A100's shared memory
_ATTENTION_STAGES = 5  # pages' numbers take half of them, and with fewer no keys are loaded ahead
_SAMPLED_LANES = 4096
_STATE_VALUES = 2**14  # of a recurrent head's matrix, that eight warps keep in registers
_SMALL_WEIGHTS = 2**21  # a launch that reads fewer is too short for its tiles to matter
_PARTIAL_FLOATS = 2**23
TICKETS = 2**16
# Each of these takes its tile for one head or one whole row.
_ALONG_ROWS = ops.RmsNorm, ops.PlainRmsNorm, ops.LayerNorm, ops.Normalize, ops.Rotate, lower.Float8, lower.WriteCache
_STYLES: dict[type[ops.Op], Style] = {
    lower.Attend: "prompts",
    lower.Recur: "recurrence",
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
    down: int  # tiles, enough for any step of its bucket. Programs that a step does not need end at once.
    rows: int
    columns: int
    lanes: int
    warps: int = 4
    stages: int = 1  # turns of its loop whose loads it would have in flight
    stage_bytes: int = 1  # of shared memory, for each of those
    turn: int = 0  # the inputs or positions that a turn takes
    splits: int = 1  # programs that share it
    floats: int = 0  # of each one's partial result
    slots: int = 0  # of attention: one for each query head of each row


@dataclass(frozen=True)
class _Cut:
    """A product's candidate."""

    lanes: int
    warps: int
    turn: int  # inputs; in a tall tile, twice as many 8-bit floats
    stages: int
    programs: int  # it is split until it has about so many
    most_rows: int = 128


def batch_buckets(limits: Limits) -> list[int]:
    """The numbers of rows that steps are captured for. Media never come in few."""
    fewest = _FEWEST_ROWS if limits.decodes else 64 if limits.needs_features else 16
    return [*(rows for shift in range(24) if (rows := fewest << shift) < limits.max_rows), limits.max_rows]


def styles_of(kernel: Kernel, limits: Limits) -> list[Style]:
    """It has a launch for each."""
    style: Style = next((_STYLES[type(x.op)] for x in kernel.tensors if type(x.op) in _STYLES), "rows")
    return ["streams", style] if kernel.attention and limits.decodes else [style]


def rows_in(kernel: Kernel, bucket: int, limits: Limits) -> int:
    """The most that it has in a step of up to `bucket` rows and samples."""
    first = kernel.tensors[0]
    return min(-(-bucket // max(first.row_stride, 1)) * first.copies, limits.rows_of(first))


def matrix_of(product: ops.Tensor) -> lower.Matrix:
    """Or one of its experts'."""
    assert isinstance(product.op, lower.Matmul | lower.ExpertMatmul)
    return product.op.matrix if isinstance(product.op, lower.Matmul) else product.op.stack.matrix(0)


def products_of(kernel: Kernel) -> list[list[ops.Tensor]]:
    """Two that have one input and one format, as gate and up do, are a pair, which is computed as one product."""
    found = [x for x in kernel.tensors if isinstance(x.op, lower.Matmul | lower.ExpertMatmul)]
    is_pair = len(found) == 2 and len({(x.inputs[0], code_of(matrix_of(x))) for x in found}) == 1
    return [found] if is_pair else [[x] for x in found]


def tiles_for(kernels: Sequence[Kernel], style: Style, rows: int) -> list[list[TileShape]]:
    """The candidates for one launch. Each has a shape for each kernel."""
    if style not in ("product", "experts"):
        return [[_tile_of(kernel, style, rows) for kernel in kernels]]
    if routes := kernels[0].routes:  # a tile has rows of one expert, and room for twice an expert's share
        experts = routes.inputs[0].width
        cut = _cuts(tall := min(lanes_for(2 * rows // experts, _FEWEST_ROWS), 64))[0]
        return [[_product_tile(kernel, style, cut, tall, min(rows, rows // tall + experts)) for kernel in kernels]]
    weights = [matrix.weight for kernel in kernels for matrix in _matrices_of(kernel)]
    is_small = sum(weight.shape[0] * weight.inputs for weight in weights) < _SMALL_WEIGHTS
    candidates = [_product_tiles(kernels, cut, rows) for cut in _cuts(rows)]
    if rows > 16:  # the first serves wherever none is timed
        candidates.sort(key=lambda shapes: shapes[0].splits)
    return candidates[: 1 if is_small else None]


def _cuts(rows: int) -> list[_Cut]:
    """Adding up the splits of a tall tile is slow, so from 32 rows on they aim at one program a multiprocessor."""
    two, one = _PROGRAMS, _PROGRAMS // 2
    if rows <= 8:
        return [_Cut(128, 4, 256, 3, two), _Cut(64, 4, 256, 4, two), _Cut(64, 4, 128, 3, 2 * two)]
    if rows <= 16:
        return [_Cut(128, 8, 128, 4, two), _Cut(64, 4, 128, 4, two), _Cut(128, 8, 256, 4, one)]
    if rows <= 64:
        last = _Cut(64, 4, 128, 4, two) if rows <= 32 else _Cut(128, 8, 128, 5, one, 32)
        return [_Cut(128, 8, 128, 4, one), _Cut(64, 4, 128, 6, one), last]
    square, narrow = _Cut(128, 8, 64, 6, one), _Cut(64, 4, 128, 4, one)
    if rows <= 128:
        return [square, _Cut(128, 8, 128, 5, one, 64), narrow, replace(narrow, most_rows=64)]
    return [_Cut(128, 8, 64, 4, one, 256), square, *[narrow] * (rows <= 512)]


def _product_tiles(kernels: Sequence[Kernel], cut: _Cut, rows: int) -> list[TileShape]:
    widest = max(_product_tile(kernel, "product", cut, 1, 1).floats for kernel in kernels)
    tall = min(lanes_for(rows, _FEWEST_ROWS), cut.most_rows, lanes_for(_TILE_VALUES // widest))
    if kernels[0].row_stride == lower.PER_SAMPLE:  # a step of many rows mostly has few samples
        tall = min(tall, 128)
    shapes = [_product_tile(kernel, "product", cut, tall, -(-rows // tall)) for kernel in kernels]
    tiles = shapes[0].down * sum(-(-kernel.width // x.columns) for kernel, x in zip(kernels, shapes, strict=True))
    turns = min(matrix.weight.inputs for x in kernels for matrix in _matrices_of(x)) // max(x.turn for x in shapes)
    wanted = max(cut.programs // tiles, -(-_LEAST_PROGRAMS // tiles) if rows <= 16 else 1)
    splits = max(min(wanted, _PARTIAL_FLOATS // (tall * widest * tiles), turns // 2, 16), 1)
    return [replace(shape, splits=splits) for shape in shapes]


def _product_tile(kernel: Kernel, style: Style, cut: _Cut, rows: int, down: int) -> TileShape:
    matrices, paired = _matrices_of(kernel), len(products_of(kernel)[0])
    lanes = lanes_for(columns := _grain_of(kernel) or cut.lanes // paired)
    bits, filled = max(x.bits for x in matrices), [round_up(x.weight.inputs, DEPTH) for x in matrices]
    input_bytes = 1 if all(x.is_float8 for x in matrices) else 2
    turn = math.gcd(cut.turn * (2 // input_bytes if rows > 16 else 1), *filled)
    for_an_input = paired * lanes * bits // 8 + rows * input_bytes  # bytes
    while turn > GROUP and turn * for_an_input > _STAGE_BYTES:
        turn //= 2
    stages, stage_bytes = min(cut.stages, min(filled) // turn), turn * for_an_input
    floats = len(matrices) * rows * lanes
    is_large = floats > 128 * 128 or (floats == 128 * 128 and _grain_of(kernel))
    warps = max(cut.warps, min(lanes // 32, 8), 8 if is_large else 1)
    return TileShape(style, down, rows, columns, lanes, warps, stages, stage_bytes, turn, 1, floats)


def _matrices_of(kernel: Kernel) -> list[lower.Matrix]:
    return [matrix_of(x) for group in products_of(kernel) for x in group]


def _tile_of(kernel: Kernel, style: Style, rows: int) -> TileShape:
    width = kernel.width
    if kernel.attention:
        return _attention_tile(kernel, style, rows)
    if rule := kernel.recurrence:  # a tile has one sequence, and one head or an equal part of it
        most = _STATE_VALUES // (key_lanes := lanes_for(rule.key_size))
        columns = rule.value_size if rule.value_size <= most else math.gcd(rule.value_size, most)
        warps = 8 if 2 * key_lanes * columns > _STATE_VALUES else 4
        return TileShape(style, min(rows, MAX_SAMPLES), 1, columns, lanes_for(columns, 1), warps)
    if style in ("shrink", "route"):
        return TileShape(style, 1 if style == "route" else rows, 1, width, lanes_for(width), 4, 3, 64 * DEPTH)
    if style == "sample":
        return TileShape(style, rows, 1, width, lanes := min(lanes_for(width), _SAMPLED_LANES), max(lanes // 256, 4))
    lanes = lanes_for(columns := _grain_of(kernel) or min(width, _ROW_VALUES))
    tall = min(max(_ROW_VALUES // lanes, 1), 16)
    return TileShape(style, -(-rows // tall), tall, columns, lanes, min(max(lanes // 512, 4), 16))


def _attention_tile(kernel: Kernel, style: Style, rows: int) -> TileShape:
    assert kernel.attention
    size, sharing = kernel.attention.layer.head_size, kernel.attention.sharing
    lanes, heads = lanes_for(size), kernel.width // size // sharing
    keys = min(8192 // lanes, 64)
    if style == "streams":  # each needs a program, and the rest are dealt to those that see most
        tall, down, splits = 1, lanes_for(min(rows, MAX_SAMPLES), 1) + -(-_PROGRAMS // heads), 1
    else:
        most = 128 if lanes <= 128 and rows * sharing * heads >= 64 * _PROGRAMS else min(2**14 // lanes, 64)
        down = -(-rows // (tall := max(min(most // sharing, rows), 1)))
        splits = max(min(_PROGRAMS // (down * heads), 16), 1)
    slots = lanes_for(tall * sharing, 1)
    warps, floats = 8 if slots * lanes > 8192 else 4, round_up(slots * (lanes + 1), 16)
    splits = max(min(splits, _PARTIAL_FLOATS // (down * heads * floats)), 1)
    loop = _ATTENTION_STAGES, 2 * keys * lanes, keys
    return TileShape(style, down, tall, sharing * size, lanes, warps, *loop, splits, floats, slots)


def _grain_of(kernel: Kernel) -> int:
    """The columns that a tile must have; or 0, if any number will do. Only a norm can take several heads at once."""
    deciding = [x for x in kernel.tensors if isinstance(x.op, _ALONG_ROWS)] or kernel.tensors
    widest = max(map(grain_of, deciding))
    for tensor in deciding:
        size, is_norm = grain_of(tensor), isinstance(tensor.op, ops.RmsNorm | ops.PlainRmsNorm)
        if size not in (1, widest) and not (is_norm and size.bit_count() == 1 and widest % size == 0):
            what = f"{type(tensor.op).__name__} for heads of {size} within rows of {widest}"
            raise SetupError(f"the cuda back end has no {what}; try other weights than fp8, or --device cpu")
    return widest if widest > 1 else 0


def partial_floats(plan: Plan) -> int:
    """Room for the partial results of any launch."""
    kernels = (x for phase in plan.phases for x in phase if x.attention and plan.limits.decodes)
    tiles = ((x.width, _attention_tile(x, "streams", MAX_SAMPLES)) for x in kernels)
    return max([_PARTIAL_FLOATS, *(x.down * width // x.columns * x.floats for width, x in tiles)])


def shared_bytes(capability: int) -> int:
    """The most that one program may have."""
    return {80: 163, 87: 163, 90: 227, 100: 227}.get(capability, 99) * 1024


def lanes_for(count: int, least: int = 16) -> int:
    return max(1 << max(count - 1, 0).bit_length(), least)
