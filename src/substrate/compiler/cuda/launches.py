"""Turns a plan's phases into launches. Kernels of one phase and one style share a launch, as queries, keys and values
do: the grid's first axis goes down their rows, and its second across one kernel's columns after another's."""

import itertools
from dataclasses import dataclass

from substrate.compiler.cuda import formats
from substrate.compiler.cuda.emit import HEADER, KernelWriter
from substrate.compiler.cuda.operands import Index, Operand, Place, type_of
from substrate.compiler.cuda.tiles import FEW_ROWS, TileShape, batch_buckets, tile_of, tiles_down
from substrate.compiler.fuse import Kernel
from substrate.compiler.plan import Plan, Sizes

SIZES = Sizes(formats.packed_bytes, formats.tensor_bytes)


@dataclass(frozen=True)
class EntryPoint:
    """A function of the source, and what Triton must know to compile it."""

    name: str
    types: tuple[str, ...]
    aligned: tuple[int, ...]  # the arguments that are multiples of 16
    warps: int
    stages: int
    stage_bytes: int


@dataclass(frozen=True)
class Launch:
    entry: EntryPoint
    operands: tuple[Operand, ...]
    grid: tuple[int, int, int]
    for_adapters: bool


class Script:
    """A program's source, and the launches that make a step for each of its batch buckets."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._functions: dict[str, str] = {}  # their names by their text, so that layers share them
        self.buckets = {
            bucket: [x for phase in plan.phases for x in self._phase(phase, bucket)]
            for bucket in batch_buckets(plan.limits)
        }

    @property
    def entries(self) -> list[EntryPoint]:
        return list(dict.fromkeys(launch.entry for launches in self.buckets.values() for launch in launches))

    @property
    def source(self) -> str:
        return "\n\n".join([HEADER, *(f"@triton.jit\ndef {name}{text}\n" for text, name in self._functions.items())])

    def _phase(self, phase: list[Kernel], bucket: int) -> list[Launch]:
        groups: dict[object, dict[Kernel, TileShape]] = {}
        for kernel in phase:
            tile = tile_of(kernel, bucket <= FEW_ROWS)
            alike = tile.style, tile.warps, tiles_down(kernel, tile, bucket, self.plan.limits)
            groups.setdefault(alike, {})[kernel] = tile
        return [self._launch(group, bucket) for group in groups.values()]

    def _launch(self, tiles: dict[Kernel, TileShape], bucket: int) -> Launch:
        names: dict[Operand, str] = {"step": "step"}
        ends = list(itertools.accumulate(-(-kernel.width // tile.columns) for kernel, tile in tiles.items()))
        lines = ["down, part = tl.program_id(0), tl.program_id(1)"]
        for (kernel, tile), start, end in zip(tiles.items(), [0, *ends], ends, strict=False):
            call = self._call(kernel, tile, names, start)
            lines += [f"if (part >= {start}) & (part < {end}):", f"    {call}"] if len(tiles) > 1 else [call]
        kernel, tile = next(iter(tiles.items()))
        name = self._function("launch", list(names.values()), lines)
        types = tuple(type_of(operand, self.plan.limits) for operand in names)
        aligned = tuple(i for i, x in enumerate(names) if isinstance(x, Place) or not isinstance(x, Index))
        entry = EntryPoint(
            name, types, aligned, tile.warps, tile.stages, max(each.stage_bytes for each in tiles.values())
        )
        grid = tiles_down(kernel, tile, bucket, self.plan.limits), ends[-1], 1
        return Launch(entry, tuple(names), grid, kernel.for_adapters)

    def _call(self, kernel: Kernel, tile: TileShape, outer: dict[Operand, str], start: int) -> str:
        own: dict[Operand, str] = {"step": "step"}
        lines = KernelWriter(self.plan, kernel, tile, lambda operand: _named(own, operand)).lines()
        name = self._function(kernel.description, ["down", "across", *own.values()], lines)
        return f"{name}(down, part - {start}, {', '.join(_named(outer, operand) for operand in own)})"

    def _function(self, stem: str, arguments: list[str], lines: list[str]) -> str:
        text = "\n    ".join([f"({', '.join(arguments)}):", *lines])
        return self._functions.setdefault(text, f"{stem}_{len(self._functions)}")


def _named(names: dict[Operand, str], operand: Operand) -> str:
    return names.setdefault(operand, operand if isinstance(operand, str) else f"p{len(names)}")
