"""The graph language. A tensor is a matrix with one row for each token of a step, and a fixed width.

The rows of a step may come from many sequences. Only `attention` looks beyond its own row.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint, by its name there. Matrices are [outputs, inputs]."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Op:
    """An operation and its constants. `graph.evaluate` gives each one's meaning."""


@dataclass(frozen=True)
class Embed(Op):
    table: Weight


@dataclass(frozen=True)
class Linear(Op):
    matrix: Weight


@dataclass(frozen=True)
class Bias(Op):
    vector: Weight


@dataclass(frozen=True)
class RmsNorm(Op):
    gain: Weight
    epsilon: float


@dataclass(frozen=True)
class Silu(Op):
    pass


@dataclass(frozen=True)
class Add(Op):
    pass


@dataclass(frozen=True)
class Multiply(Op):
    pass


@dataclass(frozen=True)
class Angles(Op):
    frequencies: tuple[float, ...]
    gain: float


@dataclass(frozen=True)
class Rotate(Op):
    pass


@dataclass(frozen=True)
class Attention(Op):
    head_size: int
    scale: float


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    op: Op
    inputs: tuple["Tensor", ...]
    width: int

    def __add__(self, other: "Tensor") -> "Tensor":
        return _elementwise(Add(), self, other)

    def __mul__(self, other: "Tensor") -> "Tensor":
        return _elementwise(Multiply(), self, other)


@dataclass(frozen=True)
class Graph:
    """A language model: the logits of each row's next token, for sequences of up to `context` tokens."""

    logits: Tensor
    context: int


def _elementwise(op: Op, a: Tensor, b: Tensor) -> Tensor:
    if a.width != b.width:
        raise ValueError(f"widths {a.width} and {b.width} differ")
    return Tensor(op, (a, b), a.width)


def embed(name: str, vocabulary: int, width: int) -> Tensor:
    """Each row's token, looked up in `name.weight`."""
    return Tensor(Embed(Weight(f"{name}.weight", (vocabulary, width))), (), width)


def linear(x: Tensor, name: str, width: int, bias: bool = False) -> Tensor:
    y = Tensor(Linear(Weight(f"{name}.weight", (width, x.width))), (x,), width)
    return Tensor(Bias(Weight(f"{name}.bias", (width,))), (y,), width) if bias else y


def rms_norm(x: Tensor, name: str, epsilon: float) -> Tensor:
    return Tensor(RmsNorm(Weight(f"{name}.weight", (x.width,)), epsilon), (x,), x.width)


def silu(x: Tensor) -> Tensor:
    return Tensor(Silu(), (x,), x.width)


def angles(frequencies: Sequence[float], gain: float = 1.0) -> Tensor:
    """The cosines, then the sines, of each row's position times each frequency."""
    return Tensor(Angles(tuple(frequencies), gain), (), 2 * len(frequencies))


def rotate(x: Tensor, by: Tensor) -> Tensor:
    """RoPE. `x` holds heads as wide as `by`; value i of a head's first half turns with value i of its second."""
    if x.width % by.width:
        raise ValueError(f"width {x.width} is not a whole number of heads of {by.width}")
    return Tensor(Rotate(), (x, by), x.width)


def attention(queries: Tensor, keys: Tensor, values: Tensor, head_size: int) -> Tensor:
    """Causal attention within each sequence. With fewer key heads, neighbouring query heads share one."""
    if keys.width != values.width or keys.width % head_size or queries.width % keys.width:
        raise ValueError(f"queries of width {queries.width} cannot share keys of width {keys.width}")
    return Tensor(Attention(head_size, head_size**-0.5), (queries, keys, values), queries.width)


def in_order(output: Tensor) -> list[Tensor]:
    """Every tensor that `output` needs, each after its inputs. A deep model would overflow a recursive walk."""
    ordered: dict[Tensor, None] = {}
    path = [output]
    while path:
        missing = next((x for x in path[-1].inputs if x not in ordered), None)
        if missing:
            path.append(missing)
        else:
            ordered[path.pop()] = None
    return list(ordered)


def weights_of(graph: Graph) -> list[Weight]:
    constants = (value for tensor in in_order(graph.logits) for value in vars(tensor.op).values())
    return list(dict.fromkeys(value for value in constants if isinstance(value, Weight)))
