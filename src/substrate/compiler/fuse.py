"""Groups operations into kernels, and kernels into phases.

A kernel computes its output tile by tile. It may begin with products or with attention, and it ends with operations
that go row by row while the tile is still in the first-level cache. One rule does all the fusing: an operation joins
the kernels that made its newest inputs, if a tile can be wide enough to hold what it must see at once. That gives
norm + quantise, product + RoPE + cache write, gate × up + quantise, and product + residual.
"""

import math
from dataclasses import dataclass

from substrate.compiler import lower
from substrate.compiler.formats import BLOCK, round_up
from substrate.compiler.refine import AttendParts, WeighSlices
from substrate.graph import ops
from substrate.graph.ops import Tensor

# A tile of a product this large is about a millisecond of the widest models' work, which bounds the time to pause.
_PRODUCT_ROWS = 64
_MAX_PRODUCT_COLUMNS = 256
# On a processor, no tile is widened past so many weights. A phase of few large tiles leaves many threads idle.
MOST_TILE_WEIGHTS = 2**19
_LONG_ROW, _PIECE = 3072, (16, 512)  # a longer row is worth sharing among threads, in pieces of these rows and columns
_SHRINK_ROWS = 4  # few, so that a step of many adapters is shared among the threads
_ALL_ROWS = 2**24
_QUERIES = 6  # as in kernels/attention.h
_PRODUCTS = (lower.Matmul, lower.ExpertMatmul)
_BY_COLUMN: tuple[type[ops.Op], ...] = (
    *_PRODUCTS,
    lower.Quantize,
    lower.Pad,
    ops.Bias,
    ops.Add,
    ops.Multiply,
    ops.Silu,
    ops.Gelu,
    ops.Tanh,
)
_BY_COLUMN += (ops.Sigmoid, ops.SoftCap, ops.Clamp, ops.Clip, ops.Gain, ops.Standardize, ops.Gate)
_GATHERING = (
    lower.Select,
    lower.Sample,
    ops.Window,
    ops.Pool,
    ops.Join,
    ops.Slice,
    ops.Dispatch,
    ops.Combine,
    lower.Recur,
)
_SPREAD = AttendParts, WeighSlices  # each is a kernel by itself, and a tile is one of its columns


@dataclass(eq=False)
class Kernel:
    tensors: list[Tensor]
    phase: int

    @property
    def width(self) -> int:
        return self.tensors[0].width

    @property
    def row_stride(self) -> int:
        """Of its tiles. A recurrence takes each sequence's rows in turn."""
        return ops.PER_SEQUENCE if self.recurrence else self.tensors[0].row_stride

    @property
    def description(self) -> str:
        return "_".join(dict.fromkeys(type(x.op).__name__.lower() for x in self.tensors))

    @property
    def attention(self) -> lower.Attend | None:
        return op if isinstance(op := self.tensors[0].op, lower.Attend) else None

    @property
    def recurrence(self) -> lower.Recur | None:
        return op if isinstance(op := self.tensors[0].op, lower.Recur) else None

    @property
    def for_adapters(self) -> bool:
        """Whether a step without adapters skips it."""
        return isinstance(self.tensors[0].op, lower.Shrink)

    @property
    def routes(self) -> Tensor | None:
        """If it has them, a tile's rows are those that have chosen one expert."""
        first = self.tensors[0]
        return first.inputs[1] if isinstance(first.op, ops.Dispatch | lower.ExpertMatmul) else None

    @property
    def tile(self) -> tuple[int, int]:
        """Rows and columns."""
        if attend := self.attention:
            return _rows_for(attend), math.lcm(attend.sharing * attend.layer.head_size, *_groups_of(self.tensors))
        if self.recurrence:
            return 1, self.recurrence.value_size
        if isinstance(op := self.tensors[0].op, _SPREAD):
            return _rows_for(op.attend) if isinstance(op, AttendParts) else 1, 1
        if self.for_adapters:
            return _SHRINK_ROWS, self.width
        if isinstance(op, ops.Route):
            return _ALL_ROWS, self.width
        if any(map(is_tile_wide, self.tensors)):
            return _PRODUCT_ROWS, _columns_for(self.tensors)
        if self.width > _LONG_ROW and (columns := math.lcm(_PIECE[1], _columns_for(self.tensors))) < self.width:
            return _PIECE[0], columns
        return 1, round_up(self.width, BLOCK)


def is_tile_wide(tensor: Tensor) -> bool:
    """Whether it is computed for all of a tile's rows at once, and not row by row."""
    return isinstance(tensor.op, (*_PRODUCTS, lower.Attend, lower.Shrink, ops.Route))


def fuse(tensors: list[Tensor], most_weights: float = math.inf) -> list[list[Kernel]]:
    """The phases, in order. A kernel runs in the first phase at which its inputs are whole."""
    home: dict[Tensor, Kernel] = {}
    for tensor in tensors:
        newest = max((home[x].phase for x in tensor.inputs), default=-1)
        makers = list(dict.fromkeys(home[x] for x in tensor.inputs if home[x].phase == newest))
        if all(home[x].phase < newest for x in _read_whole(tensor)) and _can_join(tensor, makers, most_weights):
            kernel = Kernel([*(x for maker in makers for x in maker.tensors), tensor], newest)
        else:
            kernel = Kernel([tensor], newest + 1)
        home.update(dict.fromkeys(kernel.tensors, kernel))
    phases: list[list[Kernel]] = [[] for _ in range(max(kernel.phase for kernel in home.values()) + 1)]
    for kernel in dict.fromkeys(home.values()):
        phases[kernel.phase].append(kernel)
    return phases


def _read_whole(tensor: Tensor) -> tuple[Tensor, ...]:
    """The inputs of which it needs more than the same rows and columns."""
    if is_tile_wide(tensor) or isinstance(tensor.op, (*_GATHERING, *_SPREAD)):
        return tensor.inputs
    return tensor.inputs[1:] if isinstance(tensor.op, ops.Rotate | ops.Gate) else ()


def _can_join(tensor: Tensor, makers: list[Kernel], most_weights: float) -> bool:
    if not makers or any(maker.recurrence for maker in makers):
        return False
    if any(maker.attention for maker in makers):
        return len(makers) == 1 and grain_of(tensor) == 1 and makers[0].tile[1] % BLOCK == 0
    joined = [tensor, *(x for maker in makers for x in maker.tensors)]
    if not any(map(is_tile_wide, joined)):
        return True
    columns, inputs = _columns_for(joined), sum(x.inputs[0].width for x in joined if isinstance(x.op, _PRODUCTS))
    return columns == BLOCK or (columns <= _MAX_PRODUCT_COLUMNS and columns * inputs <= most_weights)


def _columns_for(tensors: list[Tensor]) -> int:
    return math.lcm(BLOCK, *map(grain_of, tensors), *_groups_of(tensors))


def _groups_of(tensors: list[Tensor]) -> list[int]:
    return [x.op.group for x in tensors if isinstance(x.op, lower.Quantize)]


def _rows_for(attend: lower.Attend) -> int:
    return math.lcm(_QUERIES, attend.sharing) // attend.sharing


def grain_of(tensor: Tensor) -> int:
    """How many neighbouring columns it must see at once."""
    match tensor.op:
        case ops.Rotate(head_size) | ops.PlainRmsNorm(head_size):
            return head_size
        case ops.RmsNorm(gain):
            return gain.shape[0]
        case lower.WriteCache(layer):
            return layer.head_size
    return 1 if isinstance(tensor.op, _BY_COLUMN) else tensor.width
