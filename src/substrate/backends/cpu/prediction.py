"""Predicts a step's time on more threads than the machine has, from the time that each of its tiles takes on one.

Tiles are taken to stay as fast as they were, so the prediction leaves out that threads share the memory's bandwidth.
"""

import ctypes
import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Span
from substrate.backends.cpu.device import CpuDevice
from substrate.backends.cpu.program import CpuProgram

THREADS = 8, 16, 64
HANDOVER_NS = 2000  # assumed, for a phase's last tile to be heard of by all threads: a few trips of a cache line
_RUNS = 3


class _Timed(ctypes.Structure):
    """As in ceilings.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("count_tiles", "run_tile", "step", "notes")),
        ("room", ctypes.c_int64),
        ("count", ctypes.c_int64),
    )


@dataclass(frozen=True)
class Prediction:
    threads: int
    ms: float
    speed_up: float  # over one thread


async def predict(program: CpuProgram, spans: Sequence[Span], clock: ctypes.CDLL) -> list[Prediction]:
    """`clock` is the library of ceilings.c."""
    device = CpuDevice(1)
    try:
        tiles, _ = await _time_tiles(device, program, spans, clock, 0)
        runs = [(await _time_tiles(device, program, spans, clock, tiles))[1] for _ in range(_RUNS)]
    finally:
        device.close()
    numbers, times_ns = np.median(runs, axis=0).T
    phases = [each.tolist() for each in np.split(times_ns, np.flatnonzero(np.diff(numbers)) + 1)]
    predicted_ns = {threads: sum(phase_ns(phase, threads) for phase in phases) for threads in THREADS}
    return [Prediction(threads, ns / 1e6, float(times_ns.sum() / ns)) for threads, ns in predicted_ns.items()]


def phase_ns(tiles_ns: Sequence[float], threads: int) -> float:
    """With stealing, no thread is idle while a tile waits. A lone tile is run by the thread that opens its phase."""
    free_at = [0.0] * threads
    for ns in tiles_ns:
        heapq.heapreplace(free_at, free_at[0] + ns)
    return max(free_at) + HANDOVER_NS * (len(tiles_ns) > 1)


async def _time_tiles(
    device: CpuDevice, program: CpuProgram, spans: Sequence[Span], clock: ctypes.CDLL, room: int
) -> tuple[int, NDArray[np.int64]]:
    """How many there are, and the phase and nanoseconds of the first `room`."""
    run, notes = (step := program.prepare(spans)).run, np.zeros((room, 2), np.int64)
    timed = _Timed(run.count_tiles, run.run_tile, run.step, notes.ctypes.data, room)
    run.count_tiles, run.run_tile = (
        ctypes.cast(clock[f"timed_{x}"], ctypes.c_void_p) for x in ("count_tiles", "run_tile")
    )
    run.step = ctypes.addressof(timed)
    await device.run(step)
    step.free()
    return timed.count, notes
