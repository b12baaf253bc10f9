"""Predicts how long a step takes, from its shape and its program. `slowdown.py` has the other factor: how slow the
device is just now. The two are learned apart, so a machine that slows down is noticed in a few steps, for every program
at once.

A program's cost is linear in a step's work, but not always in its rows. With a GPU's batch buckets the cost of rows is
a ladder, which is level while the device waits for memory, and then rises in jumps. With experts it is a curve, which
rises steeply until most of them are chosen. So the formula counts *billed* rows, which are looked up by the real ones.
For any other program, billed rows and real rows are the same.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from substrate.core.traces import Estimate
from substrate.engine.scheduler.jobs import Demand, EncoderTask, Promise, Queue
from substrate.engine.scheduler.slowdown import Outlook

Work = tuple[float, ...]

_LEARNING_RATE = 0.05
_PULL = 0.1  # pulls each rate back to its calibrated value, or rates and slowdown could drift apart for ever

# The rows of prompts in a processor's step of streams: enough that the products are bound by arithmetic, and few enough
# that the streams barely notice.
CHUNK_BESIDE_STREAMS = 32
_CHUNK_STEPS = 2  # with buckets, prompts may lengthen a step of streams by this many of the smallest steps
# Urgent work has to wait for a step that cannot pause, so that is cut to the time of six of the smallest steps,
# within these limits. Below three of them, reading the weights again would cost too much.
_LONGEST_MS, _USUAL_STEPS, _FEWEST_STEPS = (5.0, 25.0), 6, 3

# Rates that serve until a program is calibrated. With buckets, they are those of a large model on a GPU.
_FIRST_RATES, _FIRST_RATES_OF_A_LADDER = (1.0, 0.1, 0.1, 1e-4, 1e-3), (20.0, 0.2, 0.02, 1e-5, 2e-4)


def keys_seen(position: float, windows: Sequence[int]) -> float:
    """How many keys the row at `position` attends to, on average over the layers."""
    return sum(min(position, window or position) for window in windows) / len(windows)


def work_of(turns: Iterable[tuple[Demand, int]], windows: Sequence[int] = ()) -> Work:
    """A step's shape, as five numbers: 1 for reading the weights, its rows, its outputs, its pairs of a row and a key,
    and the positions that it reads."""
    rows = outputs = pairs = positions = 0.0
    has_window = any(windows)
    for demand, taken in turns:
        rows += taken
        if encoder_task := demand.encoder_task:
            outputs, pairs, positions = outputs + 1, pairs + taken * encoder_task.keys, positions + encoder_task.keys
            continue
        end = demand.length - demand.rows + taken
        outputs += taken if demand.dense else max(taken - demand.rows + 1, 0)  # each draft token has its own
        pairs += taken * (keys_seen(end - taken / 2, windows) if has_window else end - taken / 2)
        positions += keys_seen(end, windows) if has_window else end
    return 1.0, rows, outputs, pairs, positions


class Rates:
    """One program's milliseconds for each unit of `work_of`, at a slowdown of 1."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._windows = queue, queue.windows if any(queue.windows) else ()
        self._billed: Sequence[float] = range(queue.max_rows + 1)  # the billed rows, indexed by a step's real rows
        self._chunk = CHUNK_BESIDE_STREAMS - 1.0  # the billed rows of prompts beside streams, after their first
        self.usual_chunk = CHUNK_BESIDE_STREAMS  # the real rows of prompts beside a few streams
        self._rates = list(_FIRST_RATES_OF_A_LADDER if queue.buckets else _FIRST_RATES)
        self._calibrated: list[float] | None = None
        self._samples: dict[Work, list[float]] = {}

    @property
    def gauges_device(self) -> bool:
        """Whether a step that takes longer than predicted means that the device is slow."""
        return self._calibrated is not None

    @property
    def step_ms(self) -> float:
        return self._rates[0]

    def of(self, work: Work) -> float:
        step, row, output, pair, position = self._rates
        return step + row * self._billed[int(work[1])] + output * work[2] + pair * work[3] + position * work[4]

    def turn_ms(self, rows: int, end: float, outputs: int, beside: int | None = None) -> float:
        """What a job adds with `rows` rows that end at position `end`, to a step that has `beside` rows already.
        If that is not known, its rows cost what they do in a full step."""
        _, row, output, pair, position = self._rates
        middle = end - rows / 2
        if self._windows:
            middle, end = keys_seen(middle, self._windows), keys_seen(end, self._windows)
        billed = rows if beside is None else self._billed[beside + rows] - self._billed[beside]
        return billed * row + rows * pair * middle + outputs * output + end * position

    def encoder_ms(self, encoder_task: EncoderTask, beside: int = 0) -> float:
        """The time that one step's worth of the task adds to a step that has `beside` rows already."""
        _, row, output, pair, position = self._rates
        billed = self._billed[beside + encoder_task.rows] - self._billed[beside]
        return billed * row + output + encoder_task.keys * (encoder_task.rows * pair + position)

    def longest_ms(self, length: int = 0) -> float:
        """The longest that a step may be made by adding work that could wait for the next. `length` is that of the
        sequence whose rows would be added."""
        if self._queue.can_pause or not self._calibrated:
            return math.inf
        usual_ms = min(max(_USUAL_STEPS * self.step_ms, _LONGEST_MS[0]), _LONGEST_MS[1])
        return max(usual_ms, _FEWEST_STEPS * (self.step_ms + self.turn_ms(1, length, 1, 0)))

    def rows_to_bucket(self, beside: int, rows: int) -> int:
        """The largest part of `rows` that exactly fills a bucket, in a step that has `beside` rows already; or 0."""
        index = bisect.bisect(buckets := self._queue.buckets, beside + rows)
        return max(buckets[index - 1] - beside, 0) if index else 0

    def task_rows(self) -> int:
        """Up to how many rows one caller's encoder tasks are worth joining. With buckets, that is a full bucket which
        leaves time in its step for other callers. Without, it is 0."""
        step_ms, row_ms = self._rates[:2]
        most = bisect.bisect(self._billed, (self.longest_ms() - step_ms) / row_ms) - 1
        return self.rows_to_bucket(0, most * 3 // 4)

    def chunk_rows(self, beside: int) -> int:
        """How many rows prompts get in a step that has `beside` rows of jobs that would notice a long one."""
        billed = self._billed[min(beside + 1, self._queue.max_rows)] + self._chunk
        rows = bisect.bisect(self._billed, billed) - 1 - beside
        return self.rows_to_bucket(beside, rows) or rows

    def calibrate(self) -> None:
        """Fits the rates to the steps seen so far."""
        times = {work: median(times) for work, times in self._samples.items()}
        if self._queue.bucket_edges:
            self._fit_ladder(times)
        else:
            self._rates = _fit(times.items(), [0.2] * len(self._rates))
        self._calibrated, self._samples = list(self._rates), {}

    def _fit_ladder(self, times: dict[Work, float]) -> None:
        """Gives each number of rows that was probed a time of its own, and derives the first two rates from those."""
        queue, probed = self._queue, sorted({work[1] for work in times})
        shapes = [((*(float(work[1] == rows) for rows in probed), *work[2:]), ms) for work, ms in times.items()]
        # The other rates start small, so that what the probes cannot tell apart is put down to the rows.
        *fitted, output, pair, position = _fit(shapes, [1.0] * len(probed) + [0.01] * 3)
        points = list(zip(probed, itertools.accumulate(fitted, max), strict=True))
        ladder = [interpolate(points, rows) for rows in range(queue.max_rows + 1)]
        step = ladder[0]
        row = max(ladder[-1] - step, step / 100) / queue.max_rows
        self._rates, self._billed = [step, row, output, pair, position], [(ms - step) / row for ms in ladder]
        beside_streams = self._billed[min(CHUNK_BESIDE_STREAMS, queue.max_rows)] - self._billed[1]
        self._chunk = _CHUNK_STEPS * step / row if queue.buckets else beside_streams
        self.usual_chunk = self.chunk_rows(0)

    def learn(self, work: Work, cost_ms: float) -> None:
        """Each rate takes the part of the error that matches its part of the prediction."""
        if self._calibrated is None:
            self._samples.setdefault(work, []).append(cost_ms)
            if not self._queue.can_pause:  # promises have to leave time for the next probe, which is about as large
                self._rates = [rate * cost_ms / self.of(work) for rate in self._rates]
            return
        predicted = self.of(work)
        error = min(cost_ms / predicted - 1, 0.5)
        billed = work[0], self._billed[int(work[1])], *work[2:]
        for i, (rate, x, calibrated) in enumerate(zip(self._rates, billed, self._calibrated, strict=True)):
            pull = _PULL * math.log(rate / calibrated)
            self._rates[i] *= math.exp(_LEARNING_RATE * rate * x / predicted * (error - pull))

    def learn_unfinished(self, work: Work, spent_ms: float) -> None:
        """Learns from a step that was dropped before its end. Only a `Curve` needs to."""


def estimate_alone(
    queue: Queue, jobs: Iterable[tuple[Demand, Promise | None]], all_rates: Mapping[Queue, Rates], outlook: Outlook
) -> Estimate:
    """What a request would take on an empty device, with no margin, for its trace. Its jobs share their steps."""
    rates, steps_ms = all_rates[queue], []
    input_ms, output_ms, outputs, pages = 0.0, 0.0, 1, 0
    for demand, promise in jobs:
        tasks = [(all_rates[task.queue], task) for task in demand.encoder_tasks]
        input_ms += sum(task.count * each.encoder_ms(task) for each, task in tasks)
        steps_ms.append(sum(task.count * each.step_ms for each, task in tasks))
        if demand.rows:
            steps_ms[-1] += rates.step_ms * -(-demand.rows // queue.max_rows)
            input_ms += rates.turn_ms(demand.rows, demand.length, 1)
            output_ms += rates.turn_ms(1, demand.length, 1)
        if promise:
            outputs = max(demand.expects or promise.outputs, outputs)
            pages += queue.pages_for(max(promise.final_length, 0)) * bool(demand.rows)
    shared_ms = min(rates.step_ms * (queue.max_outputs > 1), max(steps_ms))
    step_ms = shared_ms * outlook.likely + outlook.gap_ms + outlook.job_ms
    input_ms += max(steps_ms) - shared_ms
    return Estimate(step_ms, input_ms * outlook.likely, output_ms * outlook.likely, outputs, pages / (queue.pages or 1))


def interpolate(points: Sequence[tuple[float, float]], size: float, farthest: float = math.inf) -> float:
    """The time at a size, from the times at other sizes. It is level below the smallest, linear between two, and
    proportional above the largest, up to `farthest` times the largest's time."""
    index = bisect.bisect(points, (size, 0.0))
    if index == len(points):
        return points[-1][1] * min(size / points[-1][0], farthest)
    (low, low_ms), (high, high_ms) = points[max(index - 1, 0)], points[index]
    return low_ms + (high_ms - low_ms) * (size - low) / (high - low) if index else high_ms


def _fit(times: Iterable[tuple[Work, float]], first_parts: Sequence[float]) -> list[float]:
    """Finds the rates with the least squared relative error. Multiplicative updates keep every rate positive. Each
    starts at the value with which it makes up at most its entry in `first_parts` of any step's time."""
    shapes = [[x / ms for x in work] for work, ms in times]
    columns = list(zip(*shapes, strict=True))
    rates = [part / max(column) for part, column in zip(first_parts, columns, strict=True)]
    floors = [rate / 10 for rate in rates]  # noise may hide a rate, and one at zero could never be learned
    for _ in range(300):
        fits = [_dot(rates, shape) for shape in shapes]
        each = zip(rates, floors, columns, strict=True)
        rates = [max(rate * sum(column) / _dot(fits, column), floor) for rate, floor, column in each]
    return rates


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    return math.fsum(map(operator.mul, a, b))
