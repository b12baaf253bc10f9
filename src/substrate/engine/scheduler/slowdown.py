"""How slow the device is just now: the time that its steps take, over the time that `costs` predicts for them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

_RECENT_MS = 250  # how long the slowdown "just now" is remembered
_USUAL_MS = 20_000  # how long the usual slowdown is remembered; it is assumed when there are no recent steps
_USUAL_WEIGHT_MS = 15  # the usual one counts as this much recent work, so that one short step cannot decide
# Parsing a burst of requests slows the device for some tens of milliseconds, which says little of what follows. So a
# slowdown is believed in full only once steps have been watched for this long.
_BRIEF_MS = 150
_PEAK_MS = 1500  # how long the worst slowdown and the worst stall are remembered
_IDLE_MS = 250  # after this long without a step, those two are soon forgotten
_QUANTILE = 0.9  # of one step's error, to plan for. Several steps' errors partly cancel, so a job's quantile is higher.
_SPREAD_LIMITS = 1.3, 1.7  # the lower one allows for a burst of requests, which itself slows the device
_OUTLIER = 3  # a step that takes this many times its high estimate is believed only if the step before did too
_MOST_STALL_MS = 50
_UNNOTICED_MS = 50  # a busy engine may take this long to notice that a step has ended
_REFUSAL_MS = 0.5  # what one refusal takes from a device whose cores the front end shares, as measured on two cores
_BURST_TAKES, _FLOOD_TAKES = 0.11, 0.42  # the part of such a device that a burst takes, and a flood
_GAPS = 32  # how many of the latest gaps between steps are remembered
# A gap's fixed part takes as long as so many jobs add to it. Both are Python, so that holds on any machine, and the
# gaps of an idle engine tell what a full step's will be.
_GAP_IN_JOBS = 12
_PRESSED = 1.5  # a job takes this much more of the engine's time when that is short, for more agendas and refusals


@dataclass(slots=True)
class Outlook:
    likely: float  # the slowdown to expect
    high: float  # the slowdown to plan for
    stall_ms: float  # the longest that a recent step ran past even that
    gap_ms: float = 0.0  # how long the device waits for the engine's Python before each run
    job_ms: float = 0.0  # and how much longer for each job in it


class Slowdown:
    """Every memory here fades with the clock, and not with the number of steps. So the estimate recovers even while it
    makes the scheduler refuse everything."""

    def __init__(self) -> None:
        self.measured_ms = -math.inf
        self._real_ms = self._predicted_ms = self._watched_ms = self._stall_ms = 0.0
        self._usual = self._peak = 1.0
        self._calm = 1.0  # like the usual slowdown, but slow to rise, so that bursts hardly show in it
        # The high estimate over the likely one. It moves so that `_QUANTILE` of the steps stay within it.
        self._spread = _SPREAD_LIMITS[0]
        self._was_outlier = False
        self._gaps: deque[tuple[float, int]] = deque(maxlen=_GAPS)  # each with the number of its step's jobs
        self._least_gap_ms = self._gap_ms = self._least_job_ms = self._job_ms = 0.0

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
        gap_ms, job_ms = max(self._gap_ms * recent, self._least_gap_ms), max(self._job_ms * recent, self._least_job_ms)
        return Outlook(likely, high, self._stall_ms * peaks, gap_ms, job_ms * _PRESSED)

    def in_surge(self, arrivals_ms: Sequence[float]) -> float:
        """The least slowdown to plan for while requests that came just now are being accepted one after another.

        More are probably behind them, and reading and refusing those takes cores from the device before any step has
        shown it. If they came at one instant, that is soon over. If they come one by one, it may go on."""
        apart_ms = abs(arrivals_ms[-1] - arrivals_ms[0]) / (len(arrivals_ms) - 1)
        taken = _BURST_TAKES if apart_ms < _REFUSAL_MS else min(_REFUSAL_MS / apart_ms, _FLOOD_TAKES)
        return self._calm * _SPREAD_LIMITS[0] / (1 - taken)

    def learn_gap(self, gap_ms: float, jobs: int) -> None:
        """A job's part is judged by the quicker gaps. What the others add, such as a wait for a core, is no job's."""
        self._gaps.append((max(gap_ms, 0), jobs))
        parts = sorted([ms / (count + _GAP_IN_JOBS) for ms, count in self._gaps])
        self._least_job_ms, self._job_ms = parts[0], parts[len(parts) // 4]
        gaps = sorted([max(ms - count * self._job_ms, 0) for ms, count in self._gaps])
        self._least_gap_ms, self._gap_ms = gaps[0], gaps[(len(gaps) - 1) // 2]

    def learn_unfinished(self, now_ms: float, spent_ms: float, predicted_ms: float) -> None:
        if spent_ms > predicted_ms * self.outlook(now_ms).high:
            self.learn(now_ms, spent_ms, predicted_ms)

    def learn(self, now_ms: float, real_ms: float, predicted_ms: float) -> None:
        before, age = self.outlook(now_ms, min(real_ms, _UNNOTICED_MS)), now_ms - self.measured_ms
        if self._predicted_ms:  # the steps before an idle spell say most about those after it, and a flood says little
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
