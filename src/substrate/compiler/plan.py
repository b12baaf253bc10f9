"""Gives every weight its place in the packed file, every value that outlives its kernel a place in the scratch, and
every layer a place in the cache."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from substrate.compiler import lower
from substrate.compiler.formats import (
    BLOCK,
    CACHE_LINE,
    MAX_ROWS,
    MAX_SAMPLES,
    PAGE_ROWS,
    STRIPE_GAP,
    STRIPES,
    quantized_bytes,
    round_up,
)
from substrate.compiler.fuse import MOST_TILE_WEIGHTS, Kernel, fuse
from substrate.compiler.limits import Limits, limits_of, rows_for
from substrate.compiler.lower import CacheLayer, Matrix, Site, Smoothing, Stack
from substrate.compiler.refine import AttendParts, WeighSlices, refine
from substrate.core.errors import SetupError
from substrate.graph.ops import Experts, Graph, Tensor, Weight

_MAX_VALUES = 2**31 - 1  # of one tensor, since kernels index it with 32 bits

Packed = Matrix | Stack | Weight | Smoothing | Experts  # the last three are float32; a matrix of those is transposed


@dataclass(frozen=True)
class Sizes:
    """The bytes that a weight and a tensor take on one kind of device, and the most that a decoder's step holds."""

    of_weight: Callable[[Packed], int]
    of_tensor: Callable[[Tensor, Limits], int]
    rows: int = MAX_ROWS
    samples: int = MAX_SAMPLES
    refines: bool = False  # whether its kernels are those that refine.py is for


@dataclass(frozen=True)
class Plan:
    """All that is decided about a program, before any weight is read or any code is written."""

    graph: Graph
    phases: list[list[Kernel]]
    output: Tensor | None
    limits: Limits
    weights: dict[Packed, int]  # offsets, in the order of use
    weights_bytes: int
    scratch: dict[Tensor, int]
    scratch_bytes: int
    cache: dict[CacheLayer, int]  # offsets in a page, or in a sequence's cross-attention
    page_bytes: int
    sites: dict[Site, int]  # each one's place in an adapter's table
    hidden: Tensor | None = None  # a decoder's second output

    @property
    def width(self) -> int:
        """Of its output."""
        return self.output.width if self.output else 0

    @property
    def smoothings(self) -> list[Smoothing]:
        return [item for item in self.weights if isinstance(item, Smoothing)]

    @property
    def site_layout(self) -> str:
        """An adapter's file fits every program with the same."""
        return hashlib.sha256(repr(self.sites).encode()).hexdigest()

    def output_rows(self, rows: int, spans: int, samples: int) -> int:
        """Of a step that has so many of each."""
        return rows_for(self.output.row_stride, rows, spans, samples) if self.output else 0


@dataclass(frozen=True, slots=True)
class Executable:
    """A program's files, and as much of its plan as running it takes."""

    library: Path
    weights: Path
    limits: Limits
    width: int
    scratch_bytes: int
    page_bytes: int
    site_layout: str
    output: tuple[int, int, int] | None  # its offset in the scratch, the bytes of a row, and its `row_stride`
    hidden: tuple[int, int] | None = None  # its offset, and its width


def plan_program(graph: Graph, bits: int, sizes: Sizes | None = None, float8: bool = False) -> Plan:
    """By default, for the processor. With `float8`, which only a GPU has, products of 8 bits are in floats."""
    sizes, lowered = sizes or Sizes(packed_bytes, tensor_bytes, refines=True), lower.lower(graph, bits, float8)
    lowered = refine(lowered, graph, bits) if sizes.refines else lowered
    cache, page_bytes, cross_kv_bytes = _place_cache(lowered.tensors, graph.decodes)
    page_bytes, state_pages = _place_state(lowered.tensors, page_bytes)
    limits = limits_of(graph, sizes.rows, sizes.samples, cross_kv_bytes, state_pages)
    _check_sizes(lowered.tensors, limits)
    phases = fuse(lowered.tensors, MOST_TILE_WEIGHTS if sizes.refines else math.inf)
    weights, scratch = (
        _place_weights(phases, sizes),
        _place_scratch(phases, [lowered.output, lowered.hidden], limits, sizes),
    )
    sites = dict.fromkeys(x.op.site for x in lowered.tensors if isinstance(x.op, lower.Shrink))
    numbered = {site: index for index, site in enumerate(sites)}
    return Plan(graph, phases, lowered.output, limits, *weights, *scratch, cache, page_bytes, numbered, lowered.hidden)


def packed_bytes(item: Packed) -> int:
    if isinstance(item, Stack):
        return item.experts.count * packed_bytes(item.matrix(0))
    if isinstance(item, Experts):
        return item.count * packed_bytes(item.weight(0))
    if not isinstance(item, Matrix):
        return 4 * round_up(math.prod(item.shape) if isinstance(item, Weight) else item.weights[0].inputs, BLOCK)
    scales = 2 * item.padded_weights // item.group if item.bits < 16 else 0
    return math.prod(stripes_of(item)) * CACHE_LINE + scales


def stripes_of(matrix: Matrix) -> tuple[int, int]:
    """How many it has, and the cache lines of each."""
    count = matrix.bits if matrix.bits % 2 else STRIPES
    return count, matrix.padded_weights * matrix.bits // 8 // CACHE_LINE // count + STRIPE_GAP


def row_bytes(tensor: Tensor) -> int:
    if isinstance(tensor.op, WeighSlices):
        return tensor.width * tensor.op.column_bytes
    return quantized_bytes(tensor.width) if isinstance(tensor.op, lower.Quantize) else 4 * round_up(tensor.width, BLOCK)


def tensor_bytes(tensor: Tensor, limits: Limits) -> int:
    return tensor.op.bytes if isinstance(tensor.op, AttendParts) else row_bytes(tensor) * limits.rows_of(tensor)


def _check_sizes(tensors: list[Tensor], limits: Limits) -> None:
    for tensor in tensors:
        if (rows := limits.rows_of(tensor)) * round_up(tensor.width, BLOCK) > _MAX_VALUES:
            sizes = f"{rows:,} rows of {tensor.width:,} values, and the limit is {_MAX_VALUES:,} in all"
            raise SetupError(f"one step of this model would hold {sizes}; give its config a shorter context")


def _place_cache(tensors: list[Tensor], decodes: bool) -> tuple[dict[CacheLayer, int], int, int]:
    """Also the bytes of a page, and of a sequence's cross-attention."""
    offsets, filled, cross_kv_bytes = dict[CacheLayer, int](), Counter[int](), 0
    for layer in dict.fromkeys(x.op.layer for x in tensors if isinstance(x.op, lower.Attend | lower.WriteCache)):
        if layer.memory:
            size = round_up(layer.memory.rows, PAGE_ROWS) // PAGE_ROWS * layer.page_bytes
            offsets[layer], cross_kv_bytes = layer.memory.layer * size, cross_kv_bytes + size
        else:  # an encoder is done with a layer's keys when the layer ends, so all its layers use the same place
            offsets[layer] = filled[layer.table] if decodes else 0
            filled[layer.table] = max(filled[layer.table], offsets[layer] + layer.page_bytes)
    return offsets, max(filled.values(), default=0), cross_kv_bytes


def _place_state(tensors: list[Tensor], page_bytes: int) -> tuple[int, int]:
    """The bytes of a page, which must hold a recurrent head too; and the pages of one state."""
    if not (layers := [x.op for x in tensors if isinstance(x.op, lower.Recur)]):
        return page_bytes, 0
    (head_bytes,) = {layer.head_bytes for layer in layers}
    page_bytes = max(page_bytes, head_bytes)
    return page_bytes, math.ceil(sum(layer.heads for layer in layers) / (page_bytes // head_bytes))


def _place_weights(phases: list[list[Kernel]], sizes: Sizes) -> tuple[dict[Packed, int], int]:
    offsets: dict[Packed, int] = {}
    end = 0
    for tensor in (x for phase in phases for kernel in phase for x in kernel.tensors):
        own = vars(tensor.op).values()
        for item in (*(x.smoothing for x in own if isinstance(x, Matrix)), *own):
            if isinstance(item, Packed) and item not in offsets:
                offsets[item] = end
                end += round_up(sizes.of_weight(item), CACHE_LINE)
    return offsets, end


def _place_scratch(
    phases: list[list[Kernel]], outputs: list[Tensor | None], limits: Limits, sizes: Sizes
) -> tuple[dict[Tensor, int], int]:
    """First fit. A place is free again in the phase after its last reader, so every layer reuses the same few."""
    kernels = [kernel for phase in phases for kernel in phase]
    last_read = {
        x: kernel.phase
        for kernel in kernels
        for tensor in kernel.tensors
        for x in tensor.inputs
        if x not in kernel.tensors and not isinstance(x.op, lower.WriteCache)
    }
    # Unless it is refined, the "value" of a Sample is its working space.
    kept = (x for kernel in kernels for x in kernel.tensors if x in outputs or isinstance(x.op, lower.Sample))
    last_read |= dict.fromkeys(kept, len(phases))

    offsets: dict[Tensor, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last phase
    size = 0
    for kernel in kernels:
        live = [place for place in live if place[2] >= kernel.phase]
        for tensor in filter(last_read.__contains__, kernel.tensors):
            needed = round_up(sizes.of_tensor(tensor, limits), CACHE_LINE)
            offset = 0
            for start, end, _ in sorted(live):
                if offset + needed <= start:
                    break
                offset = end
            offsets[tensor] = offset
            live.append((offset, offset + needed, last_read[tensor]))
            size = max(size, offset + needed)
    return offsets, size
