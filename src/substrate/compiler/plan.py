"""Gives every weight its place in the packed file, and every value that outlives its kernel a place in the scratch."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from substrate.compiler import lower
from substrate.compiler.formats import (
    BLOCK_BYTES,
    GROUP,
    GROUP_BYTES,
    MAX_ROWS,
    MAX_SAMPLES,
    STRIPES,
    groups_of,
    round_up,
)
from substrate.compiler.fuse import Kernel, fuse
from substrate.compiler.limits import Limits, limits_of, rows_for
from substrate.compiler.lower import Matrix, Site, Stack
from substrate.core.errors import SetupError
from substrate.graph.ops import Graph, Tensor, Weight

_ALIGNMENT = 64  # a cache line
_MAX_VALUES = 2**31 - 1  # of one tensor, since kernels index it with 32 bits

Packed = Matrix | Stack | Weight  # a bare Weight is a float32 vector


@dataclass(frozen=True)
class Sizes:
    """The bytes that a weight and a tensor take on one kind of device, and the most that a decoder's step holds."""

    of_weight: Callable[[Packed], int]
    of_tensor: Callable[[Tensor, Limits], int]
    rows: int = MAX_ROWS
    samples: int = MAX_SAMPLES


@dataclass(frozen=True)
class Plan:
    """All that is decided about a program, before any weight is read or any code is written."""

    phases: list[list[Kernel]]
    output: Tensor | None
    limits: Limits
    weights: dict[Packed, int]  # offsets, in the order of use
    weights_bytes: int
    scratch: dict[Tensor, int]
    scratch_bytes: int
    page_bytes: int
    sites: dict[Site, int]  # each one's place in an adapter's table

    @property
    def width(self) -> int:
        """Of its output."""
        return self.output.width if self.output else 0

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


def plan_program(graph: Graph, bits: int, sizes: Sizes | None = None, float8: bool = False) -> Plan:
    """By default, for the processor. With `float8`, which only a GPU has, products of 8 bits are in floats."""
    sizes = sizes or Sizes(packed_bytes, lambda tensor, limits: row_bytes(tensor) * limits.rows_of(tensor))
    lowered, limits = lower.lower(graph, bits, float8), limits_of(graph, sizes.rows, sizes.samples)
    _check_sizes(lowered.tensors, limits)
    phases = fuse(lowered.tensors)
    weights, scratch = _place_weights(phases, sizes), _place_scratch(phases, lowered.output, limits, sizes)
    sites = dict.fromkeys(x.op.site for x in lowered.tensors if isinstance(x.op, lower.Shrink))
    numbered = {site: index for index, site in enumerate(sites)}
    return Plan(phases, lowered.output, limits, *weights, *scratch, lowered.page_bytes, numbered)


def packed_bytes(item: Packed) -> int:
    if isinstance(item, Stack):
        return item.experts.count * packed_bytes(item.matrix(0))
    if isinstance(item, Weight):
        return round_up(item.shape[0], GROUP) * 4
    return round_up(item.panels * item.groups, STRIPES) * BLOCK_BYTES[item.bits]


def row_bytes(tensor: Tensor) -> int:
    return groups_of(tensor.width) * (GROUP_BYTES if isinstance(tensor.op, lower.Quantize) else GROUP * 4)


def _check_sizes(tensors: list[Tensor], limits: Limits) -> None:
    for tensor in tensors:
        if (rows := limits.rows_of(tensor)) * round_up(tensor.width, GROUP) > _MAX_VALUES:
            sizes = f"{rows:,} rows of {tensor.width:,} values, and the limit is {_MAX_VALUES:,} in all"
            raise SetupError(f"one step of this model would hold {sizes}; give its config a shorter context")


def _place_weights(phases: list[list[Kernel]], sizes: Sizes) -> tuple[dict[Packed, int], int]:
    offsets: dict[Packed, int] = {}
    end = 0
    for tensor in (x for phase in phases for kernel in phase for x in kernel.tensors):
        for item in vars(tensor.op).values():
            if isinstance(item, Packed) and item not in offsets:
                offsets[item] = end
                end += round_up(sizes.of_weight(item), _ALIGNMENT)
    return offsets, end


def _place_scratch(
    phases: list[list[Kernel]], output: Tensor | None, limits: Limits, sizes: Sizes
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
    # The "value" of a Sample is its working space.
    kept = (x for kernel in kernels for x in kernel.tensors if x is output or isinstance(x.op, lower.Sample))
    last_read |= dict.fromkeys(kept, len(phases))

    offsets: dict[Tensor, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last phase
    size = 0
    for kernel in kernels:
        live = [place for place in live if place[2] >= kernel.phase]
        for tensor in filter(last_read.__contains__, kernel.tensors):
            needed = round_up(sizes.of_tensor(tensor, limits), _ALIGNMENT)
            offset = 0
            for start, end, _ in sorted(live):
                if offset + needed <= start:
                    break
                offset = end
            offsets[tensor] = offset
            live.append((offset, offset + needed, last_read[tensor]))
            size = max(size, offset + needed)
    return offsets, size
