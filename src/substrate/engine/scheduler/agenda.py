"""Lays out the steps that would keep every deadline. Admission asks if one exists; the next step is its first.

Jobs are placed earliest deadline first. Each rides in the steps already laid out, as far as that makes no job placed
before it late, and gets new steps at the end for the rest. Riding is what batching is: it saves reading the weights
again. Identical steps are kept as one stretch, so a long answer costs no more to place than a short one.

An encoder task's next turn rides in the same way. Its other turns, and what a job forecasts for later, are booked as
steps of their own, so a long recording costs no more to place than a short one.

A paced stream is placed by its next output alone. Its later outputs are a rate, taken off the time of all that is due
after them.

A job that is far back in the queue is booked by an estimate, so that an agenda's cost grows only in step with its jobs.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic

from substrate.engine.scheduler.costs import Rates
from substrate.engine.scheduler.jobs import EncoderTask, Job, JobState, Queue, StepPlan

BEST_EFFORT_SHARE = 0.05  # of the device's time, which promises never book

# A stream's cost grows with its length. Its pace is booked at the length that it has this many outputs on.
_PACE_HORIZON = 256

# A job is far back if so many are due before it, and it has so long. Its outputs are booked in small batches.
NEAR_JOBS, NEAR_MS = 24, 1000
_FAR_BATCH = 8


@dataclass(frozen=True, slots=True)
class Caution:
    """How gloomy a view of the device an agenda takes."""

    slowdown: float
    stall_ms: float = 0.0  # kept clear before each deadline,
    margin: float = 0.0  # with this share of its budget
    ride_rows: int = 2**31  # a long job rides only in steps of up to so many rows
    keeps_paces: bool = True

    def guard_ms(self, budget_ms: float) -> float:
        """At most a quarter of the budget: under a stall that long, refusing every short budget would help nobody."""
        return min(self.stall_ms + self.margin * budget_ms, budget_ms / 4)

    def budget_leaving(self, usable_ms: float) -> float:
        """The least budget that has so much time outside its guard."""
        return min((usable_ms + self.stall_ms) / (1 - self.margin), usable_ms * 4 / 3)


@dataclass(frozen=True, slots=True)
class Hold:
    """Time that is kept for a share, as far as it has not booked it: a part of every span, and room for a burst of
    requests that would be due in `budget_ms`."""

    share: str
    part: float
    burst_ms: float = 0.0
    budget_ms: float = 0.0

    def within(self, usable_ms: float, usable_by_budget_ms: float) -> float:
        """Of a burst that is due later, only what could not be done afterwards."""
        beyond_ms = usable_ms - usable_by_budget_ms
        burst_ms = min(self.burst_ms, usable_by_budget_ms) + beyond_ms * (self.part if beyond_ms > 0 else 1)
        return max(self.part * usable_ms, burst_ms)


@dataclass(slots=True)
class PlannedSteps(Generic[Job]):
    """`count` steps alike; or the rest of `plan`, which nobody can join. Times are at a slowdown of 1."""

    queue: Queue
    count: int
    step_ms: float
    plan: StepPlan[Job] | None = None
    turns: dict[Job, int] = field(default_factory=dict)
    rows: int = 0
    outputs: int = 0
    limit_ms: float = math.inf  # by when it must end, for the jobs that end with it

    def add(self, job: Job, rows: int, outputs: int, added_ms: float) -> None:
        self.turns[job] = rows
        self.rows, self.outputs, self.step_ms = self.rows + rows, self.outputs + outputs, self.step_ms + added_ms


class Pacing(Generic[Job]):
    """The device time that paced streams need, beyond each one's next output. A queue's streams share their steps."""

    def __init__(self, rates: Mapping[Queue, Rates], gap_ms: float) -> None:
        self.load = 0.0
        self.load_of: dict[str, float] = defaultdict(float)  # by share
        self._rates, self._gap_ms = rates, gap_ms
        self._offset_ms = 0.0
        self._queues: dict[Queue, tuple[int, float]] = {}  # streams, and steps a millisecond

    def add(self, entry: JobState[Job], since_ms: float) -> None:
        if not entry.promise or not (pace_ms := entry.promise.pace_ms):
            return
        rates, (streams, before) = self._rates[entry.queue], self._queues.get(entry.queue, (0, 0.0))
        steps = before + 1 / pace_ms if streams % entry.queue.max_outputs == 0 else max(before, 1 / pace_ms)
        self._queues[entry.queue] = streams + 1, steps
        length = min(entry.demand.length + _PACE_HORIZON, entry.promise.final_length)
        load = rates.turn_ms(1, length, 1) / pace_ms + (rates.step_ms + self._gap_ms) * (steps - before)
        self.load += load
        self.load_of[entry.share] += load
        self._offset_ms += load * since_ms

    def until(self, time_ms: float) -> float:
        return self.load * time_ms - self._offset_ms


class Agenda(Generic[Job]):
    def __init__(
        self,
        now_ms: float,
        rates: Mapping[Queue, Rates],
        caution: Caution,
        gap_ms: float,
        spent_ms: Mapping[StepPlan[Job], float],
        holds: Sequence[Hold],
        sheltered: Collection[str],
    ) -> None:
        self.stretches: list[PlannedSteps[Job]] = []
        self.slack_ms: dict[JobState[Job], float] = {}  # each job's when it was placed; negative if it is late
        self._gap_ms = gap_ms / caution.slowdown
        self.pacing: Pacing[Job] = Pacing(rates, self._gap_ms)
        self.work_ms = 0.0  # of all the stretches
        self.booked_ms: dict[str, float] = defaultdict(float)  # what each share's jobs add to that
        self._longest: dict[Queue, int] = defaultdict(int)  # the most steps of a job that is far back
        self.caution, self._holds, self._sheltered = caution, holds, sheltered
        self.now_ms, self._rates, self._spent_ms = now_ms, rates, spent_ms

    def lay_out(self, jobs: Iterable[tuple[float, JobState[Job]]], unbegun: Iterable[JobState[Job]]) -> "Agenda[Job]":
        """`jobs` come with their deadlines, earliest first. `unbegun` streams have a pace, and could start any time."""
        caution, has_sheltered, start = self.caution, False, 0
        for entry in unbegun:
            self.pacing.add(entry, 0)
        for due_ms, entry in jobs:
            left_ms = due_ms - self.now_ms
            usable_ms = self._planned(left_ms - self._guard_ms(entry))
            is_far = len(self.slack_ms) >= NEAR_JOBS and left_ms > NEAR_MS and not (entry.plan or entry.pacing)
            before_ms = self.work_ms
            last = self._estimate(entry) if is_far else self._place(entry, start if left_ms > NEAR_MS else 0)
            if left_ms <= NEAR_MS and (has_sheltered := has_sheltered or entry.share in self._sheltered):
                start = len(self.stretches)
            self.booked_ms[entry.share] += self.work_ms - before_ms
            limit_ms = usable_ms - self.pacing.until(left_ms) - self._held_ms(usable_ms, left_ms)
            if caution.keeps_paces or not entry.pacing:
                self.stretches[last].limit_ms = min(self.stretches[last].limit_ms, limit_ms)
            end_ms = self.work_ms - sum(stretch.count * stretch.step_ms for stretch in self.stretches[last + 1 :])
            self.slack_ms[entry] = self._real(limit_ms - end_ms)
            self.pacing.add(entry, left_ms)
        return self

    @property
    def late(self) -> list[JobState[Job]]:
        return [entry for entry, slack_ms in self.slack_ms.items() if slack_ms < 0]

    @property
    def spare_ms(self) -> float:
        """How long the device could do something else first."""
        return self._real(self._room()[0]) if self.stretches else math.inf

    @property
    def length_ms(self) -> float:
        return self._real(self.work_ms)

    @property
    def pace_load(self) -> float:
        """Above 1, the paces cannot all be kept."""
        held = sum(max(hold.part - self._real(self.pacing.load_of[hold.share]), 0) for hold in self._holds)
        return self._real(self.pacing.load) / (1 - held)

    def add_rest_of(self, plan: StepPlan[Job]) -> int:
        """Puts what is left of a step that has begun at the end, unless it has its place already."""
        for index, stretch in enumerate(self.stretches):
            if stretch.plan is plan:
                return index
        whole_ms = self._rates[plan.queue].of(plan.work)
        spent_ms = 0 if self._repeated(plan) else self._spent_ms[plan]  # a pause would drop a repeat that has begun
        rest_ms = max(whole_ms - spent_ms / self.caution.slowdown, whole_ms / 10) + self._gap_ms
        self.stretches.append(PlannedSteps(plan.queue, 1, rest_ms, plan))
        self.work_ms += rest_ms
        return len(self.stretches) - 1

    def _repeated(self, plan: StepPlan[Job]) -> int:
        """How many whole steps a running plan has surely done, beside the one that it is in."""
        step_ms = self._rates[plan.queue].of(plan.work) * self.caution.slowdown
        return min(int(self._spent_ms[plan] / step_ms), plan.repeats)

    def _empty_step_ms(self, queue: Queue) -> float:
        return self._rates[queue].step_ms + self._gap_ms

    def _real(self, planned_ms: float) -> float:
        return planned_ms * self.caution.slowdown / (1 - BEST_EFFORT_SHARE)

    def _planned(self, real_ms: float) -> float:
        return real_ms * (1 - BEST_EFFORT_SHARE) / self.caution.slowdown

    def _held_ms(self, usable_ms: float, left_ms: float) -> float:
        held_ms = 0.0
        for hold in self._holds:
            had_ms = self.booked_ms[hold.share] + self.pacing.load_of[hold.share] * left_ms
            held_ms += max(hold.within(usable_ms, self._planned(hold.budget_ms)) - had_ms, 0)
        return held_ms

    def _guard_ms(self, entry: JobState[Job]) -> float:
        promise = entry.promise
        assert promise
        budget_ms = promise.pace_ms if entry.pacing or promise.due_ms is None else promise.due_ms - promise.arrived_ms
        return self.caution.guard_ms(budget_ms or 0)

    def _room(self) -> list[float]:
        """For each stretch, how much longer it could be before some job is late."""
        ends = accumulate(stretch.count * stretch.step_ms for stretch in self.stretches)
        slack = [stretch.limit_ms - end for stretch, end in zip(self.stretches, ends, strict=True)]
        return list(accumulate(reversed(slack), min))[::-1]

    def _place(self, entry: JobState[Job], start: int) -> int:
        """Its rows ride in no stretch before `start`. Returns the index of the stretch that it ends with."""
        demand, index = entry.demand, self.add_rest_of(entry.plan) if entry.plan else -1
        for plan in self._spent_ms:
            if plan.queue.foreign and plan.queue in demand.encoder_queues:  # where nothing overtakes
                self.add_rest_of(plan)
        if encoder_task := demand.encoder_task:
            index = index if entry.plan else self._place_turn(entry, encoder_task)
            index = self._book(encoder_task, encoder_task.count - 1, index)
        done = 0
        if entry.plan and entry.plan.queue is entry.queue and not encoder_task:
            done = min(entry.plan.turns[entry.job], demand.rows)  # any more are guesses, which may be wrong
            done += entry.plan.repeats and self._repeated(entry.plan)
        index = self._place_rows(entry, demand.length - demand.rows + done, max(index + 1, start))
        for encoder_task in demand.later:
            index = self._book(encoder_task, encoder_task.count, index)
        return index

    def _estimate(self, entry: JobState[Job]) -> int:
        """Its own rows, a part of each step that others as long can share, and the whole of any further step."""
        demand, queue, rates, index = entry.demand, entry.queue, self._rates[entry.queue], len(self.stretches) - 1
        for encoder_task in filter(None, (demand.encoder_task, *demand.later)):
            index = self._book(encoder_task, encoder_task.count, index)
        if (steps := entry.due_length - demand.length) <= 0 or not demand.rows:
            return index
        shared = min(steps, self._longest[queue])
        self._longest[queue] = max(steps, self._longest[queue])
        outputs = demand.rows if demand.dense else 1
        weight_reads = steps - shared + shared / min(_FAR_BATCH, queue.max_outputs)
        weight_reads += max(demand.rows / queue.max_rows, (outputs - 1) / queue.max_outputs)
        cost_ms = rates.turn_ms(demand.rows, demand.length, outputs) + weight_reads * self._empty_step_ms(queue)
        cost_ms += (steps - 1) * rates.turn_ms(1, demand.length + steps / 2, 1)
        self.stretches.append(PlannedSteps(queue, 1, cost_ms, rows=queue.max_rows))
        self.work_ms += cost_ms
        return len(self.stretches) - 1

    def _place_turn(self, entry: JobState[Job], encoder_task: EncoderTask) -> int:
        queue, added_ms = encoder_task.queue, self._rates[encoder_task.queue].encoder_ms(encoder_task)
        self.work_ms += added_ms
        for index, (stretch, room_ms) in enumerate(zip(self.stretches, self._room(), strict=True)):
            has_room = stretch.rows + encoder_task.rows <= queue.max_rows and added_ms <= room_ms
            if stretch.queue is queue and not stretch.plan and has_room:
                stretch.add(entry.job, encoder_task.rows, 1, added_ms)
                return index
        self.stretches.append(PlannedSteps(queue, 1, self._empty_step_ms(queue)))
        self.work_ms += self.stretches[-1].step_ms
        self.stretches[-1].add(entry.job, encoder_task.rows, 1, added_ms)
        return len(self.stretches) - 1

    def _book(self, encoder_task: EncoderTask, count: int, last: int) -> int:
        """Adds steps at the end that count as full, so that nobody rides in them."""
        if not count:
            return last
        queue, rates = encoder_task.queue, self._rates[encoder_task.queue]
        self.stretches.append(
            PlannedSteps(queue, count, self._empty_step_ms(queue) + rates.encoder_ms(encoder_task), rows=queue.max_rows)
        )
        self.work_ms += count * self.stretches[-1].step_ms
        return len(self.stretches) - 1

    def _place_rows(self, entry: JobState[Job], position: int, index: int) -> int:
        """In the stretches from `index` on."""
        queue, stretches = entry.queue, self.stretches
        room, used_ms = self._room(), 0.0
        while position < entry.due_length - 1:
            if index == len(stretches):
                stretches.append(PlannedSteps(queue, 2**31, self._empty_step_ms(queue)))
                room.append(math.inf)
            stretch = stretches[index]
            if stretch.queue is queue and not stretch.plan:
                count, rows, outputs, added_ms = self._fit(entry, position, stretch, room[index] - used_ms)
                if count:
                    self.work_ms += count * (added_ms + (0 if stretch.turns else stretch.step_ms))
                    self._shorten(index, count, room)
                    stretch.add(entry.job, rows, outputs, added_ms)
                    position, used_ms = position + count * rows, used_ms + count * added_ms
            index += 1
        return index - 1

    def _fit(
        self, entry: JobState[Job], position: int, stretch: PlannedSteps[Job], room_ms: float
    ) -> tuple[int, int, int, float]:
        """How a job can ride in a stretch: in how many steps, and the rows, outputs and time that it adds to each."""
        queue, rates, demand = entry.queue, self._rates[entry.queue], entry.demand
        free_outputs = queue.max_outputs - stretch.outputs
        if not free_outputs or stretch.rows == queue.max_rows or room_ms <= 0:
            return 0, 0, 0, 0
        if position >= demand.length - 1:  # one row a step from here on
            count = min(stretch.count, entry.due_length - 1 - position)
            added_ms = rates.turn_ms(1, position + (count + 1) / 2, 1)
            return int(min(count, room_ms / added_ms)), 1, 1, added_ms
        most_rows = min(queue.max_rows, self.caution.ride_rows) if stretch.rows else queue.max_rows
        rows = min(demand.length - position, most_rows - stretch.rows, free_outputs if demand.dense else most_rows)
        return (1, *fitted) if (fitted := fit_rows(rates, entry, position, rows, room_ms))[0] else (0, 0, 0, 0)

    def _shorten(self, index: int, count: int, room: list[float]) -> None:
        """Splits a stretch after `count` steps. What nobody is in is dropped."""
        stretch = self.stretches[index]
        if count < stretch.count and stretch.turns:
            rest = PlannedSteps(stretch.queue, stretch.count - count, stretch.step_ms, None, dict(stretch.turns))
            rest.rows, rest.outputs, rest.limit_ms = stretch.rows, stretch.outputs, stretch.limit_ms
            self.stretches.insert(index + 1, rest)
            room.insert(index + 1, room[index])
            stretch.limit_ms = math.inf
        stretch.count = count


def fit_rows(rates: Rates, entry: JobState[Job], position: int, rows: int, room_ms: float) -> tuple[int, int, float]:
    """Up to `rows` of a job's rows from `position` on, cut to fit `room_ms`: the rows, their outputs and their time.

    Any chunk takes the place of an output, since a cache may yet carry it to the job's last row.
    """
    while rows > 0:
        outputs = rows if entry.demand.dense else int(position + rows == entry.demand.length)
        if (added_ms := rates.turn_ms(rows, position + rows, outputs)) <= room_ms:
            return rows, max(outputs, 1), added_ms
        rows = min(rows - 1, int(rows * room_ms / added_ms))
    return 0, 0, 0.0
