"""Rewrites a graph in the operations that the kernels really do.

Products get their input quantised, and attention goes through pages of keys and values. A decoder's logits are
sampled, and whatever follows its last attention is computed only for the rows that are sampled from. Every linear layer
gets a site, where a sequence's adapter adds to it. An expert's layers get none.
"""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from substrate.compiler.formats import BLOCK, MAX_REPLAYED, PAGE_ROWS, blocks_of, round_up
from substrate.compiler.tables import tables_of
from substrate.graph import ops
from substrate.graph.ops import Op, Tensor, Weight
from substrate.models.lora import MAX_RANK

# All of the cross-attention keys; those that are filled; or those and all of the sequence's own.
CrossMask = Literal["cross_all", "cross_filled", "cross_and_own"]
# The `row_stride` of a tensor that has one row for each sample request.
PER_SAMPLE = -1
# Of a `Routing` in kernels/experts.h: its head, and each of its entries.
_ROUTING_WORDS, _ENTRY_WORDS = 1, 6
_LARGE_WIDTH = 2048  # where models of about a billion weights begin


@dataclass(frozen=True)
class Smoothing:
    """A factor for each input of these weights, which all multiply the same rows. See calibrate.py."""

    weights: tuple[Weight, ...]


@dataclass(frozen=True)
class Matrix:
    """A weight as it is packed."""

    weight: Weight
    bits: int
    is_float8: bool = False
    group: int = BLOCK
    smoothing: Smoothing | None = None

    @property
    def strips(self) -> int:
        return blocks_of(self.weight.shape[0])

    @property
    def depth(self) -> int:
        return blocks_of(self.weight.inputs)

    @property
    def padded_weights(self) -> int:
        return self.strips * self.depth * BLOCK * BLOCK


@dataclass(frozen=True)
class Stack:
    """The experts' matrices, packed one after another."""

    experts: ops.Experts
    bits: int
    is_float8: bool = False

    def matrix(self, expert: int) -> Matrix:
        return Matrix(self.experts.weight(expert), self.bits, self.is_float8)


@dataclass(frozen=True)
class Site:
    """A layer that an adapter may change. Its matrices take the same input as the layer's own, but never in 4 bits."""

    weight: Weight
    bits: int


@dataclass(frozen=True)
class CacheLayer:
    """One layer's keys and values: a part of each page of one table, or a run of pages in a sequence's memory."""

    number: int
    width: int
    head_size: int
    memory: ops.CrossKV | None = None
    table: int = 0
    bits: tuple[int, int] | None = None  # of its keys and its values, as integers with scales; or else float16

    @property
    def page_bytes(self) -> int:
        """Of its part of a page."""
        padded = round_up(self.head_size, 16)
        position = padded * sum(self.bits) // 8 + 2 * 4 if self.bits else 2 * padded * 2
        return self.width // self.head_size * PAGE_ROWS * position


@dataclass(frozen=True)
class Lookup(Op):
    table: Matrix
    by: str
    offset: int


@dataclass(frozen=True)
class Quantize(Op):
    """Makes rows into the input of a 4-bit or 8-bit product."""

    group: int = BLOCK
    smoothing: Smoothing | None = None
    for_adapters: bool = False  # so a step without any skips it


@dataclass(frozen=True)
class Pad(Op):
    """Makes rows into the input of a bfloat16 product."""

    for_adapters: bool = False


@dataclass(frozen=True)
class Float8(Op):
    """Makes rows into the input of a product of 8-bit floats, with one scale for each row."""


@dataclass(frozen=True)
class Shrink(Op):
    """The first half of an adapter's product."""

    site: Site


@dataclass(frozen=True)
class Matmul(Op):
    """A second input is a `Shrink`, and the product then includes the adapter's second half."""

    matrix: Matrix


@dataclass(frozen=True)
class ExpertMatmul(Op):
    stack: Stack
    biases: ops.Experts | None = None


@dataclass(frozen=True)
class WriteCache(Op):
    layer: CacheLayer
    values: bool


@dataclass(frozen=True)
class Attend(Op):
    layer: CacheLayer
    sharing: int  # query heads for each KV head
    scale: float
    mask: ops.AttentionMask | CrossMask
    repeats: int = 1  # if each KV head is taken as this many, `sharing` is that much less
    sinks: Weight | None = None
    window: int = 0  # an encoder's; a decoder's is that of its layer's table
    biases: Weight | None = None
    buckets: tuple[int, ...] = ()


@dataclass(frozen=True)
class Recur(ops.DeltaRule):
    """With its place in a state, which has the heads of all layers one after another, a few in each page."""

    first_head: int

    @property
    def head_bytes(self) -> int:
        """Of its matrix and its latest inputs, as kernels/recurrence.h has them."""
        values = round_up(self.value_size, 64)
        inputs = 2 * round_up(self.key_size, 16) + values + 16
        return 4 * (self.key_size * values + (self.taps.inputs - 1 + MAX_REPLAYED) * inputs)


@dataclass(frozen=True)
class Select(Op):
    """From one row for each token to one row for each sample request."""


@dataclass(frozen=True)
class Sample(Op):
    pass


@dataclass(frozen=True)
class Lowered:
    tensors: list[Tensor]  # each after its inputs
    output: Tensor | None  # what the caller may read
    hidden: Tensor | None = None  # and a decoder's second output


def lower(graph: ops.Graph, bits: int, float8: bool = False) -> Lowered:
    outputs = (_select_early(*graph.outputs), *graph.outputs[1:]) if graph.decodes else graph.outputs
    tables = tables_of(graph)
    tensors = ops.in_order(outputs)
    wide = _sensitive_weights(tensors)

    def matrix(weight: Weight, precise: bool = False) -> Matrix:
        if precise or weight in wide:
            return Matrix(weight, 16 if precise else max(bits, 8))
        return Matrix(weight, bits, float8)

    lowered: dict[Tensor, Tensor] = {}
    prepared: dict[tuple[Tensor, Op], Tensor] = {}
    written: dict[Tensor, tuple[CacheLayer, tuple[Tensor, Tensor]]] = {}  # by their keys
    recurrent_heads = 0

    def prepare(x: Tensor, bits: int, as_float8: bool = False) -> Tensor:
        for op in [Pad() if bits == 16 else Quantize(), *[Float8()] * as_float8]:
            x = prepared.setdefault((x, op), x.then(op))
        return x

    for number, tensor in enumerate(tensors):
        op, inputs, width = tensor.op, tuple(lowered[x] for x in tensor.inputs), tensor.width
        match op:
            case ops.Embed(table, by, offset):
                op = Lookup(matrix(table), by, offset)
            case ops.Linear(weight, precise):
                (x,), op = inputs, Matmul(matrix(weight, precise))
                inputs = (prepare(x, op.matrix.bits, op.matrix.is_float8),)
                if len(weight.shape) == 2:
                    shrink = Shrink(Site(weight, max(op.matrix.bits, 8)))
                    inputs += (prepare(x, op.matrix.bits).then(shrink, width=MAX_RANK),)
            case ops.Route(chosen):
                width = _ROUTING_WORDS + chosen * _ENTRY_WORDS
            case ops.ExpertLinear(experts, biases):
                op = ExpertMatmul(Stack(experts, bits, float8), biases)
                inputs = prepare(inputs[0], bits, float8), inputs[1]
            case ops.Attention(head_size, scale, mask, window, sinks, biases, buckets):
                queries, keys, values = inputs
                layer = CacheLayer(number, keys.width, head_size, table=tables.of[tensor.inputs[1]])
                layer, writes = written.setdefault(keys, (layer, _write(layer, keys, values)))
                how = sinks, 0 if graph.decodes else window, biases, buckets
                op, inputs = Attend(layer, queries.width // keys.width, scale, mask, 1, *how), (queries, *writes)
            case ops.DeltaRule():
                op = Recur(**vars(op), first_head=recurrent_heads)
                recurrent_heads += op.heads
            case ops.CrossAttention(memory, scale, causal):
                (queries, *own), layer = inputs, _layer_of(memory)
                of_memory: CrossMask = "cross_filled" if memory.partly_filled else "cross_all"
                with_own: ops.AttentionMask | CrossMask = "earlier" if causal else "cross_and_own"
                op = Attend(layer, tensor.width // memory.width, scale, with_own if own else of_memory)
                inputs = (queries, *_write(layer, *own)) if own else inputs
            case ops.StoreCrossKV(memory):
                inputs = _write(_layer_of(memory), *inputs)
        lowered[tensor] = dataclasses.replace(tensor, op=op, inputs=inputs, width=width)

    ends = [lowered[x] for x in outputs]
    output = next((x for x in ends if not isinstance(x.op, ops.StoreCrossKV)), None)
    ordered = ops.in_order([ends[0].then(Sample()), *ends[1:]] if graph.decodes else ends)
    return Lowered(
        [x for x in ordered if not isinstance(x.op, ops.StoreCrossKV)],
        output,
        ends[1] if graph.decodes and ends[1:] else None,
    )


def _sensitive_weights(tensors: list[Tensor]) -> set[Weight]:
    """Those that never go below 8-bit integers.

    An error in an embedding or the output layer arrives undiluted. Of the rest, attention's values and the product
    after an activation each make over a quarter of the error of 4 bits. The values' weights are few. The others are a
    quarter of all, which only a small model, being the most hurt, is given.
    """
    products = {x: x.op.matrix for x in tensors if isinstance(x.op, ops.Linear)}
    values = (x.inputs[-1] for x in tensors if isinstance(x.op, ops.Attention | ops.StoreCrossKV))
    chosen = [*products][-1:] + [x.inputs[0] if isinstance(x.op, ops.Bias | ops.PlainRmsNorm) else x for x in values]
    chosen += [x for x in products if isinstance(x.inputs[0].op, ops.Multiply | ops.Gelu) and x.width < _LARGE_WIDTH]
    return {products[x] for x in chosen if x in products} | {x.op.table for x in tensors if isinstance(x.op, ops.Embed)}


def _layer_of(memory: ops.CrossKV) -> CacheLayer:
    return CacheLayer(memory.layer, memory.width, memory.head_size, memory)


def _write(layer: CacheLayer, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return keys.then(WriteCache(layer, values=False)), values.then(WriteCache(layer, values=True))


def _select_early(logits: Tensor, *others: Tensor) -> Tensor:
    """Selects the sampled rows as soon as nothing needs the others."""
    tensors, by_sequence = ops.in_order([logits]), (ops.Attention, ops.CrossAttention, ops.Overlay, ops.DeltaRule)
    for_all_rows = {*others, *(x for x in tensors if not x.inputs or isinstance(x.op, by_sequence))}
    for tensor in reversed(tensors):
        if tensor in for_all_rows:
            for_all_rows.update(tensor.inputs)
    selected = {x: Tensor(Select(), (x,), x.width, PER_SAMPLE) for x in for_all_rows}
    for tensor in tensors:
        if tensor not in for_all_rows:
            selected[tensor] = dataclasses.replace(
                tensor, inputs=tuple(selected[x] for x in tensor.inputs), row_stride=PER_SAMPLE
            )
    return selected[logits]
