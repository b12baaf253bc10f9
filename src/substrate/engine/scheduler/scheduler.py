"""The one owner of the device, as a state machine that is told the time.

A job with a promise is accepted only if an agenda exists in which it, and every job that it could delay, is on time.
Each step is the first of an agenda laid out afresh. Jobs without a deadline are piggybacked where there is slack, get
the device when nothing is due, and are owed a twentieth of it whatever is due. Where steps cannot pause, they
get only the rows that fit in that time, and save it up until some do.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import Generic

from substrate.core.shares import SERVER_SHARE, Allotments, has_room
from substrate.core.traces import Estimate
from substrate.engine.scheduler import best_effort, memory
from substrate.engine.scheduler.admission import Admission, StandingRefusal
from substrate.engine.scheduler.agenda import BEST_EFFORT_SHARE, Agenda, HeldTime, PlannedSteps
from substrate.engine.scheduler.costs import estimate_alone, work_of
from substrate.engine.scheduler.curves import RatesByQueue
from substrate.engine.scheduler.jobs import Demand, Job, JobState, Promise, Queue, StepPlan, Verdict
from substrate.engine.scheduler.planner import Planner
from substrate.engine.scheduler.reservations import Reservation, Reservations
from substrate.engine.scheduler.shares import Shares
from substrate.engine.scheduler.slowdown import Slowdown
from substrate.engine.scheduler.speculation import plan_step

MAX_BEST_EFFORT = 1024  # jobs of one share
_MAX_PAUSED = 8  # steps of one queue, since each holds its scratch memory

_LEAST_SLICE_MS = 2.0  # best-effort work is not started for less
_LEAD_MS = 60.0  # a paced stream must be this far ahead before best-effort work may go first
_FRESH_MS = 20.0  # an agenda's view of the device's speed holds for this long
# This many promises that are younger than this, and than half a budget, begin a surge.
_SURGE_JOBS, _SURGE_MS = 4, 150.0
_FROZEN_MS = 100.0  # if a run ends this much later than expected, the machine was frozen meanwhile

Asked = Mapping[Job, tuple[Demand, Promise | None]]


class Scheduler(Generic[Job]):
    def __init__(self, allotments: Allotments) -> None:
        self.pause_at_ms = math.inf  # when `should_pause` becomes true
        self.should_stop_repeating = False  # the running plan should end with the step that it is in
        self._entries: dict[Job, JobState[Job]] = {}  # oldest first
        self._rates = RatesByQueue()
        self._slowdown = Slowdown()
        self._running: StepPlan[Job] | None = None
        self._started_ms = 0.0
        self._paused: list[StepPlan[Job]] = []
        self._turns = best_effort.QueueTurns()
        self._shares = Shares(allotments)
        self._reservations = Reservations(self._shares)
        self._rows_served = 0
        self._owed_ms = 0.0  # the time that is owed to best-effort work
        self._freed_jobs: list[Job] = []
        self._abandoned: list[StepPlan[Job]] = []
        # These two save admission from laying out an agenda. They are valid until a run starts or stops, or a job
        # leaves.
        self._agenda: Agenda[Job] | None = None  # of the last acceptance
        self._refused: dict[tuple[str, Queue], StandingRefusal] = {}

    def admit(
        self, now_ms: float, queue: Queue, jobs: Asked[Job], share: str = SERVER_SHARE, is_live: bool = False
    ) -> Verdict:
        """Takes all of a request's jobs, or none."""
        entries = self._entries_for(queue, jobs, share)
        if (standing := self._refused.get((share, queue))) and standing.covers(now_ms, entries):
            return standing.at(now_ms)
        verdict, pause_at_ms, in_the_way = self._consider(now_ms, entries)
        if verdict.refusal:
            self._agenda = None  # the refused jobs may have been added to it
            standing = StandingRefusal.of(now_ms, entries, verdict, len(self._entries))
            if not standing or self.needs_probe(now_ms):
                return verdict
            self._refused[share, queue] = standing
            return standing.at(now_ms)
        for plan in in_the_way:
            self._drop(plan)
        for entry in entries:
            self._entries[entry.job], entry.is_live = entry, is_live
        self.pause_at_ms, self.should_stop_repeating = min(self.pause_at_ms, pause_at_ms), True
        return verdict

    def foresee(self, now_ms: float, queue: Queue, jobs: Asked[Job], share: str = SERVER_SHARE) -> Verdict:
        """What `admit` would say."""
        verdict, self._agenda = self._consider(now_ms, self._entries_for(queue, jobs, share))[0], None
        return verdict

    def reserve(
        self, now_ms: float, queue: Queue, jobs: Asked[Job], share: str, holder: Hashable, every_ms: float
    ) -> Verdict:
        """Sets time aside for a request like this one every so often, until `unreserve`."""
        entries = self._entries_for(queue, jobs, share)
        promise, outlook = entries[0].promise, self._planner(now_ms).outlook
        assert promise and promise.due_ms is not None
        others = [HeldTime(other, part) for other, part in self._shares.allotments.reserved.items() if other != share]
        verdict, alone = Planner[Job](now_ms, self._rates, outlook, {}).weigh([], entries, others)
        if verdict.refusal:
            return verdict
        times_ms = alone.work_ms, alone.length_ms, promise.due_ms - now_ms, every_ms
        wanted = Reservation(share, queue, *times_ms, entries[0].demand.all_rows)
        return Verdict(self._reservations.add(now_ms, holder, wanted))

    def unreserve(self, holder: Hashable) -> None:
        self._reservations.remove(holder)

    def cancel(self, job: Job) -> None:
        """The job is freed at once, or when the step that it is in has stopped."""
        entry = self._entries[job]
        entry.cancelled, entry.promise, entry.due_ms = True, None, None
        self.should_stop_repeating |= entry.plan is self._running
        self._agenda, self._refused = None, {}
        if not entry.plan:
            self._remove(entry)
        elif all(member.cancelled for member in self._members(entry.plan)):
            self._drop(entry.plan)

    def hold(self, job: Job, held: bool) -> None:
        """A held job gets no rows. Unless it has a promise, it is the first to lose its pages."""
        self.should_stop_repeating |= self._entries[job].held != held
        self._entries[job].held, self._agenda = held, None

    def next_step(self, now_ms: float) -> StepPlan[Job] | None:
        """Chooses the step to run now, which may be a paused one. The caller reports back with `paused` or
        `finished`."""
        if not self._entries:
            self._owed_ms = 0.0
            self._shares.whose_turn(set())
            return None
        ready = self._give_pages()
        agenda, lost = self._planner(now_ms).choose(self._promised())
        first = agenda.steps[0] if agenda.steps else None
        resumable = {p.queue: p for p in self._paused if not any(planned.plan is p for planned in agenda.steps)}
        queues = self._in_turn(ready, resumable, agenda, lost)

        # Best-effort work's turn goes to the queue that has had least: to its paused step, or to a new one.
        queue = self._turns.next(queues)
        slice_ms = self._slice_ms(now_ms, agenda, queue)
        self._owed_ms = self._owed_ms if queue else 0.0
        can_piggyback = first and first.queue is queue and not first.plan and queue not in resumable
        has_turn = slice_ms >= _LEAST_SLICE_MS and not (can_piggyback and self._owed_ms < _LEAST_SLICE_MS)
        if queue and has_turn and (plan := resumable.get(queue) or self._in_slice(queue, ready, agenda, slice_ms)):
            slice_ms = min(slice_ms, best_effort.TURN_MS) if len(ready.keys() | resumable.keys()) > 1 else slice_ms
            return self._start(now_ms, self._repeat(plan, agenda, slice_ms), slice_ms)
        if not first:
            return None
        plan = first.plan or self._with_piggybacked(first, ready[first.queue], agenda, slice_ms)
        steps = first.count if len(plan.turns) == len(first.turns) else 1
        return self._start(now_ms, self._repeat(plan, agenda, agenda.spare_ms / 4, steps))

    def should_pause(self, now_ms: float) -> bool:
        return self._running is not None and now_ms >= self.pause_at_ms

    def paused(self, now_ms: float, as_planned: bool = True, device_ms: float | None = None) -> None:
        """`device_ms` is the time of this run on the device's own clock. The rest of it was the engine's."""
        plan = self._stop(now_ms, device_ms)
        plan.as_planned, plan.repeats = as_planned, 0
        self._paused.append(plan)
        if plan.dropped:
            # If every step misses its deadline and is dropped, only this shows how slow the device is.
            if (rates := self._rates[plan.queue]).gauges_device and as_planned and plan.was_timed_well:
                self._slowdown.learn_unfinished(now_ms, plan.spent_ms, rates.of(plan.work))
            self._abandon(plan)

    def finished(
        self,
        now_ms: float,
        demands: Mapping[Job, Demand | None],
        as_planned: bool = True,
        device_ms: float | None = None,
        steps: int = 1,
    ) -> None:
        """The running plan has done `steps` whole steps. `demands` has what each of its jobs wants next, or None for a
        job that has ended. A run is not `as_planned` if it found rows in a cache or was paused in a repeat, and then no
        costs are learned from it."""
        plan = self._stop(now_ms, device_ms)
        rates, likely = self._rates[plan.queue], self._slowdown.outlook(now_ms).likely
        if as_planned and plan.was_timed_well and plan.spent_ms > 0:
            if rates.gauges_device:
                self._slowdown.learn(now_ms, plan.spent_ms, steps * rates.of(plan.work))
            rates.learn(plan.work, plan.spent_ms / steps / likely)
        self._rows_served += steps * sum(plan.turns.values())
        for entry in self._members(plan):
            entry.plan = None
            if entry.cancelled or not (demand := demands[entry.job]):
                self._remove(entry)
            else:
                entry.demand = demand
                entry.after_step(now_ms)

    def take_freed(self) -> tuple[list[Job], list[StepPlan[Job]]]:
        """Jobs whose pages must be freed before another step is made, and paused steps that will never resume."""
        freed = self._freed_jobs, self._abandoned
        self._freed_jobs, self._abandoned = [], []
        return freed

    def calibrate(self, queue: Queue) -> None:
        """Sets a queue's costs from the steps that it has run so far."""
        self._rates[queue].calibrate()
        queue.task_rows = self._rates[queue].task_rows()

    def forget(self, queue: Queue) -> None:
        """Drops what was learned of a queue that will get no more jobs."""
        self._rates.pop(queue, None)
        self._turns.forget(queue)

    def step_ms(self, now_ms: float, queue: Queue) -> float:
        """The time that a step of one short prompt would take just now."""
        work = work_of([(Demand(32, 32), min(32, queue.max_rows))], queue.windows)
        return self._rates[queue].of(work) * self._slowdown.outlook(now_ms).likely

    def estimate(self, now_ms: float, queue: Queue, jobs: Asked[Job]) -> Estimate:
        return estimate_alone(queue, jobs.values(), self._rates, self._slowdown.outlook(now_ms))

    def needs_probe(self, now_ms: float) -> bool:
        """Whether it is judging by old measurements, with nothing running to renew them."""
        return not self._running and not self._entries and now_ms - self._slowdown.measured_ms > 100

    def _entries_for(self, queue: Queue, jobs: Asked[Job], share: str) -> list[JobState[Job]]:
        entries = [JobState(job, queue, d, self._rows_served + d.all_rows, p, share) for job, (d, p) in jobs.items()]
        for entry in entries:
            if promise := entry.promise:
                entry.due_ms, entry.promised_pages = promise.due_ms, queue.pages_for(max(promise.final_length, 0))
                entry.due_length = entry.demand.length + (entry.demand.expects or promise.outputs)
        return entries

    def _consider(self, now_ms: float, newcomers: list[JobState[Job]]) -> tuple[Verdict, float, list[StepPlan[Job]]]:
        """Weighs the newcomers, and also returns the steps to drop for them. They wait for a best-effort step in a
        foreign queue if they have the time. If not, that step must be dropped, since nothing can overtake it."""
        verdict, pause_at_ms = self._weigh(now_ms, newcomers)
        if verdict.refusal != "time":
            return verdict, pause_at_ms, []
        queues = {queue for entry in newcomers for queue in entry.demand.encoder_queues if queue.foreign}
        begun = (plan for plan in (self._running, *self._paused) if plan and plan.queue in queues)
        in_the_way = [plan for plan in begun if not any(entry.promise for entry in self._members(plan))]
        if in_the_way:
            self._agenda = None
            return *self._weigh(now_ms, newcomers, in_the_way), in_the_way
        return verdict, pause_at_ms, []

    def _weigh(
        self, now_ms: float, newcomers: list[JobState[Job]], without: Collection[StepPlan[Job]] = ()
    ) -> tuple[Verdict, float]:
        """Returns the verdict, and when the running step should pause for the newcomers."""
        if not newcomers[0].promise:
            waiting = [entry.share for entry in self._entries.values() if not entry.promise]
            fits = has_room(waiting.count(newcomers[0].share), len(waiting), len(newcomers), MAX_BEST_EFFORT)
            return Verdict(None if fits else "queue"), self._end_of_turn(now_ms, newcomers[0].next_queue)
        planner, due_ms = self._planner(now_ms, without), newcomers[0].due_ms
        running = self._running if self._running in planner.spent_ms else None
        can_pause, idle, promised = not running or self._can_pause(running.queue), not self._entries, self._promised()
        surge = self._surge_slowdown(now_ms, newcomers[0], promised)
        planner.outlook.high, last = max(planner.outlook.high, surge), self._agenda
        last = last if last and now_ms - last.now_ms < _FRESH_MS and last.caution.slowdown > 0.97 * surge else None
        held = self._reservations.holds(now_ms, newcomers[0], promised)
        admission = Admission(planner, self._shares, promised, self._owed_ms, running, can_pause, idle, last, held)
        verdict, agenda = admission.weigh(newcomers)
        self._agenda = agenda
        if verdict.refusal or not agenda:
            return verdict, math.inf
        if due_ms is None:
            return verdict, self._end_of_turn(now_ms, newcomers[0].next_queue)
        if not running or agenda.steps[0].plan is running:
            return verdict, math.inf
        # A step that is nearly over may end, so that its jobs can share the next.
        grace_ms = min(agenda.spare_ms, (due_ms - now_ms) / 10)
        rest_ms = self._rates[running.queue].of(running.work) * planner.outlook.high
        rest_ms -= 0 if running.repeats else planner.spent_ms[running]
        return verdict, now_ms + (grace_ms if rest_ms < grace_ms else 0)

    def _can_pause(self, queue: Queue) -> bool:
        return queue.can_pause and [plan.queue for plan in self._paused].count(queue) < _MAX_PAUSED

    def _surge_slowdown(self, now_ms: float, newcomer: JobState[Job], promised: list[JobState[Job]]) -> float:
        """The least slowdown to plan for if all the promises came just now, or else 0. A queue that cannot pause is on
        a GPU, which a busy front end does not slow down."""
        if len(promised) < _SURGE_JOBS or newcomer.due_ms is None or not newcomer.queue.can_pause:
            return 0.0
        arrivals_ms = [entry.promise.arrived_ms for entry in promised[: _SURGE_JOBS + 2] if entry.promise]
        is_surge = now_ms - arrivals_ms[0] < min((newcomer.due_ms - now_ms) / 2, _SURGE_MS)
        return self._slowdown.in_surge(arrivals_ms) if is_surge else 0.0

    def _repeat(self, plan: StepPlan[Job], agenda: Agenda[Job], free_ms: float, steps: int = 1) -> StepPlan[Job]:
        """Lets the device repeat a step of decoding: the `steps` times that the agenda has it, or as often as fits in
        `free_ms`. While any other job waits, the run lasts at most one turn."""
        members = self._members(plan)
        most = members[0].demand.repeats and min(x.demand.repeats * (x.demand.rows == 1) for x in members)
        if most and members[0].queue is plan.queue and plan.work[1] == len(members) and plan not in self._paused:
            step_ms = self._rates[plan.queue].of(plan.work) * agenda.caution.slowdown
            others_wait = any(entry.plan is not plan and not entry.held for entry in self._entries.values())
            run_ms = min(max(steps * step_ms, free_ms), best_effort.TURN_MS if others_wait else math.inf)
            repeats = max(int(min((run_ms + 1e-6) / step_ms - 1, most)), 0)
            plan.repeats = memory.give_pages_ahead(members, repeats, self._entries.values())
        return plan

    def _end_of_turn(self, now_ms: float, queue: Queue) -> float:
        """When the running step should give way to best-effort work in `queue`."""
        plan = self._running
        yields = plan and plan.queue is not queue and all(entry.due_ms is None for entry in self._members(plan))
        return (now_ms if plan.repeats else self._started_ms) + best_effort.TURN_MS if plan and yields else math.inf

    def _give_pages(self) -> dict[Queue, list[JobState[Job]]]:
        """Returns the jobs without a deadline that can run, by the queue of their next step."""
        holders: dict[Queue, list[JobState[Job]]] = defaultdict(list)
        ready: dict[Queue, list[JobState[Job]]] = defaultdict(list)
        places: dict[tuple[Queue, str], int] = defaultdict(int)
        for entry in self._entries.values():
            if not (entry.pages or entry.promise or entry.plan or entry.held):
                places[entry.queue, entry.share] += 1
                if places[entry.queue, entry.share] > entry.queue.max_outputs:  # it cannot be in the next step
                    continue
            holders[entry.queue].append(entry)
        allotments = self._shares.allotments
        for queue, entries in holders.items():
            for entry in memory.give_pages(queue, memory.in_fair_order(queue, entries, allotments), self._evict):
                ready[entry.next_queue].append(entry)
        return ready

    def _in_turn(
        self,
        ready: dict[Queue, list[JobState[Job]]],
        resumable: Mapping[Queue, StepPlan[Job]],
        agenda: Agenda[Job],
        lost: list[JobState[Job]],
    ) -> list[Queue]:
        """Leaves in `ready` the jobs of the shares whose turn it is. Returns the queues that could have the turn."""
        if not (ready or resumable or lost):
            self._shares.whose_turn(set())
            return []
        paused = {queue: {entry.share for entry in self._members(plan)} for queue, plan in resumable.items()}
        waiting = {entry.share for entries in ready.values() for entry in entries}.union(*paused.values())
        shares = self._shares.whose_turn(waiting)
        for queue, entries in ready.items():
            ready[queue] = [entry for entry in entries if entry.share in shares]
        # A job that will probably be late still runs, in case the device is faster, but never instead of a promise.
        for entry in lost:
            ready[entry.next_queue] += [] if entry.plan else [entry]
        slack_only = set(lost if agenda.steps else ())
        # No step can overtake a begun one in a foreign queue, so none is begun there while a promise needs it.
        needed = {planned.queue for planned in agenda.steps if planned.queue.foreign} - resumable.keys()
        begun = [queue for queue, plan in resumable.items() if not slack_only.issuperset(self._members(plan))]
        fresh = [queue for queue, entries in ready.items() if not (slack_only.issuperset(entries) or queue in needed)]
        return fresh + [queue for queue in begun if not paused[queue].isdisjoint(shares)]

    def _in_slice(
        self, queue: Queue, ready: dict[Queue, list[JobState[Job]]], agenda: Agenda[Job], slice_ms: float
    ) -> StepPlan[Job] | None:
        """Plans a best-effort step for a slice of time, if any rows fit. Where steps can pause, it is paused when the
        slice is over. Elsewhere it is cut so that it ends by then."""
        rates, limit_ms = self._rates[queue], slice_ms / agenda.caution.slowdown
        room_ms = math.inf if queue.can_pause else limit_ms - agenda.empty_step_ms(queue)
        turns = best_effort.fill(PlannedSteps(queue, 1, 0), ready[queue], rates, room_ms, agenda.job_ms)
        return self._plan(queue, turns, limit_ms) if turns else None

    def _with_piggybacked(
        self, step: PlannedSteps[Job], ready: list[JobState[Job]], agenda: Agenda[Job], slice_ms: float
    ) -> StepPlan[Job]:
        """Plans a promised step, with best-effort jobs piggybacked on it. They get little of the slack, since promises
        that are still to come would lose it.

        With buckets, a step has far more cheap rows than an agenda has time to lay out. So there the promises that are
        far back are piggybacked too.
        """
        far_back = [entry for entry in agenda.far_back if entry.next_queue is step.queue] if step.queue.buckets else []
        rates, slowdown, spare_ms = self._rates[step.queue], agenda.caution.slowdown, agenda.spare_ms
        ready, most_ms = ready + far_back, rates.step_ms + len(far_back) * agenda.job_ms
        room_ms = max(min(spare_ms / 4 / slowdown, most_ms), min(slice_ms, spare_ms) / slowdown)
        turns = best_effort.fill(step, ready, rates, room_ms, agenda.job_ms) if ready else step.turns
        return self._plan(step.queue, turns, step.step_ms + room_ms)

    def _slice_ms(self, now_ms: float, agenda: Agenda[Job], queue: Queue | None) -> float:
        """How long best-effort work in `queue` may have the device to itself."""
        if not agenda.steps:
            return math.inf
        soonest = next(iter(agenda.slack_ms))
        assert soonest.due_ms is not None
        spare_ms = agenda.spare_ms
        if all(entry.pacing for entry in agenda.slack_ms) and min(spare_ms, soonest.due_ms - now_ms) > _LEAD_MS:
            return spare_ms - _LEAD_MS / 2
        if self._shares.is_ahead(now_ms, soonest.share):  # the share's promises wait as long as they safely can
            last_ms = max(entry.due_ms or 0 for entry in agenda.slack_ms) - now_ms
            if spare_ms > _LEAD_MS + last_ms * max(sum(self._shares.allotments.reserved.values()), 0.25):
                return spare_ms - _LEAD_MS if queue and not queue.can_pause else best_effort.TURN_MS
        return min(self._owed_ms, spare_ms + (soonest.due_ms - now_ms) * BEST_EFFORT_SHARE)

    def _promised(self) -> list[JobState[Job]]:
        return [entry for entry in self._entries.values() if entry.promise]

    def _planner(self, now_ms: float, without: Collection[StepPlan[Job]] = ()) -> Planner[Job]:
        spent_ms, running_ms, predicted_ms = {plan: plan.spent_ms for plan in self._paused}, 0.0, 0.0
        if plan := self._running:
            spent_ms[plan] = plan.spent_ms + now_ms - self._started_ms
            if (rates := self._rates[plan.queue]).gauges_device and plan.was_timed_well:
                running_ms, predicted_ms = spent_ms[plan], rates.of(plan.work) * (1 + plan.repeats)
        spent_ms = {x: ms for x, ms in spent_ms.items() if not ((x.dropped or x in without) and x.queue.can_pause)}
        outlook = self._slowdown.outlook(now_ms, running_ms, predicted_ms)
        return Planner(now_ms, self._rates, outlook, spent_ms, self._shares.within_reservation(now_ms))

    def _plan(self, queue: Queue, turns: dict[Job, int], limit_ms: float) -> StepPlan[Job]:
        """Draft tokens may make it as long as `limit_ms`."""
        by_entry = {self._entries[job]: rows for job, rows in turns.items()}
        plan = plan_step(queue, by_entry, self._rates, limit_ms)
        for entry in self._members(plan):
            entry.plan = plan
        return plan

    def _start(self, now_ms: float, plan: StepPlan[Job], slice_ms: float = math.inf) -> StepPlan[Job]:
        if plan in self._paused:
            self._paused.remove(plan)
        plan.short_runs += slice_ms < best_effort.TURN_MS / 2
        self._running, self._started_ms, self.pause_at_ms = plan, now_ms, now_ms + slice_ms
        self.should_stop_repeating, self._agenda, self._refused = False, None, {}
        return plan

    def _stop(self, now_ms: float, device_ms: float | None) -> StepPlan[Job]:
        """Ends the present run, and charges its time to shares and queues."""
        plan, ran_ms = self._running, now_ms - self._started_ms
        assert plan
        self._running, self.pause_at_ms, self._agenda, self._refused = None, math.inf, None, {}
        plan.spent_ms += ran_ms if device_ms is None else device_ms
        if device_ms is not None:
            self._slowdown.learn_gap(ran_ms - device_ms, len(plan.turns))
        if (rates := self._rates[plan.queue]).gauges_device and ran_ms > _FROZEN_MS:  # no share is charged for a freeze
            expected_ms = rates.of(plan.work) * (1 + plan.repeats) * self._slowdown.outlook(now_ms).high
            ran_ms = min(ran_ms, _FROZEN_MS + 2 * expected_ms)
        spent_ms: dict[str, float] = defaultdict(float)
        on_promises_ms: dict[str, float] = defaultdict(float)
        for entry in self._members(plan):
            spent_ms[entry.share] += (ms := ran_ms * plan.turns[entry.job] / plan.work[1])
            on_promises_ms[entry.share] += 0 if entry.due_ms is None else ms
        self._shares.charge(now_ms, spent_ms, on_promises_ms)
        best_effort_ms = max(ran_ms - sum(on_promises_ms.values()), 0)
        # A run was longer than this only if no other queue was waiting, so it is charged no more.
        turn_ms = 2 * best_effort.TURN_MS + (0 if plan.queue.can_pause else rates.of(plan.work))
        for queue in {plan.queue, entry.next_queue}:  # a draft is also part of the turn of the queue that it drafts for
            self._turns.charge(queue, min(best_effort_ms, turn_ms), entry.is_live)
        self._owed_ms = max(self._owed_ms + ran_ms * BEST_EFFORT_SHARE - best_effort_ms, 0)
        return plan

    def _members(self, plan: StepPlan[Job]) -> list[JobState[Job]]:
        return [self._entries[job] for job in plan.turns]

    def _drop(self, plan: StepPlan[Job]) -> None:
        plan.dropped, self._agenda = True, None
        if plan is self._running:
            self.pause_at_ms = -math.inf
        else:
            self._abandon(plan)

    def _abandon(self, plan: StepPlan[Job]) -> None:
        if plan.as_planned and plan.was_timed_well:
            self._rates[plan.queue].learn_unfinished(plan.work, plan.spent_ms)
        self._paused.remove(plan)
        self._abandoned.append(plan)
        for entry in self._members(plan):
            entry.plan = None
            if entry.cancelled:
                self._remove(entry)

    def _evict(self, entry: JobState[Job]) -> None:
        if entry.plan:
            self._abandon(entry.plan)
        entry.pages = entry.length_ahead = 0
        entry.demand = dataclasses.replace(entry.demand, rows=entry.demand.length)
        self._freed_jobs.append(entry.job)

    def _remove(self, entry: JobState[Job]) -> None:
        del self._entries[entry.job]
        self._freed_jobs.append(entry.job)
