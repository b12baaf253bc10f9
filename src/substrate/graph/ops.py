"""What a graph is made of. A tensor is a matrix with one row for each token, patch or frame of a step.

The rows of a step may come from many sequences. Only attention, windows and pooling look beyond their own row.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# The `row_stride` of a tensor that has one row for each sequence.
PER_SEQUENCE = 0

Pooling = Literal["first", "last", "mean", "mean_sqrt", "weighted_mean", "max"]
# What a row attends to. With "segments", the first segment sees all of itself, and the second what is earlier.
AttentionMask = Literal["all", "earlier", "segments"]


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint, by its name and shape there. Matrices are [outputs, inputs].

    A convolution's [outputs, channels, *places] is read as a matrix whose inputs go place by place.
    """

    name: str
    shape: tuple[int, ...]
    part: tuple[int, int] | None = None  # if it is only some of that tensor's outputs: its first, and their total

    @property
    def inputs(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def first(self) -> int:
        return self.part[0] if self.part else 0

    @property
    def whole(self) -> "Weight":
        return Weight(self.name, (self.part[1], *self.shape[1:])) if self.part else self


@dataclass(frozen=True)
class Experts:
    """One matrix of each expert."""

    name: str
    count: int
    module: str
    shape: tuple[int, int]

    def weight(self, expert: int) -> Weight:
        return Weight(f"{self.name}.{expert}.{self.module}.weight", self.shape)


@dataclass(frozen=True)
class Op:
    """An operation and its constants. `graph.layers` makes each one, and `graph.evaluate` gives its meaning."""


@dataclass(frozen=True)
class Embed(Op):
    table: Weight
    by: Literal["token", "position", "segment", "nothing"] = "token"  # by nothing, every row takes entry 0
    offset: int = 0


@dataclass(frozen=True)
class Features(Op):
    first: int
    of: int  # the width of the rows that come


@dataclass(frozen=True)
class Pixels(Op):
    scales: tuple[float, ...]
    shifts: tuple[float, ...]


@dataclass(frozen=True)
class Overlay(Op):
    token: int


@dataclass(frozen=True)
class Linear(Op):
    matrix: Weight
    precise: bool = False


@dataclass(frozen=True)
class Bias(Op):
    vector: Weight


@dataclass(frozen=True)
class RmsNorm(Op):
    """If the gain is narrower than a row, each head of that width has a norm of its own."""

    gain: Weight
    epsilon: float
    plus_one: bool = False


@dataclass(frozen=True)
class LayerNorm(Op):
    gain: Weight
    bias: Weight
    epsilon: float


@dataclass(frozen=True)
class Normalize(Op):
    pass


@dataclass(frozen=True)
class Silu(Op):
    pass


@dataclass(frozen=True)
class Gelu(Op):
    by_tanh: bool


@dataclass(frozen=True)
class Tanh(Op):
    pass


@dataclass(frozen=True)
class Add(Op):
    pass


@dataclass(frozen=True)
class Multiply(Op):
    pass


@dataclass(frozen=True)
class Scale(Op):
    factor: float


@dataclass(frozen=True)
class Join(Op):
    pass


@dataclass(frozen=True)
class Angles(Op):
    frequencies: tuple[float, ...]
    gain: float
    after_memory: bool = False
    longrope_threshold: int = 0  # all the rows of a sequence that is longer than this take the other frequencies
    long_frequencies: tuple[float, ...] = ()


@dataclass(frozen=True)
class Rotate(Op):
    head_size: int


@dataclass(frozen=True)
class Attention(Op):
    head_size: int
    scale: float
    mask: AttentionMask
    window: int = 0  # how many positions a row sees, its own included; 0 for no limit


@dataclass(frozen=True)
class Route(Op):
    """A row of the result holds the chosen experts, and then their weights."""

    chosen: int
    normalized: bool


@dataclass(frozen=True)
class Dispatch(Op):
    pass


@dataclass(frozen=True)
class ExpertLinear(Op):
    experts: Experts


@dataclass(frozen=True)
class Combine(Op):
    pass


@dataclass(frozen=True)
class CrossKV:
    """Keys and values that an encoder leaves for one layer of a decoder to attend to."""

    layer: int
    rows: int
    width: int
    head_size: int
    partly_filled: bool = False  # each sequence says how many rows its encoder left


@dataclass(frozen=True)
class StoreCrossKV(Op):
    memory: CrossKV


@dataclass(frozen=True)
class CrossAttention(Op):
    memory: CrossKV
    scale: float


@dataclass(frozen=True)
class Window(Op):
    size: int
    stride: int
    before: int


@dataclass(frozen=True)
class Pool(Op):
    mode: Pooling


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    op: Op
    inputs: tuple["Tensor", ...]
    width: int
    row_stride: int = 1  # how many of the step's rows make one of its own
    copies: int = 1  # of each such row: one for every expert that it has chosen

    def then(self, op: Op, *others: "Tensor", width: int | None = None) -> "Tensor":
        return Tensor(op, (self, *others), width or self.width, self.row_stride, self.copies)

    def __add__(self, other: "Tensor") -> "Tensor":
        return self._elementwise(Add(), other)

    def __mul__(self, other: "Tensor") -> "Tensor":
        return self._elementwise(Multiply(), other)

    def _elementwise(self, op: Op, other: "Tensor") -> "Tensor":
        if (self.width, self.row_stride, self.copies) != (other.width, other.row_stride, other.copies):
            raise ValueError(f"tensors of widths {self.width} and {other.width} differ in shape")
        return self.then(op, other)


@dataclass(frozen=True)
class Graph:
    """What one program computes, for sequences of up to `context` rows.

    A decoder takes a sequence in any pieces, and its one output is the logits of each row's next token. An encoder
    takes each sequence whole. Its outputs are a tensor for its caller, or memories for a decoder.
    """

    outputs: tuple[Tensor, ...]
    context: int
    decodes: bool


def in_order(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Every tensor that the outputs need, each after its inputs. A deep model would overflow a recursive walk."""
    ordered: dict[Tensor, None] = {}
    path = list(outputs)[::-1]
    while path:
        missing = next((x for x in path[-1].inputs if x not in ordered), None)
        if missing:
            path.append(missing)
        else:
            ordered[path.pop()] = None
    return list(ordered)


def weights_of(*graphs: Graph) -> list[Weight]:
    weights: list[Weight] = []
    for value in (value for graph in graphs for x in in_order(graph.outputs) for value in vars(x.op).values()):
        if isinstance(value, Experts):
            weights += map(value.weight, range(value.count))
        elif isinstance(value, Weight):
            weights.append(value)
    return list(dict.fromkeys(weights))
