"""Fits a lowered graph to the processor's kernels.

Products get larger groups where their inputs can be smoothed, and the cache holds integers. A decoder's attention and
sampling each get a phase before them, which spreads one row's work over many threads.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from substrate.compiler import lower
from substrate.compiler.formats import CACHE_LINE, GROUPS, round_up
from substrate.compiler.lower import CacheLayer, Lowered, Matrix, Smoothing
from substrate.graph import ops
from substrate.graph.ops import Op, Tensor

_SPLITS, _SPLIT_ROWS = 32, 8  # as in kernels/attention.h
_SLICE, _SLICE_BYTES = 2048, 4 * (2048 + 32)  # as in kernels/sample.h
_TILES = 128  # that one row's attention is cut into, if it has that many splits: two each for 64 threads
_SHARING = 6, 5, 4  # query heads in a tile, where a KV head has a multiple: enough to fill the registers
_MEDIA = ops.Features, ops.Pixels, ops.CrossAttention, ops.StoreCrossKV


@dataclass(frozen=True)
class AttendParts(Op):
    """The splits of an `Attend`, which takes them as its last input. A column is one part of one KV head's splits."""

    attend: lower.Attend
    parts: int

    @property
    def bytes(self) -> int:
        layer = self.attend.layer
        heads = layer.width // layer.head_size * self.attend.sharing * self.attend.repeats
        return _SPLIT_ROWS * heads * _SPLITS * (CACHE_LINE + 4 * round_up(layer.head_size, 16))


@dataclass(frozen=True)
class WeighSlices(Op):
    """The first half of a `Sample`. A column is a slice of the logits."""

    column_bytes = _SLICE_BYTES


def refine(lowered: Lowered, graph: ops.Graph, bits: int) -> Lowered:
    # Calibration runs a text, which tells nothing of an encoder of images or sound. And without smoothing, a large
    # group costs too much accuracy. A decoder's loud channels are the same in an image's rows as in a text's.
    is_smoothed = not any(isinstance(x.op, _MEDIA) for x in ops.in_order(graph.outputs))
    quantized = _smoothed_inputs(lowered.tensors, graph.decodes) if is_smoothed else {}
    matrices = {
        x.op.matrix: replace(x.op.matrix, group=how.group, smoothing=how.smoothing)
        for x in lowered.tensors
        if isinstance(x.op, lower.Matmul) and (how := quantized.get(x.inputs[0]))
    }
    layers = _integer_layers(lowered.tensors, narrow=graph.decodes and bits < 16)
    refined: dict[Tensor, Tensor] = {}
    for_adapters: dict[Tensor, Tensor] = {}
    for tensor in lowered.tensors:
        op, inputs, width = tensor.op, tuple(refined[x] for x in tensor.inputs), tensor.width
        match op:
            case lower.Quantize():
                op = quantized.get(tensor, op)
            case lower.Matmul(matrix):
                op = lower.Matmul(matrices.get(matrix, matrix))
            case lower.Lookup(table):
                op = replace(op, table=matrices.get(table, table))
            case lower.Shrink(site):  # its input is its own, so that an adapter's file needs nothing of its base's
                (x,), prepare = inputs[0].inputs, lower.Pad if site.bits == 16 else lower.Quantize
                inputs = (for_adapters.setdefault(inputs[0], x.then(prepare(for_adapters=True))),)
            case lower.WriteCache(layer):
                op = replace(op, layer=layers[layer])
            case lower.Attend(layer, sharing):
                fewer = next((n for n in _SHARING if sharing % n == 0), sharing)
                op = replace(op, layer=layers[layer], sharing=fewer, repeats=sharing // fewer)
                if graph.decodes and not layer.memory:
                    heads = width // layer.head_size // fewer
                    parts = min(math.ceil(_TILES / heads), _SPLITS)
                    inputs += (Tensor(AttendParts(op, parts), inputs, heads * parts, tensor.row_stride),)
            case lower.Sample():
                inputs, width = (*inputs, inputs[0].then(WeighSlices(), width=math.ceil(width / _SLICE))), 1
        refined[tensor] = replace(tensor, op=op, inputs=inputs, width=width)
    read = {x for tensor in lowered.tensors for x in tensor.inputs}
    ends = [refined[x] for x in lowered.tensors if x not in read]
    return Lowered(ops.in_order(ends), *(x and refined[x] for x in (lowered.output, lowered.hidden)))


def _smoothed_inputs(tensors: list[Tensor], decodes: bool) -> dict[Tensor, lower.Quantize]:
    """Experts are left out: a short text would reach too few of them. So is what follows an encoder's activation,
    where a large group takes MiniLM's cosine for some texts of a few words under 0.999."""
    readers: dict[Tensor, list[Matrix]] = defaultdict(list)
    for x in tensors:
        if isinstance(x.op, lower.Matmul) and x.op.matrix.bits < 16:
            readers[x.inputs[0]].append(x.op.matrix)
    return {
        x: lower.Quantize(
            next((group for group in GROUPS if x.width % group == 0), GROUPS[-1]),
            Smoothing(tuple(matrix.weight for matrix in matrices)),
        )
        for x, matrices in readers.items()
        if decodes or not isinstance(x.inputs[0].op, ops.Gelu)
    }


def _integer_layers(tensors: list[Tensor], narrow: bool) -> dict[CacheLayer, CacheLayer]:
    """Keys with a bias or a norm of their own keep 16 bits. They are often far longer than the differences between
    them, which are all that decides a score."""
    layers = [x.op.layer for x in tensors if isinstance(x.op, lower.Attend | lower.WriteCache)]
    if not narrow or any(layer.memory for layer in layers):
        return {layer: replace(layer, bits=(16, 16)) for layer in layers}
    keys = {x.op.layer: x.inputs[0] for x in tensors if isinstance(x.op, lower.WriteCache) and not x.op.values}
    makers = {layer: (x.inputs[0] if isinstance(x.op, ops.Rotate) else x).op for layer, x in keys.items()}
    return {layer: replace(layer, bits=(8 if isinstance(op, lower.Matmul) else 16, 8)) for layer, op in makers.items()}
