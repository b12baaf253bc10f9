"""Times each phase of a compiled program in a few typical steps, and holds it against the machine's ceilings."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from substrate.backends.contract import Recurrence, SampleRequest, Span
from substrate.backends.cpu.ceilings import Ceilings, Product
from substrate.backends.cpu.device import CpuDevice
from substrate.backends.cpu.memory import Buffer
from substrate.backends.cpu.prediction import Prediction, predict
from substrate.backends.cpu.program import CpuProgram
from substrate.compiler.demands import StepShape, demands_of, name_of
from substrate.compiler.formats import PAGE_ROWS, round_up
from substrate.compiler.limits import Limits
from substrate.compiler.pipeline import Compiled
from substrate.compiler.plan import Plan
from substrate.core.generation import Sampling
from substrate.store.cache import map_file

_SHORT, _LONG, _STREAMS = 128, 4000, 16
_MEASURE_MS, _LEAST_RUNS, _MOST_RUNS = 500, 3, 200
_CEILING_RUNS = 5
_PRODUCTS: tuple[Product, ...] = "integers", "shorts", "floats"


@dataclass(frozen=True)
class PhaseProfile:
    """All the phases of one name, which are usually one for each layer."""

    name: str
    phases: int
    ms: float
    bound: str | None  # "memory" or "arithmetic", whichever would take longer at its ceiling
    share_of_ceiling: float | None


@dataclass(frozen=True)
class StepProfile:
    step: str
    ms: float
    phases: list[PhaseProfile]
    predicted: list[Prediction]


@dataclass(frozen=True)
class Profile:
    threads: int
    bytes_per_s: float
    integer_products_per_s: float
    short_products_per_s: float
    float_products_per_s: float
    steps: list[StepProfile]


async def profile_program(
    compiled: Compiled, instruction_set: str, threads: int, shapes: dict[str, StepShape] | None = None
) -> Profile:
    shapes, ceilings = shapes or _typical_steps(compiled.plan.limits), Ceilings(instruction_set, threads)
    pages = max(shape.spans * _pages_of(compiled.plan.limits, shape) for shape in shapes.values())
    program, device, weights = CpuProgram(compiled.executable, pages), CpuDevice(threads), map_file(compiled.weights)
    program.load()
    if program.cache:
        program.cache.touch()
    measures = partial(ceilings.bytes_per_s, weights), *(partial(ceilings.products_per_s, kind) for kind in _PRODUCTS)
    reads, integers, shorts, floats = (max(measure() for _ in range(_CEILING_RUNS)) for measure in measures)
    profile = Profile(threads, reads, integers, shorts, floats, [])
    try:
        for name, shape in shapes.items():
            spans = _spans(program, shape)
            phases = _by_name(profile, compiled.plan, shape, await _time_phases(device, program, spans))
            predicted = await predict(program, spans, ceilings.library)
            profile.steps.append(StepProfile(name, sum(phase.ms for phase in phases), phases, predicted))
    finally:
        device.close()
    return profile


def _typical_steps(limits: Limits) -> dict[str, StepShape]:
    if not limits.decodes:
        # A picture or a stretch of sound always fills the context.
        lengths = {limits.context} if limits.needs_features else {min(n, limits.context) for n in (16, 64, 512)}
        shapes = [
            StepShape(limits.max_rows // n if n == 64 else 1, round_up(n, limits.row_stride)) for n in sorted(lengths)
        ]
        return {f"{shape.spans} of {shape.rows} rows": shape for shape in shapes}
    short, long, rows = (min(n, limits.context - 1) for n in (_SHORT, _LONG, limits.max_rows))
    return {
        f"1 stream at {short} tokens": StepShape(1, 1, short),
        f"1 stream at {long} tokens": StepShape(1, 1, long),
        f"{_STREAMS} streams at {short} tokens": StepShape(_STREAMS, 1, short),
        f"a prompt of {rows} tokens": StepShape(1, rows),
    }


def _pages_of(limits: Limits, shape: StepShape) -> int:
    return round_up(shape.position + shape.rows, PAGE_ROWS) // PAGE_ROWS * len(limits.windows) + 2 * limits.state_pages


def _span(program: CpuProgram, rows: int, position: int, pages: range, memory: object) -> Span:
    limits, features = program.limits, None
    if limits.needs_features and limits.features:
        dtype, width = limits.features
        features = np.random.default_rng(0).integers(2, size=(rows, width)).astype(dtype)
    tokens = [row % limits.tokens for row in range(position, position + rows)]
    requests = [SampleRequest(rows - 1, Sampling(temperature=0))] if limits.decodes else []
    span = Span(tokens, position, pages, requests, features, memory, cross_filled=limits.max_cross_filled)
    if not (size := limits.state_pages):
        return span
    return replace(span, recurrence=Recurrence(pages[-size:], 0, pages[-2 * size : -size], rows))


def _spans(program: CpuProgram, shape: StepShape) -> list[Span]:
    count, spans = _pages_of(program.limits, shape), []
    for first in range(0, shape.spans * count, count):
        memory = Buffer(program.limits.cross_kv_bytes)
        memory.touch()
        spans.append(_span(program, shape.rows, shape.position, range(first, first + count), memory))
    return spans


async def _time_phases(device: CpuDevice, program: CpuProgram, spans: list[Span]) -> list[float]:
    """The median of each, in milliseconds."""
    runs: list[np.ndarray] = []
    while len(runs) <= _LEAST_RUNS or (len(runs) < _MOST_RUNS and np.sum(runs) < _MEASURE_MS):
        step, opened_ns = program.prepare(spans), np.zeros(program.phases + 1, np.int64)
        step.run.opened_ns = opened_ns.ctypes.data
        await device.run(step)
        step.free()
        runs.append(np.diff(opened_ns) / 1e6)
    return [float(ms) for ms in np.median(runs[1:], axis=0)]


def _by_name(profile: Profile, plan: Plan, shape: StepShape, times_ms: list[float]) -> list[PhaseProfile]:
    named: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for phase, ms in zip(plan.phases, times_ms, strict=True):
        demands = demands_of(plan, phase, shape)
        arithmetic_s = demands.integer_products / profile.integer_products_per_s
        arithmetic_s += demands.short_products / profile.short_products_per_s
        arithmetic_s += demands.float_products / profile.float_products_per_s
        named[name_of(phase)].append((ms, 1e3 * demands.bytes / profile.bytes_per_s, 1e3 * arithmetic_s))
    phases = []
    for name, each in named.items():
        ms, memory_ms, arithmetic_ms = map(sum, zip(*each, strict=True))
        least_ms, bound = max((memory_ms, "memory"), (arithmetic_ms, "arithmetic"))
        phases.append(PhaseProfile(name, len(each), ms, *((bound, least_ms / ms) if least_ms else (None, None))))
    return sorted(phases, key=lambda phase: -phase.ms)
