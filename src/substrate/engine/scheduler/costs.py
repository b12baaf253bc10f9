"""Predicts how long a step takes: what its shape costs on its program, times how slow the device is just now.

The two are learned apart, so that a machine that slows down is noticed in a few steps, for every program at once.

A program's cost is linear in a step's work. Where it has buckets, the cost of rows is a ladder instead: level while the
device waits for memory, and then rising in jumps. So the law counts billed rows, which are looked up by the real ones.
With experts it is a curve, which rises steeply until most of them are chosen. Otherwise the two are the same.
"""

import bisect
import itertools
import math
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from substrate.engine.scheduler.jobs import Demand, EncoderTask, Queue

Work = tuple[float, ...]

_LEARNING_RATE = 0.05
_PULL = 0.1  # back to the calibrated rates, or they and the slowdown could drift apart for ever

# On a processor, enough rows that the products are bound by arithmetic, and few enough that streams barely notice.
CHUNK_BESIDE_STREAMS = 32
_CHUNK_STEPS = 2  # on a ladder, prompts may add the time of so many of the smallest steps to a step of streams
# Urgent work has to wait for a step that cannot pause, so that is cut to the time of six of the smallest steps,
# within these limits. Below three of them, reading the weights again would cost too much.
_LONGEST_MS, _USUAL_STEPS, _FEWEST_STEPS = (5.0, 25.0), 6, 3

# Rates that serve until a program is calibrated. With buckets, they are those of a large model on a GPU.
_FIRST_RATES, _FIRST_RATES_OF_A_LADDER = (1.0, 0.1, 0.1, 1e-4, 1e-3), (20.0, 0.2, 0.02, 1e-5, 2e-4)

_RECENT_MS = 250  # the memory of the slowdown "just now"
_USUAL_MS = 20_000  # of the usual slowdown, which is assumed when there are no recent steps,
_USUAL_WEIGHT_MS = 15  # and counts as this much recent work, so that one short step is not the whole story
# Parsing a burst of requests slows the device for some tens of milliseconds, which says little of what follows. So a
# slowdown is believed in full only once steps have been watched for this long.
_BRIEF_MS = 150
_PEAK_MS = 1500  # the memory of the worst slowdown and the worst stall
_IDLE_MS = 250  # after this long without a step, those two are soon forgotten
_QUANTILE = 0.9  # of one step's error. Errors of several steps partly cancel, so a job's quantile is higher.
_SPREAD_LIMITS = 1.3, 1.7  # the least allows for a burst of requests, which itself slows the device
_OUTLIER = 3  # a step that takes this many times its high estimate is believed only if the step before did too
_MOST_STALL_MS = 50
_UNNOTICED_MS = 50  # a busy engine may take this long to notice that a step has ended
_REFUSAL_MS = 0.5  # that a refusal takes from a device whose cores the front end shares, as measured on two of them
_BURST_TAKES, _FLOOD_TAKES = 0.11, 0.42  # of such a device
_GAPS = 32  # that are remembered


def keys_seen(position: float, windows: Sequence[int]) -> float:
    """By a row, on average over the layers."""
    return sum(min(position, window or position) for window in windows) / len(windows)


def work_of(turns: Iterable[tuple[Demand, int]], windows: Sequence[int] = ()) -> Work:
    """A step's shape: 1 for reading the weights, rows, outputs, pairs of a row and a key, and positions read."""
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
        self._billed: Sequence[float] = range(queue.max_rows + 1)  # by a step's real rows
        self._chunk = CHUNK_BESIDE_STREAMS - 1.0  # the billed rows of prompts beside streams, after their first
        self.usual_chunk = CHUNK_BESIDE_STREAMS  # in real rows, beside a few streams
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
        """What one of its turns adds to a step that has `beside` rows already."""
        _, row, output, pair, position = self._rates
        billed = self._billed[beside + encoder_task.rows] - self._billed[beside]
        return billed * row + output + encoder_task.keys * (encoder_task.rows * pair + position)

    def longest_ms(self, length: int = 0) -> float:
        """How long a step may be made by adding work that could wait for another, of a sequence of this length."""
        if self._queue.can_pause or not self._calibrated:
            return math.inf
        usual_ms = min(max(_USUAL_STEPS * self.step_ms, _LONGEST_MS[0]), _LONGEST_MS[1])
        return max(usual_ms, _FEWEST_STEPS * (self.step_ms + self.turn_ms(1, length, 1, 0)))

    def rows_to_bucket(self, beside: int, rows: int) -> int:
        """The most of `rows` that exactly fill a bucket, in a step that has `beside` already; or 0."""
        index = bisect.bisect(buckets := self._queue.buckets, beside + rows)
        return max(buckets[index - 1] - beside, 0) if index else 0

    def task_rows(self) -> int:
        """Up to how many rows one caller's encoder tasks are worth joining: on a ladder, to a full bucket that leaves
        time in its step for others."""
        step_ms, row_ms = self._rates[:2]
        most = bisect.bisect(self._billed, (self.longest_ms() - step_ms) / row_ms) - 1
        return self.rows_to_bucket(0, most * 3 // 4)

    def chunk_rows(self, beside: int) -> int:
        """How many rows prompts get in a step that has `beside` rows of jobs that would notice a long one."""
        billed = self._billed[min(beside + 1, self._queue.max_rows)] + self._chunk
        rows = bisect.bisect(self._billed, billed) - 1 - beside
        return self.rows_to_bucket(beside, rows) or rows

    def calibrate(self) -> None:
        """Fits the steps seen so far."""
        times = {work: median(times) for work, times in self._samples.items()}
        if self._queue.bucket_edges:
            self._fit_ladder(times)
        else:
            self._rates = _fit(times.items(), [0.2] * len(self._rates))
        self._calibrated, self._samples = list(self._rates), {}

    def _fit_ladder(self, times: dict[Work, float]) -> None:
        """Each number of rows that was probed has a time of its own, in place of the first two rates."""
        queue, probed = self._queue, sorted({work[1] for work in times})
        shapes = [((*(float(work[1] == rows) for rows in probed), *work[2:]), ms) for work, ms in times.items()]
        # The other rates start small, so that what the probes cannot tell apart is put down to the rows.
        *fitted, output, pair, position = _fit(shapes, [1.0] * len(probed) + [0.01] * 3)
        points = list(zip(probed, itertools.accumulate(fitted, max), strict=True))
        ladder = [read_off(points, rows) for rows in range(queue.max_rows + 1)]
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
        """Its steps that do end teach it enough."""


@dataclass(slots=True)
class Outlook:
    likely: float  # the slowdown to expect
    high: float  # and to plan for
    stall_ms: float  # the longest that a recent step ran past even that
    gap_ms: float = 0.0  # that the device waits for the engine's Python, for each run


class Slowdown:
    """The device's real time over its predicted time. Every memory here fades with the clock, not with the number of
    steps, so the estimate recovers even while it makes the scheduler refuse everything."""

    def __init__(self) -> None:
        self.measured_ms = -math.inf
        self._real_ms = self._predicted_ms = self._watched_ms = self._stall_ms = 0.0
        self._usual = self._peak = 1.0
        self._calm = 1.0  # the usual slowdown, but slow to rise, so that it leaves out what bursts have taught that
        self._spread = _SPREAD_LIMITS[0]
        self._was_outlier = False
        self._gaps: deque[float] = deque(maxlen=_GAPS)
        self._least_gap_ms = self._gap_ms = 0.0

    def outlook(self, now_ms: float, running_ms: float = 0, predicted_ms: float = 0) -> Outlook:
        """A running step that is overdue counts at once, as if it had ended now."""
        age = now_ms - self.measured_ms
        recent, peaks = math.exp(-age / _RECENT_MS), math.exp(-age / _PEAK_MS)
        peaks *= math.exp(min(1 - (age - running_ms) / _IDLE_MS, 0))
        real, predicted, weight = self._real_ms * recent, self._predicted_ms * recent, float(_USUAL_WEIGHT_MS)
        if real > self._usual * predicted:
            weight = max(_BRIEF_MS - self._watched_ms * recent - running_ms, weight)
        real, predicted = real + self._usual * weight, predicted + weight
        likely = max(real / predicted, (real + running_ms - _UNNOTICED_MS) / (predicted + predicted_ms))
        high = (likely + max(self._peak - likely, 0) * peaks) * self._spread
        return Outlook(likely, high, self._stall_ms * peaks, max(self._gap_ms * recent, self._least_gap_ms))

    def in_surge(self, arrivals_ms: Sequence[float]) -> float:
        """The least slowdown to plan for while requests that came just now are being accepted one after another.

        More are probably behind them, and reading and refusing those takes cores from the device before any step has
        shown it. If they came at one instant, that is soon over. If they come one by one, it may go on."""
        apart_ms = abs(arrivals_ms[-1] - arrivals_ms[0]) / (len(arrivals_ms) - 1)
        taken = _BURST_TAKES if apart_ms < _REFUSAL_MS else min(_REFUSAL_MS / apart_ms, _FLOOD_TAKES)
        return self._calm * _SPREAD_LIMITS[0] / (1 - taken)

    def learn_gap(self, gap_ms: float) -> None:
        self._gaps.append(max(gap_ms, 0))
        gaps = sorted(self._gaps)
        self._least_gap_ms, self._gap_ms = gaps[0], gaps[(len(gaps) - 1) // 2]

    def learn_unfinished(self, now_ms: float, spent_ms: float, predicted_ms: float) -> None:
        if spent_ms > predicted_ms * self.outlook(now_ms).high:
            self.learn(now_ms, spent_ms, predicted_ms)

    def learn(self, now_ms: float, real_ms: float, predicted_ms: float) -> None:
        before, age = self.outlook(now_ms, min(real_ms, _UNNOTICED_MS)), now_ms - self.measured_ms
        if self._predicted_ms:  # the steps before a rest say most about those after it, and a flood says little
            weight = min(age / (_USUAL_MS / 7 if age - real_ms > _IDLE_MS else _USUAL_MS), 0.3)
            self._usual += (min(self._real_ms / self._predicted_ms, 1.3 * self._usual) - self._usual) * weight
            self._calm = min(self._calm + (self._usual - self._calm) * min(age / _USUAL_MS, 0.1), self._usual)
        is_outlier = real_ms > _OUTLIER * before.high * predicted_ms
        if is_outlier and not self._was_outlier:
            real_ms = before.high * predicted_ms
        self.measured_ms, self._was_outlier, recent = now_ms, is_outlier, math.exp(-age / _RECENT_MS)
        self._real_ms = self._real_ms * recent + real_ms
        self._predicted_ms = self._predicted_ms * recent + predicted_ms
        self._watched_ms = self._watched_ms * recent + min(age, real_ms + _USUAL_WEIGHT_MS)
        self._stall_ms = max(before.stall_ms, min(real_ms - predicted_ms * before.high, _MOST_STALL_MS))
        self._peak = max(before.high / self._spread, self.outlook(now_ms).likely)
        if self._watched_ms > _BRIEF_MS / 2 or real_ms <= predicted_ms * before.high:
            self._spread += 0.02 * (_QUANTILE - (real_ms <= predicted_ms * before.likely * self._spread))
            self._spread = min(max(self._spread, _SPREAD_LIMITS[0]), _SPREAD_LIMITS[1])


def read_off(points: Sequence[tuple[float, float]], size: float, farthest: float = math.inf) -> float:
    """The time at a size, from times at others: level below the smallest, straight between two, and in proportion
    above the largest, up to `farthest` times that."""
    index = bisect.bisect(points, (size, 0.0))
    if index == len(points):
        return points[-1][1] * min(size / points[-1][0], farthest)
    (low, low_ms), (high, high_ms) = points[max(index - 1, 0)], points[index]
    return low_ms + (high_ms - low_ms) * (size - low) / (high - low) if index else high_ms


def _fit(times: Iterable[tuple[Work, float]], first_parts: Sequence[float]) -> list[float]:
    """Rates by least relative squares. Multiplicative updates keep every one positive. Each starts as the rate
    that would make at most its first part of any step's time."""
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
