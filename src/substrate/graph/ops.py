"""What a graph is made of. A tensor is a matrix with one row for each token, patch or frame of a step.

The rows of a step may come from many sequences. Only attention, recurrences, windows and pooling look beyond their own
row.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# The `row_stride` of a tensor that has one row for each sequence.
PER_SEQUENCE = 0

Pooling = Literal["first", "last", "mean", "mean_sqrt", "weighted_mean", "max"]
# What a row attends to. With "segments", the first segment sees all of itself, and the second what is earlier. With
# "images", a row sees what is earlier, and the rest of the image that it belongs to.
AttentionMask = Literal["all", "earlier", "segments", "images"]
# A row's coordinates. In a text all three are its position, less what earlier images have saved.
TIME, HEIGHT, WIDTH = AXES = 0, 1, 2


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint, by its name and shape there. Matrices are [outputs, inputs].

    A convolution's [outputs, channels, *places] is read as a matrix whose inputs go place by place.
    """

    name: str
    shape: tuple[int, ...]
    part: tuple[int, int] | None = None  # if it is only some of that tensor's outputs: its first, and their total
    runs: tuple[int, int] | None = None  # if those come so many at a time, and so far apart
    # It is stored as [inputs, outputs]; as several matrices, whose rows count on; or as a number that may be infinite.
    stored: Literal["transposed", "stacked", "limit"] | None = None

    @property
    def inputs(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def first(self) -> int:
        return self.part[0] if self.part else 0

    @property
    def whole(self) -> "Weight":
        return Weight(self.name, (self.part[1], *self.shape[1:]), stored=self.stored) if self.part else self

    def outputs(self, start: int, end: int) -> NDArray[np.intp]:
        """Which of the whole tensor's these are."""
        own, (length, period) = np.arange(start, end), self.runs or (1, 1)
        return self.first + own // length * period + own % length


@dataclass(frozen=True)
class Experts:
    """One matrix of each expert, or one bias."""

    name: str
    count: int
    module: str
    shape: tuple[int, ...]

    def weight(self, expert: int) -> Weight:
        return Weight(f"{self.name}.{expert}.{self.module}.{'weight' if self.shape[1:] else 'bias'}", self.shape)


@dataclass(frozen=True)
class Op:
    """An operation and its constants. `graph.layers` makes each one, and `graph.evaluate` gives its meaning."""


@dataclass(frozen=True)
class Embed(Op):
    table: Weight
    # By nothing, every row takes entry 0. By "grid", the table is a square that is stretched over an image's patches.
    by: Literal["token", "position", "segment", "nothing", "height", "width", "grid"] = "token"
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
    first: int = 0
    of: int = 0  # the width of the rows that come, if that is more than its own
    adds: bool = False


@dataclass(frozen=True)
class Linear(Op):
    matrix: Weight
    precise: bool = False


@dataclass(frozen=True)
class Bias(Op):
    vector: Weight


@dataclass(frozen=True)
class Gain(Op):
    vector: Weight  # or one number for all columns


@dataclass(frozen=True)
class Standardize(Op):
    means: Weight
    gains: Weight


@dataclass(frozen=True)
class RmsNorm(Op):
    """If the gain is narrower than a row, each head of that width has a norm of its own."""

    gain: Weight
    epsilon: float
    plus_one: bool = False


@dataclass(frozen=True)
class PlainRmsNorm(Op):
    size: int
    epsilon: float


@dataclass(frozen=True)
class LayerNorm(Op):
    gain: Weight
    bias: Weight | None
    epsilon: float


@dataclass(frozen=True)
class Normalize(Op):
    pass


@dataclass(frozen=True)
class Silu(Op):
    sharpness: float = 1.0


@dataclass(frozen=True)
class Sigmoid(Op):
    pass


@dataclass(frozen=True)
class SoftCap(Op):
    limit: float


@dataclass(frozen=True)
class Clamp(Op):
    low: float
    high: float
    shift: float = 0.0  # is added afterwards


@dataclass(frozen=True)
class Clip(Op):
    low: Weight
    high: Weight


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
class Gate(Op):
    """Multiplies each row by the one number that its second input has for it."""


@dataclass(frozen=True)
class Scale(Op):
    factor: float


@dataclass(frozen=True)
class Join(Op):
    pass


@dataclass(frozen=True)
class Slice(Op):
    first: int
    count: int


@dataclass(frozen=True)
class Angles(Op):
    frequencies: tuple[float, ...]
    gain: float
    after_memory: bool = False
    longrope_threshold: int = 0  # all the rows of a sequence that is longer than this take the other frequencies
    long_frequencies: tuple[float, ...] = ()
    axes: tuple[int, ...] = ()  # for each frequency, the coordinate that takes the position's place


@dataclass(frozen=True)
class Rotate(Op):
    head_size: int
    first: int = 0


@dataclass(frozen=True)
class DistanceBiases:
    """What is added to a score for the key's position less the query's."""

    table: Weight  # [buckets, heads]
    buckets: tuple[int, ...]  # of each distance from -n to n; one that is farther counts as the nearest of these


@dataclass(frozen=True)
class Attention(Op):
    head_size: int
    scale: float
    mask: AttentionMask
    window: int = 0  # a row sees only the positions that are nearer than this; 0 for no limit
    sinks: Weight | None = None  # for each head, the score of one more key, which has no value
    biases: Weight | None = None  # this and the next are of its `DistanceBiases`
    buckets: tuple[int, ...] = ()


@dataclass(frozen=True)
class DeltaRule(Op):
    taps: Weight
    log_rates: Weight
    fade_biases: Weight
    key_heads: int
    key_size: int
    value_size: int

    @property
    def heads(self) -> int:
        return self.log_rates.shape[0]


@dataclass(frozen=True)
class Route(Op):
    """A row of the result holds the chosen experts, and then their weights."""

    chosen: int
    normalized: bool
    gains: Weight | None = None  # of each expert's weight


@dataclass(frozen=True)
class Dispatch(Op):
    pass


@dataclass(frozen=True)
class ExpertLinear(Op):
    experts: Experts
    biases: Experts | None = None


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
    causal: bool = True  # among the rows' own keys


@dataclass(frozen=True)
class Window(Op):
    size: int
    stride: int
    before: int
    averaged: bool = False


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

    A decoder takes a sequence in any pieces, and its output is the logits of each row's next token. It may
    have a second, which its caller gets for every row. An encoder takes each sequence whole. Its outputs are a tensor
    for its caller, or memories for a decoder.
    """

    outputs: tuple[Tensor, ...]
    context: int
    decodes: bool
    image_rows: int = 0  # the most that see each other, and so must be in one step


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
