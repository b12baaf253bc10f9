"""Predicts how long a step takes: what its shape costs on its program, times how slow the device is just now.

The two are learned apart, so that a machine that slows down is noticed in a few steps, for every program at once.
"""

import math
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from substrate.engine.scheduler.jobs import Demand, EncoderTask

Work = tuple[float, ...]

_LEARNING_RATE = 0.05
_PULL = 0.1  # back to the calibrated rates, or they and the slowdown could drift apart for ever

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
    return sum(min(position, window or position) for window in windows) / len(windows) if any(windows) else position


def work_of(turns: Iterable[tuple[Demand, int]], windows: Sequence[int] = ()) -> Work:
    """A step's shape: 1 for reading the weights, rows, outputs, pairs of a row and a key, and positions read."""
    rows = outputs = pairs = positions = 0.0
    for demand, taken in turns:
        rows += taken
        if encoder_task := demand.encoder_task:
            outputs, pairs, positions = outputs + 1, pairs + taken * encoder_task.keys, positions + encoder_task.keys
            continue
        end = demand.length - demand.rows + taken
        outputs += taken if demand.dense else max(taken - demand.rows + 1, 0)  # each draft token has its own
        pairs += taken * keys_seen(end - taken / 2, windows)
        positions += keys_seen(end, windows)
    return 1.0, rows, outputs, pairs, positions


class Rates:
    """One program's milliseconds for each unit of `work_of`, at a slowdown of 1."""

    def __init__(self, windows: Sequence[int] = ()) -> None:
        self._windows = windows if any(windows) else ()
        self._rates = [1.0, 0.1, 0.1, 1e-4, 1e-3]  # only until it is calibrated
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
        return _dot(self._rates, work)

    def turn_ms(self, rows: int, end: float, outputs: int) -> float:
        """What a job adds to a step with `rows` rows that end at position `end`."""
        _, row, output, pair, position = self._rates
        middle = end - rows / 2
        if self._windows:
            middle, end = keys_seen(middle, self._windows), keys_seen(end, self._windows)
        return rows * (row + pair * middle) + outputs * output + end * position

    def encoder_ms(self, encoder_task: EncoderTask) -> float:
        """What one of its turns adds to a step."""
        _, row, output, pair, position = self._rates
        return encoder_task.rows * (row + pair * encoder_task.keys) + output + encoder_task.keys * position

    def calibrate(self) -> None:
        """Fits the steps seen so far by least relative squares. Multiplicative updates keep every rate positive."""
        shapes = [[x / median(times) for x in work] for work, times in self._samples.items()]
        rates = [0.2 / max(column) for column in zip(*shapes, strict=True)]
        floors = [rate / 10 for rate in rates]  # noise may hide a rate, and one at zero could never be learned
        for _ in range(300):
            fits = [_dot(rates, shape) for shape in shapes]
            columns = zip(rates, floors, zip(*shapes, strict=True), strict=True)
            rates = [max(rate * sum(column) / _dot(fits, column), floor) for rate, floor, column in columns]
        self._rates, self._calibrated, self._samples = rates, list(rates), {}

    def learn(self, work: Work, cost_ms: float) -> None:
        """Each rate takes the part of the error that matches its part of the prediction."""
        if self._calibrated is None:
            self._samples.setdefault(work, []).append(cost_ms)
            return
        predicted = self.of(work)
        error = min(cost_ms / predicted - 1, 0.5)
        for i, (rate, x, calibrated) in enumerate(zip(self._rates, work, self._calibrated, strict=True)):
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


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    return math.fsum(map(operator.mul, a, b))
