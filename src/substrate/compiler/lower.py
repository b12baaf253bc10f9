"""Rewrites a graph in the operations that the kernels really do.

Products get their input quantised, attention goes through the cache, and logits are sampled. Whatever follows the
last attention is computed only for the rows that are drawn from.
"""

from dataclasses import dataclass

from substrate.compiler.formats import GROUP, PANEL, cache_bytes, groups_of, round_up
from substrate.graph import ops
from substrate.graph.ops import Op, Tensor, Weight


@dataclass(frozen=True)
class Matrix:
    """A weight as it is packed."""

    weight: Weight
    bits: int

    @property
    def panels(self) -> int:
        return round_up(self.weight.shape[0], GROUP) // PANEL

    @property
    def groups(self) -> int:
        return groups_of(self.weight.shape[1])


@dataclass(frozen=True)
class CacheLayer:
    offset: int  # in bytes, within a page
    head_size: int


@dataclass(frozen=True)
class Lookup(Op):
    table: Matrix


@dataclass(frozen=True)
class Quantize(Op):
    """Makes rows into the input of a 4-bit or 8-bit product."""


@dataclass(frozen=True)
class Pad(Op):
    """Makes rows into the input of a bfloat16 product."""


@dataclass(frozen=True)
class Matmul(Op):
    matrix: Matrix


@dataclass(frozen=True)
class WriteCache(Op):
    layer: CacheLayer
    values: bool


@dataclass(frozen=True)
class Attend(Op):
    layer: CacheLayer
    sharing: int  # query heads for each KV head
    scale: float


@dataclass(frozen=True)
class Select(Op):
    """From one row for each token to one row for each draw."""


@dataclass(frozen=True)
class Sample(Op):
    pass


@dataclass(frozen=True)
class Lowered:
    tensors: list[Tensor]  # each after its inputs
    logits: Tensor
    page_bytes: int


def lower(graph: ops.Graph, bits: int) -> Lowered:
    tensors = ops.in_order(_select_early(graph.logits))
    # An error in the embedding or the output layer reaches the logits undiluted, so they never go below 8 bits.
    wide = {x.op.table for x in tensors if isinstance(x.op, ops.Embed)}
    wide.add([x.op.matrix for x in tensors if isinstance(x.op, ops.Linear)][-1])

    def matrix(weight: Weight) -> Matrix:
        return Matrix(weight, max(bits, 8) if weight in wide else bits)

    lowered: dict[Tensor, Tensor] = {}
    prepared: dict[Tensor, Tensor] = {}
    page_bytes = 0
    for tensor in tensors:
        op, inputs = tensor.op, tuple(lowered[x] for x in tensor.inputs)
        match op:
            case ops.Embed(table):
                op = Lookup(matrix(table))
            case ops.Linear(weight):
                (x,) = inputs
                op = Matmul(matrix(weight))
                inputs = (prepared.setdefault(x, Tensor(Pad() if bits == 16 else Quantize(), (x,), x.width)),)
            case ops.Attention(head_size, scale):
                queries, keys, values = inputs
                layer = CacheLayer(page_bytes, head_size)
                page_bytes += cache_bytes(keys.width // head_size, head_size)
                op = Attend(layer, queries.width // keys.width, scale)
                keys = Tensor(WriteCache(layer, values=False), (keys,), keys.width)
                values = Tensor(WriteCache(layer, values=True), (values,), values.width)
                inputs = (queries, keys, values)
        lowered[tensor] = Tensor(op, inputs, tensor.width)
    logits = lowered[tensors[-1]]
    return Lowered(ops.in_order(Tensor(Sample(), (logits,), logits.width)), logits, page_bytes)


def _select_early(logits: Tensor) -> Tensor:
    """Selects the drawn rows as soon as no attention needs the others."""
    tensors = ops.in_order(logits)
    for_all_rows = {x for x in tensors if not x.inputs or isinstance(x.op, ops.Attention)}
    for tensor in reversed(tensors):
        if tensor in for_all_rows:
            for_all_rows.update(tensor.inputs)
    drawn = {x: Tensor(Select(), (x,), x.width) for x in for_all_rows}
    for tensor in tensors:
        if tensor not in for_all_rows:
            drawn[tensor] = Tensor(tensor.op, tuple(drawn[x] for x in tensor.inputs), tensor.width)
    return drawn[logits]
