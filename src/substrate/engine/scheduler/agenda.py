"""Lays out the steps that would keep every deadline. Admission asks if one exists; the next step is its first.

Jobs are placed earliest deadline first. Each is piggybacked on the steps already planned, as far as that makes no job
placed before it late, and gets new steps at the end for the rest. That is what batching is: it saves reading the
weights again. Identical steps are kept as one with a count, so a long answer costs no more to place than a short one.

An encoder task's next turn is piggybacked in the same way. Its other turns, and what a job forecasts for later, are
booked as steps of their own, so a long recording costs no more to place than a short one.

A paced stream is placed by its next output alone. Its later outputs are a rate, taken off the time of all that is due
after them.

Where steps cannot pause, prompts and encoder tasks make none longer than an urgent newcomer could wait for.

A job that is far back in the queue is booked by an estimate, so that an agenda's cost grows only in step with its jobs.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic

from substrate.engine.scheduler.costs import Rates
from substrate.engine.scheduler.jobs import EncoderTask, Job, JobState, Queue, StepPlan
from substrate.engine.scheduler.slowdown import Outlook

BEST_EFFORT_SHARE = 0.05  # of the device's time, which promises never book

# A stream's cost grows with its length. Its pace is booked at the length that it has this many outputs on.
_PACE_HORIZON = 256

# A job is far back if this many are due before it, and it has more than this long. Its outputs are booked as if they
# came in batches of `_FAR_BATCH`.
NEAR_JOBS, NEAR_MS = 24, 1000
_FAR_BATCH = 8


@dataclass(slots=True)
class Caution:
    """How pessimistic an agenda is about the device."""

    slowdown: float
    stall_ms: float = 0.0  # the time that is kept clear before each deadline
    margin: float = 0.0  # the part of each budget that is kept clear as well
    keeps_steps_short: bool = False  # a prompt is piggybacked only on steps of up to two usual chunks of rows
    keeps_paces: bool = True

    def guard_ms(self, budget_ms: float) -> float:
        """The time to keep clear before a deadline. It is at most a quarter of the budget, since refusing every short
        budget after a long stall would help nobody."""
        return min(self.stall_ms + self.margin * budget_ms, budget_ms / 4)

    def budget_leaving(self, usable_ms: float) -> float:
        """The least budget that leaves `usable_ms` outside its guard."""
        return min((usable_ms + self.stall_ms) / (1 - self.margin), usable_ms * 4 / 3)


@dataclass(frozen=True, slots=True)
class HeldTime:
    """Time that is kept for a share, as far as the share has not booked it. That is a `part` of any period, and room
    for a burst of requests that would take `burst_ms` and be due in `budget_ms`."""

    share: str
    part: float
    burst_ms: float = 0.0
    budget_ms: float = 0.0

    def within(self, usable_ms: float, usable_by_budget_ms: float) -> float:
        """How much of the next `usable_ms` is held. A burst that is due after them holds only the part that could not
        be done later."""
        beyond_ms = usable_ms - usable_by_budget_ms
        burst_ms = min(self.burst_ms, usable_by_budget_ms) + beyond_ms * (self.part if beyond_ms > 0 else 1)
        return max(self.part * usable_ms, burst_ms)


@dataclass(slots=True)
class PlannedSteps(Generic[Job]):
    """`count` identical steps, or the rest of the begun step `plan`, which no job can join. Times are at a slowdown of
    1."""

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

    def without_jobs_ms(self, job_ms: float) -> float:
        """The engine's time for its jobs does not count against the longest step, or streams would starve prompts."""
        return self.step_ms - job_ms * len(self.turns)


class Pacing(Generic[Job]):
    """The device time that paced streams need, beyond each one's next output. A queue's streams share their steps."""

    def __init__(self, rates: Mapping[Queue, Rates], gap_ms: float, job_ms: float) -> None:
        self.load = 0.0
        self.load_of: dict[str, float] = defaultdict(float)  # by share
        self._rates, self._gap_ms, self._job_ms = rates, gap_ms, job_ms
        self._offset_ms = 0.0
        self._queues: dict[Queue, tuple[int, float]] = {}  # each queue's streams, and their steps per millisecond

    def add(self, entry: JobState[Job], since_ms: float) -> None:
        if not entry.promise or not (pace_ms := entry.promise.pace_ms):
            return
        if task := entry.demand.each_output:
            rates = self._rates[task.queue]
            load = (rates.encoder_ms(task) + rates.step_ms + self._gap_ms + self._job_ms) / pace_ms
        else:
            load = self._join_steps(entry, pace_ms, entry.promise.final_length)
        self.load += load
        self.load_of[entry.share] += load
        self._offset_ms += load * since_ms

    def _join_steps(self, entry: JobState[Job], pace_ms: float, final_length: int) -> float:
        """Gives a stream a row in the steps of its queue's paced streams. Returns the load that this adds."""
        rates, (streams, before) = self._rates[entry.queue], self._queues.get(entry.queue, (0, 0.0))
        steps = before + 1 / pace_ms if streams % entry.queue.max_outputs == 0 else max(before, 1 / pace_ms)
        self._queues[entry.queue] = streams + 1, steps
        length = min(entry.demand.length + _PACE_HORIZON, final_length)
        own_ms = rates.turn_ms(1, length, 1) + self._job_ms
        return own_ms / pace_ms + (rates.step_ms + self._gap_ms) * (steps - before)

    def until(self, time_ms: float) -> float:
        return self.load * time_ms - self._offset_ms


class Agenda(Generic[Job]):
    def __init__(
        self,
        now_ms: float,
        rates: Mapping[Queue, Rates],
        caution: Caution,
        outlook: Outlook,
        spent_ms: Mapping[StepPlan[Job], float],
        holds: Sequence[HeldTime],
        sheltered: Collection[str],
    ) -> None:
        self.steps: list[PlannedSteps[Job]] = []  # in the order in which they would run
        self.slack_ms: dict[JobState[Job], float] = {}  # each job's slack when it was placed
        self.late: list[JobState[Job]] = []  # the jobs whose slack is negative
        self.far_back: list[JobState[Job]] = []  # those that are booked by an estimate, and so are in no step
        self.last_due_ms = -math.inf
        self.work_ms = 0.0  # of all the steps
        self.booked_ms: dict[str, float] = defaultdict(float)  # what each share's jobs add to that
        self.caution, self.holds, self._sheltered = caution, holds, sheltered
        self.now_ms, self._rates, self._spent_ms = now_ms, rates, spent_ms
        self._gap_ms, self._scale = outlook.gap_ms / caution.slowdown, caution.slowdown / (1 - BEST_EFFORT_SHARE)
        self.job_ms = outlook.job_ms / outlook.likely  # the engine's time for a job in a step, with the same caution
        self.pacing: Pacing[Job] = Pacing(rates, self._gap_ms, self.job_ms)
        self._longest: dict[Queue, int] = defaultdict(int)  # the most steps of a job that is far back
        self._sheltered_steps = 0  # this many steps at the front take no job that has time to wait
        self._delay_ms = 0.0

    def delay_until(self, start_ms: float) -> None:
        """Supposes that none of the agenda is done before `start_ms`, so that more jobs can safely be added later."""
        self._delay_ms = (start_ms - self.now_ms) / self._scale

    def add(self, due_ms: float, entry: JobState[Job]) -> None:
        """Jobs must come earliest deadline first."""
        steps, left_ms = self.steps, due_ms - self.now_ms
        if plan := entry.plan:  # each share has booked its own part of a step that has begun
            rest_ms = steps[self.add_rest_of(plan)].step_ms
            self.booked_ms[entry.share] += rest_ms * plan.turns[entry.job] / plan.work[1]
        before_ms = self.work_ms
        if left_ms <= NEAR_MS:
            last = self._place(entry, 0)
            if self._sheltered_steps or entry.share in self._sheltered:
                self._sheltered_steps = len(steps)
        elif len(self.slack_ms) < NEAR_JOBS or entry.plan or entry.pacing:
            last = self._place(entry, self._sheltered_steps)
        else:
            last = self._estimate(entry)
            self.far_back.append(entry)
        self.booked_ms[entry.share] += self.work_ms - before_ms
        limit_ms = usable_ms = (left_ms - self._guard_ms(entry)) / self._scale
        if self.holds or self.pacing.load:
            limit_ms -= self.pacing.until(left_ms) + self._held_ms(usable_ms, left_ms)
        if limit_ms < steps[last].limit_ms and (self.caution.keeps_paces or not entry.pacing):
            steps[last].limit_ms = limit_ms
        end_ms = self._delay_ms + self.work_ms
        for later in steps[last + 1 :]:
            end_ms -= later.count * later.step_ms
        self.slack_ms[entry], self.last_due_ms = (limit_ms - end_ms) * self._scale, max(due_ms, self.last_due_ms)
        if limit_ms < end_ms:
            self.late.append(entry)
        self.pacing.add(entry, left_ms)

    @property
    def spare_ms(self) -> float:
        """How long the device could do something else first."""
        return self._room()[0] * self._scale if self.steps else math.inf

    @property
    def length_ms(self) -> float:
        return self.work_ms * self._scale

    @property
    def pace_load(self) -> float:
        """Above 1, the paces cannot all be kept."""
        held = sum(max(hold.part - self.pacing.load_of[hold.share] * self._scale, 0) for hold in self.holds)
        return self.pacing.load * self._scale / (1 - held)

    def add_rest_of(self, plan: StepPlan[Job]) -> int:
        """Puts what is left of a step that has begun at the end, unless it has its place already."""
        for index, planned in enumerate(self.steps):
            if planned.plan is plan:
                return index
        whole_ms = self._rates[plan.queue].of(plan.work)
        # A repeat counts in full. If the queue can pause, a pause would drop the repeat that is under way. If it
        # cannot, one may have begun just now.
        starts_afresh = self._repeated(plan) if plan.queue.can_pause else plan.repeats
        spent_ms = 0 if starts_afresh else self._spent_ms[plan]
        rest_ms = max(whole_ms - spent_ms / self.caution.slowdown, whole_ms / 10) + self._gap_ms
        self.steps.append(PlannedSteps(plan.queue, 1, rest_ms, plan))
        self.work_ms += rest_ms
        return len(self.steps) - 1

    def _repeated(self, plan: StepPlan[Job]) -> int:
        """How many whole steps a running plan has surely done, beside the one that it is in."""
        step_ms = self._rates[plan.queue].of(plan.work) * self.caution.slowdown
        return min(int(self._spent_ms[plan] / step_ms), plan.repeats)

    def empty_step_ms(self, queue: Queue) -> float:
        return self._rates[queue].step_ms + self._gap_ms

    def _held_ms(self, usable_ms: float, left_ms: float) -> float:
        held_ms = 0.0
        for hold in self.holds:
            had_ms = self.booked_ms[hold.share] + self.pacing.load_of[hold.share] * left_ms
            held_ms += max(hold.within(usable_ms, hold.budget_ms / self._scale) - had_ms, 0)
        return held_ms

    def _guard_ms(self, entry: JobState[Job]) -> float:
        promise = entry.promise
        assert promise
        budget_ms = promise.pace_ms if entry.pacing or promise.due_ms is None else promise.due_ms - promise.arrived_ms
        return self.caution.guard_ms(budget_ms or 0)

    def _room(self) -> list[float]:
        """For each entry of `steps`, how much longer it could take before some job is late."""
        room, least_ms, end_ms = [], math.inf, self._delay_ms + self.work_ms
        for planned in reversed(self.steps):
            if planned.limit_ms - end_ms < least_ms:
                least_ms = planned.limit_ms - end_ms
            room.append(least_ms)
            end_ms -= planned.count * planned.step_ms
        return room[::-1]

    def _place(self, entry: JobState[Job], start: int) -> int:
        """Places all of a job's work, with its rows in no step before `start`. Returns the index of its last steps."""
        demand, index = entry.demand, self.add_rest_of(entry.plan) if entry.plan else -1
        for plan in self._spent_ms:
            if plan.queue.foreign and plan.queue in demand.encoder_queues:  # no step can overtake a begun one there
                self.add_rest_of(plan)
        if encoder_task := demand.encoder_task:
            index = index if entry.plan else self._place_turn(entry, encoder_task)
            index = self._book(encoder_task, encoder_task.count - 1, index)
        done = 0
        if entry.plan and entry.plan.queue is entry.queue and not encoder_task:
            done = min(entry.plan.turns[entry.job], demand.rows)  # any more are draft tokens, which may be wrong
            done += entry.plan.repeats and self._repeated(entry.plan)
        index = self._place_rows(entry, demand.length - demand.rows + done, max(index + 1, start))
        for encoder_task in demand.later:
            index = self._book(encoder_task, encoder_task.count, index)
        return index

    def _estimate(self, entry: JobState[Job]) -> int:
        """Books a job that is far back as one block of time. That covers its own rows, a part of each step that it can
        share with jobs as long as itself, and the whole of any further step."""
        demand, queue, rates, index = entry.demand, entry.queue, self._rates[entry.queue], len(self.steps) - 1
        for encoder_task in demand.encoder_tasks:
            index = self._book(encoder_task, encoder_task.count, index)
        if (steps := entry.due_length - demand.length) <= 0 or not demand.rows:
            return index
        shared = min(steps, self._longest[queue])
        self._longest[queue] = max(steps, self._longest[queue])
        outputs = demand.rows if demand.dense else 1
        weight_reads = steps - shared + shared / min(_FAR_BATCH, queue.max_outputs)
        cost_ms = rates.turn_ms(demand.rows, demand.length, outputs)
        cuts = 2 * cost_ms / rates.longest_ms()  # a step that is cut to a bucket may be only half as long as it could
        weight_reads += max(demand.rows / queue.max_rows, (outputs - 1) / queue.max_outputs, cuts)
        cost_ms += weight_reads * self.empty_step_ms(queue)
        cost_ms += (steps - 1) * rates.turn_ms(1, demand.length + steps / 2, 1) + steps * self.job_ms
        self.steps.append(PlannedSteps(queue, 1, cost_ms, rows=queue.max_rows))
        self.work_ms += cost_ms
        return len(self.steps) - 1

    def _place_turn(self, entry: JobState[Job], encoder_task: EncoderTask) -> int:
        """Piggybacks an encoder task on the first step that has room for it, or else gives it a new step."""
        queue = encoder_task.queue
        room, longest_ms = self._room(), self._rates[queue].longest_ms()
        most_rows = min(queue.max_rows, queue.joined_rows) - encoder_task.rows
        for index, planned in enumerate(self.steps):
            if planned.queue is queue and not planned.plan and planned.rows <= most_rows:
                added_ms = self._turn_ms(encoder_task, planned.rows)
                if added_ms <= room[index] and planned.without_jobs_ms(self.job_ms) + added_ms <= longest_ms:
                    planned.add(entry.job, encoder_task.rows, 1, added_ms)
                    self.work_ms += added_ms
                    return index
        self.steps.append(PlannedSteps(queue, 1, self.empty_step_ms(queue)))
        self.steps[-1].add(entry.job, encoder_task.rows, 1, self._turn_ms(encoder_task))
        self.work_ms += self.steps[-1].step_ms
        return len(self.steps) - 1

    def _book(self, encoder_task: EncoderTask, count: int, last: int) -> int:
        """Adds steps at the end that count as full, so that nothing is piggybacked on them."""
        if not count:
            return last
        step_ms = self.empty_step_ms(queue := encoder_task.queue) + self._turn_ms(encoder_task)
        self.steps.append(PlannedSteps(queue, count, step_ms, rows=queue.max_rows))
        self.work_ms += count * step_ms
        return len(self.steps) - 1

    def _turn_ms(self, encoder_task: EncoderTask, beside: int = 0) -> float:
        """What it adds to a step, on the device and in the engine."""
        return self._rates[encoder_task.queue].encoder_ms(encoder_task, beside) + self.job_ms

    def _place_rows(self, entry: JobState[Job], position: int, index: int) -> int:
        """Places a job's rows from `position` on, in the steps from `index` on. Returns the index of its last steps."""
        queue, steps = entry.queue, self.steps
        room, used_ms = self._room() if position < entry.due_length - 1 else [], 0.0
        while position < entry.due_length - 1:
            if index == len(steps):
                steps.append(PlannedSteps(queue, 2**31, self.empty_step_ms(queue)))
                room.append(math.inf)
            planned = steps[index]
            if planned.queue is queue and not planned.plan:
                count, rows, outputs, added_ms = self._fit(entry, position, planned, room[index] - used_ms)
                if count:
                    self.work_ms += count * (added_ms + (0 if planned.turns else planned.step_ms))
                    self._shorten(index, count, room)
                    planned.add(entry.job, rows, outputs, added_ms)
                    position, used_ms = position + count * rows, used_ms + count * added_ms
            index += 1
        return index - 1

    def _fit(
        self, entry: JobState[Job], position: int, planned: PlannedSteps[Job], room_ms: float
    ) -> tuple[int, int, int, float]:
        """How a job can join planned steps: how many of them, and the rows, outputs and time that it adds to each."""
        queue, rates, demand = entry.queue, self._rates[entry.queue], entry.demand
        free_outputs = queue.max_outputs - planned.outputs
        if not free_outputs or planned.rows == queue.max_rows or room_ms <= 0:
            return 0, 0, 0, 0
        if position >= demand.length - 1:  # one row a step from here on
            count = min(planned.count, entry.due_length - 1 - position)
            added_ms = rates.turn_ms(1, position + (count + 1) / 2, 1, planned.rows) + self.job_ms
            return int(min(count, room_ms / added_ms)), 1, 1, added_ms
        is_limited = planned.rows and self.caution.keeps_steps_short
        most_rows = min(queue.max_rows, 2 * rates.usual_chunk) if is_limited else queue.max_rows
        rows = min(demand.length - position, most_rows - planned.rows, free_outputs if demand.dense else most_rows)
        if (least := demand.least(position)) > 1:  # these rows must be in one step, however long that makes it
            rows = least if least <= queue.max_rows - planned.rows else 0
        else:
            room_ms = min(room_ms, rates.longest_ms(position) + self._gap_ms - planned.without_jobs_ms(self.job_ms))
        fitted = fit_rows(rates, entry, position, rows, planned.rows, room_ms, self.job_ms)
        return (1, *fitted) if fitted[0] else (0, 0, 0, 0)

    def _shorten(self, index: int, count: int, room: list[float]) -> None:
        """Splits planned steps after `count` of them. The rest is dropped if no job is in it."""
        planned = self.steps[index]
        if count < planned.count and planned.turns:
            rest = PlannedSteps(planned.queue, planned.count - count, planned.step_ms, None, dict(planned.turns))
            rest.rows, rest.outputs, rest.limit_ms = planned.rows, planned.outputs, planned.limit_ms
            self.steps.insert(index + 1, rest)
            room.insert(index + 1, room[index])
            planned.limit_ms = math.inf
        planned.count = count


def fit_rows(
    rates: Rates, entry: JobState[Job], position: int, rows: int, beside: int, room_ms: float, job_ms: float
) -> tuple[int, int, float]:
    """Takes up to `rows` of a job's rows from `position` on, so that they add at most `room_ms` to a step that has
    `beside` rows. Returns the rows, their outputs and their time. A cut fills a bucket if it can, since rows cost least
    there.

    Every chunk counts as an output, since a hit in the prefix cache may move it to the job's last row.
    """
    while (rows := entry.demand.cut(position, rows) if entry.demand.uncut else rows) > 0:
        outputs = rows if entry.demand.dense else int(position + rows == entry.demand.length)
        if (added_ms := rates.turn_ms(rows, position + rows, outputs, beside) + job_ms) <= room_ms:
            return rows, max(outputs, 1), added_ms
        rows = rates.rows_to_bucket(beside, rows - 1) or min(rows - 1, int(rows * room_ms / added_ms))
    return 0, 0, 0.0
