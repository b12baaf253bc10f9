"""The costs of a foreign program, of which nothing is known but that a larger input takes longer.

Its time is looked up among the sizes that it has run. A surprise from it says nothing about the device, so one odd
model cannot make the scheduler refuse the others.
"""

import math
from collections import deque
from statistics import median_low

from substrate.engine.scheduler.costs import Rates, Work, interpolate
from substrate.engine.scheduler.jobs import EncoderTask, Queue

_BANDS_PER_DOUBLING = 4
_SAMPLES = 5  # that are kept for each band of sizes
# A small step's time is mostly fixed, so it says little of a far larger step. That is estimated at no more than this
# many times as long, so that it gets a try and is measured.
_FARTHEST_ESTIMATE = 16


class Curve(Rates):
    """A step's size is its rows times their keys."""

    def __init__(self, queue: Queue) -> None:
        super().__init__(queue)
        self._bands: dict[int, deque[tuple[float, float]]] = {}
        self._points: list[tuple[float, float]] = []  # each band's median size and time, by size

    @property
    def gauges_device(self) -> bool:
        return False

    @property
    def step_ms(self) -> float:
        return min((ms for _, ms in self._points), default=1.0) / 2

    def of(self, work: Work) -> float:
        return self._at(_size_of(work))

    def encoder_ms(self, encoder_task: EncoderTask, beside: int = 0) -> float:
        return self._at(encoder_task.rows * encoder_task.keys) - self.step_ms

    def calibrate(self) -> None:
        """There is nothing to fit, since each step went into the curve as it ended."""

    def learn(self, work: Work, cost_ms: float) -> None:
        band = round(_BANDS_PER_DOUBLING * math.log2(_size_of(work)))
        self._bands.setdefault(band, deque(maxlen=_SAMPLES)).append((_size_of(work), cost_ms))
        self._points = sorted(
            (median_low(size for size, _ in band), median_low(ms for _, ms in band)) for band in self._bands.values()
        )

    def learn_unfinished(self, work: Work, spent_ms: float) -> None:
        """Without this, a size that is always cut off by its deadline would always be accepted."""
        if spent_ms > self.of(work):
            self.learn(work, spent_ms)

    def _at(self, size: float) -> float:
        return interpolate(self._points, size, _FARTHEST_ESTIMATE) if self._points else 1.0


class RatesByQueue(dict[Queue, Rates]):
    def __missing__(self, queue: Queue) -> Rates:
        return self.setdefault(queue, Curve(queue) if queue.foreign else Rates(queue))


def _size_of(work: Work) -> float:
    return work[3]
