"""Turns a plan's phases into launches. Kernels of one phase and one style share a launch, as queries, keys and values
do: the grid's first axis goes down their rows, and its second across one kernel's columns after another's."""

import itertools
from dataclasses import dataclass
from typing import Literal

from substrate.compiler.cuda import formats
from substrate.compiler.cuda.emit import HEADER, KernelWriter
from substrate.compiler.cuda.operands import Index, Operand, Place, type_of
from substrate.compiler.cuda.tiles import Style, TileShape, batch_buckets, rows_in, styles_of, tiles_for
from substrate.compiler.fuse import Kernel
from substrate.compiler.plan import Plan, Sizes

SIZES = Sizes(formats.packed_bytes, formats.tensor_bytes, formats.MAX_ROWS, formats.MAX_SAMPLES)

Need = Literal["streams", "prompts", "adapters"]  # what a step may or may not hold
_NEEDS: dict[Style, Need] = {"streams": "streams", "prompts": "prompts", "shrink": "adapters"}
_BUFFERS: tuple[Operand, ...] = "step", "partials", "tickets"  # which every function is given
TUNED_LAUNCHES = 40  # the first of a step: a few layers, whose weights no cache holds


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
class Tiling:
    entry: EntryPoint
    grid: tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    tiling: Tiling
    operands: tuple[Operand, ...]
    need: Need | None  # a step without that skips it


class Script:
    """A program's source, and the launches that make a step for each of its batch buckets."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._functions: dict[str, str] = {}  # their names by their text, so that layers share them
        self.buckets: dict[int, list[Launch]] = {}
        # For each bucket, the other tilings that may take the place of a launch's own.
        self.rivals: dict[int, dict[Tiling, list[Tiling]]] = {}
        for bucket in batch_buckets(plan.limits):
            self.buckets[bucket], self.rivals[bucket] = [], {}
            for phase in plan.phases:
                self._add(phase, bucket)

    @property
    def entries(self) -> list[EntryPoint]:
        tilings = [launch.tiling for launches in self.buckets.values() for launch in launches]
        tilings += [x for rivals in self.rivals.values() for others in rivals.values() for x in others]
        return list(dict.fromkeys(tiling.entry for tiling in tilings))

    @property
    def source(self) -> str:
        return "\n\n".join([HEADER, *(f"@triton.jit\ndef {name}{text}\n" for text, name in self._functions.items())])

    def _add(self, phase: list[Kernel], bucket: int) -> None:
        limits, launches = self.plan.limits, self.buckets[bucket]
        groups: dict[tuple[Style, int, object], list[Kernel]] = {}
        for kernel in phase:
            for style in styles_of(kernel, limits):
                apart = kernel if style in ("rows", "streams", "prompts", "recurrence") else kernel.routes
                groups.setdefault((style, rows_in(kernel, bucket, limits), apart), []).append(kernel)
        for (style, rows, _), kernels in groups.items():
            first, *others = (dict(zip(kernels, tiles, strict=True)) for tiles in tiles_for(kernels, style, rows))
            launches.append(launch := self._launch(first))
            # Tuning needs a step that it can make up, and in any other kind of model the products are small.
            is_tuned = limits.decodes and not limits.cross_kv_bytes and len(launches) <= TUNED_LAUNCHES
            if others and is_tuned and launch.tiling not in self.rivals[bucket]:
                rivals = dict.fromkeys(self._launch(tiles).tiling for tiles in others)
                self.rivals[bucket][launch.tiling] = [x for x in rivals if x != launch.tiling]

    def _launch(self, tiles: dict[Kernel, TileShape]) -> Launch:
        names, shapes = {x: str(x) for x in _BUFFERS}, list(tiles.values())
        ends = list(itertools.accumulate(-(-kernel.width // tile.columns) for kernel, tile in tiles.items()))
        lines, floats = ["down, part = tl.program_id(0), tl.program_id(1)"], max(x.floats for x in shapes)
        for (kernel, tile), start, end in zip(tiles.items(), [0, *ends], ends, strict=False):
            call = self._call(kernel, tile, floats, names, start)
            lines += [f"if (part >= {start}) & (part < {end}):", f"    {call}"] if len(tiles) > 1 else [call]
        name = self._function("launch", list(names.values()), [*lines, "overlap.finish(SM)"])
        types = tuple(type_of(operand, self.plan.limits) for operand in names)
        aligned = tuple(i for i, x in enumerate(names) if isinstance(x, Place) or not isinstance(x, Index))
        warps, stages = max(x.warps for x in shapes), max(x.stages for x in shapes)
        entry = EntryPoint(name, types, aligned, warps, stages, max(x.stage_bytes for x in shapes))
        grid = shapes[0].down * shapes[0].splits, ends[-1], 1
        return Launch(Tiling(entry, grid), tuple(names), _NEEDS.get(shapes[0].style))

    def _call(self, kernel: Kernel, tile: TileShape, floats: int, outer: dict[Operand, str], start: int) -> str:
        own = {x: str(x) for x in _BUFFERS}
        lines = KernelWriter(self.plan, kernel, tile, floats, lambda operand: _named(own, operand)).lines()
        name = self._function(kernel.description, ["down", "across", *own.values()], lines)
        return f"{name}(down, part - {start}, {', '.join(_named(outer, operand) for operand in own)}, SM)"

    def _function(self, stem: str, arguments: list[str], lines: list[str]) -> str:
        text = "\n    ".join([f"({', '.join(arguments)}, SM: tl.constexpr):", *lines])
        return self._functions.setdefault(text, f"{stem}_{len(self._functions)}")


def _named(names: dict[Operand, str], operand: Operand) -> str:
    return names.setdefault(operand, operand if isinstance(operand, str) else f"p{len(names)}")
