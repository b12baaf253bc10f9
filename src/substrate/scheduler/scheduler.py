"""The one owner of the device, as a state machine that is told the time.

A job with a promise is accepted only if an agenda exists in which it, and every job that it could delay, is on time.
Each step is the first of an agenda laid out afresh. Jobs without a deadline ride along where there is slack, get the
device when nothing is due, and are owed a twentieth of it whatever is due.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Generic

from substrate.core.shares import HOUSE, Allotments, has_room
from substrate.scheduler import best_effort, memory
from substrate.scheduler.admission import Admission
from substrate.scheduler.agenda import BEST_EFFORT_SHARE, Agenda, Stretch
from substrate.scheduler.costs import Slowdown, work_of
from substrate.scheduler.curves import RatesByLane
from substrate.scheduler.jobs import Demand, Entry, Job, Lane, Plan, Promise, Verdict
from substrate.scheduler.planner import Planner
from substrate.scheduler.shares import Shares
from substrate.scheduler.speculation import plan_step

MAX_BEST_EFFORT = 1024  # of one share
_MAX_PAUSED = 8  # of one lane, since each holds its scratch

_LEAST_SLICE_MS = 2.0  # best-effort work is not started for less
_LEAD_MS = 60.0  # a paced stream gets this far ahead before it lets best-effort work lead

Asked = Mapping[Job, tuple[Demand, Promise | None]]


class Scheduler(Generic[Job]):
    def __init__(self, allotments: Allotments) -> None:
        self.pause_at_ms = math.inf  # when `tick` will next ask for a pause
        self._entries: dict[Job, Entry[Job]] = {}  # oldest first
        self._rates = RatesByLane()
        self._slowdown = Slowdown()
        self._running: Plan[Job] | None = None
        self._started_ms = 0.0
        self._paused: list[Plan[Job]] = []
        self._turns = best_effort.Turns()
        self._shares = Shares(allotments)
        self._rows_served = 0
        self._owed_ms = 0.0  # to best-effort work
        self._freed_jobs: list[Job] = []
        self._abandoned: list[Plan[Job]] = []

    def admit(self, now_ms: float, lane: Lane, jobs: Asked[Job], share: str = HOUSE) -> Verdict:
        """Takes all of a request's jobs, or none."""
        entries = self._entries_for(lane, jobs, share)
        verdict, pause_at_ms, in_the_way = self._consider(now_ms, entries)
        if not verdict.refusal:
            for plan in in_the_way:
                self._drop(plan)
            self._entries |= {entry.job: entry for entry in entries}
            self.pause_at_ms = min(self.pause_at_ms, pause_at_ms)
        return verdict

    def foresee(self, now_ms: float, lane: Lane, jobs: Asked[Job], share: str = HOUSE) -> Verdict:
        """What `admit` would say."""
        return self._consider(now_ms, self._entries_for(lane, jobs, share))[0]

    def cancel(self, job: Job) -> None:
        entry = self._entries[job]
        entry.cancelled, entry.promise, entry.due_ms = True, None, None
        if not entry.plan:
            self._remove(entry)
        elif all(member.cancelled for member in self._members(entry.plan)):
            self._drop(entry.plan)

    def hold(self, job: Job, held: bool) -> None:
        """A held job gets no rows. Unless it has a promise, it is the first to lose its pages."""
        self._entries[job].held = held

    def next_step(self, now_ms: float) -> Plan[Job] | None:
        ready = self._give_pages()
        agenda, lost = self._planner(now_ms).choose(self._promised())
        first = agenda.stretches[0] if agenda.stretches else None

        # Best-effort work's turn goes to the lane that has had least: to its paused step, or to a new one.
        resumable = {p.lane: p for p in self._paused if not any(stretch.plan is p for stretch in agenda.stretches)}
        ready, in_turn = self._in_turn(ready, resumable)
        for entry in lost:  # they may yet be lucky, in the slack
            ready[entry.next_lane] += [] if entry.plan else [entry]
        taken = {stretch.lane for stretch in agenda.stretches if stretch.lane.foreign}  # it could not be overtaken
        lanes = [*(ready | resumable)]
        lane = self._turns.next([x for x in lanes if x in in_turn or (ready[x] and (x in resumable or x not in taken))])
        self._owed_ms = self._owed_ms if lane else 0.0
        slice_ms = self._slice_ms(now_ms, agenda)
        can_ride = first and first.lane is lane and not first.plan and lane not in resumable
        if lane and slice_ms >= _LEAST_SLICE_MS and not (can_ride and self._owed_ms < _LEAST_SLICE_MS):
            turns = {} if lane in resumable else best_effort.fill(Stretch(lane, 1, 0), ready[lane], self._rates[lane])
            plan = resumable.get(lane) or self._plan(lane, turns, slice_ms / agenda.caution.slowdown)
            return self._start(now_ms, plan, min(slice_ms, best_effort.TURN_MS) if len(lanes) > 1 else slice_ms)
        if not first:
            return None
        return self._start(now_ms, first.plan or self._with_riders(first, ready[first.lane], agenda, slice_ms))

    def tick(self, now_ms: float) -> bool:
        """Whether the running step should pause now."""
        return self._running is not None and now_ms >= self.pause_at_ms

    def paused(self, now_ms: float, as_planned: bool = True) -> None:
        plan = self._stop(now_ms)
        plan.as_planned = as_planned
        self._paused.append(plan)
        if plan.dropped:
            self._abandon(plan)

    def finished(self, now_ms: float, demands: Mapping[Job, Demand | None], as_planned: bool = True) -> None:
        """`demands` says what each job of the step wants next; None if it has ended. A step that found rows in a
        cache was not `as_planned`, and its time teaches nothing."""
        plan = self._stop(now_ms)
        rates, likely = self._rates[plan.lane], self._slowdown.outlook(now_ms).likely
        if as_planned and plan.was_timed_well and plan.spent_ms > 0:
            if rates.gauges_device:
                self._slowdown.learn(now_ms, plan.spent_ms, rates.of(plan.work))
            rates.learn(plan.work, plan.spent_ms / likely)
        self._rows_served += sum(plan.turns.values())
        for entry in self._members(plan):
            entry.plan = None
            if entry.cancelled or not (demand := demands[entry.job]):
                self._remove(entry)
            else:
                entry.demand = demand
                entry.after_step(now_ms)

    def take_freed(self) -> tuple[list[Job], list[Plan[Job]]]:
        """Jobs whose pages must be freed before another step is made, and paused steps that will never resume."""
        freed = self._freed_jobs, self._abandoned
        self._freed_jobs, self._abandoned = [], []
        return freed

    def calibrate(self, lane: Lane) -> None:
        """Sets a lane's costs from the steps that it has run so far."""
        self._rates[lane].calibrate()

    def forget(self, lane: Lane) -> None:
        """No job will come for it again."""
        self._rates.pop(lane, None)
        self._turns.forget(lane)

    def step_ms(self, now_ms: float, lane: Lane) -> float:
        """Of a step of one short prompt, just now."""
        work = work_of([(Demand(32, 32), 32)], lane.windows)
        return self._rates[lane].of(work) * self._slowdown.outlook(now_ms).likely

    def needs_probe(self, now_ms: float) -> bool:
        """Whether it is judging by old measurements, with nothing running to renew them."""
        return not self._running and not self._entries and now_ms - self._slowdown.measured_ms > 100

    def _entries_for(self, lane: Lane, jobs: Asked[Job], share: str) -> list[Entry[Job]]:
        entries = [Entry(job, lane, d, self._rows_served + d.all_rows, p, share) for job, (d, p) in jobs.items()]
        for entry in entries:
            if promise := entry.promise:
                entry.due_ms = promise.due_ms
                entry.due_length = entry.demand.length + (entry.demand.expects or promise.outputs)
        return entries

    def _consider(self, now_ms: float, newcomers: list[Entry[Job]]) -> tuple[Verdict, float, list[Plan[Job]]]:
        """A best-effort step in a foreign lane is waited for if there is time. If not, it must be thrown away."""
        verdict, pause_at_ms = self._weigh(now_ms, newcomers)
        lanes = {lane for entry in newcomers for lane in entry.demand.errand_lanes if lane.foreign}
        begun = (plan for plan in (self._running, *self._paused) if plan and plan.lane in lanes)
        in_the_way = [plan for plan in begun if not any(entry.promise for entry in self._members(plan))]
        if verdict.refusal == "time" and in_the_way:
            return *self._weigh(now_ms, newcomers, in_the_way), in_the_way
        return verdict, pause_at_ms, []

    def _weigh(
        self, now_ms: float, newcomers: list[Entry[Job]], without: Collection[Plan[Job]] = ()
    ) -> tuple[Verdict, float]:
        """The verdict, and when the running step should pause for them."""
        if not newcomers[0].promise:
            waiting = [entry.share for entry in self._entries.values() if not entry.promise]
            fits = has_room(waiting.count(newcomers[0].share), len(waiting), len(newcomers), MAX_BEST_EFFORT)
            return Verdict(None if fits else "queue"), self._end_of_turn(newcomers[0].next_lane)
        planner, due_ms = self._planner(now_ms, without), newcomers[0].due_ms
        running = self._running if self._running in planner.spent_ms else None
        can_pause = not running or sum(plan.lane is running.lane for plan in self._paused) < _MAX_PAUSED
        idle = not self._entries
        admission = Admission(planner, self._shares, self._promised(), self._owed_ms, running, can_pause, idle)
        verdict, agenda = admission.weigh(newcomers)
        if verdict.refusal or not agenda:
            return verdict, math.inf
        if due_ms is None:
            return verdict, self._end_of_turn(newcomers[0].next_lane)
        if not running or agenda.stretches[0].plan is running:
            return verdict, math.inf
        # A step that is nearly over may end, so that its jobs can ride in the next.
        grace_ms = min(agenda.spare_ms, (due_ms - now_ms) / 10)
        rest_ms = self._rates[running.lane].of(running.work) * planner.outlook.high - planner.spent_ms[running]
        return verdict, now_ms + (grace_ms if rest_ms < grace_ms else 0)

    def _end_of_turn(self, lane: Lane) -> float:
        """When the running step should give way to best-effort work in `lane`."""
        plan = self._running
        yields = plan and plan.lane is not lane and all(entry.due_ms is None for entry in self._members(plan))
        return self._started_ms + best_effort.TURN_MS if yields else math.inf

    def _give_pages(self) -> dict[Lane, list[Entry[Job]]]:
        """Returns the jobs without a deadline that can run, by the lane of their next step."""
        holders: dict[Lane, list[Entry[Job]]] = defaultdict(list)
        ready: dict[Lane, list[Entry[Job]]] = defaultdict(list)
        places: dict[tuple[Lane, str], int] = defaultdict(int)
        for entry in self._entries.values():
            if not (entry.pages or entry.promise or entry.plan or entry.held):
                places[entry.lane, entry.share] += 1
                if places[entry.lane, entry.share] > entry.lane.max_outputs:  # no step reaches so far into a queue
                    continue
            holders[entry.lane].append(entry)
        allotments = self._shares.allotments
        for lane, entries in holders.items():
            for entry in memory.give_pages(lane, memory.in_fair_order(lane, entries, allotments), self._evict):
                ready[entry.next_lane].append(entry)
        return ready

    def _in_turn(
        self, ready: dict[Lane, list[Entry[Job]]], resumable: Mapping[Lane, Plan[Job]]
    ) -> tuple[dict[Lane, list[Entry[Job]]], set[Lane]]:
        """The ready jobs, and the lanes of the paused steps, of the shares whose turn it is."""
        paused = {lane: {entry.share for entry in self._members(plan)} for lane, plan in resumable.items()}
        waiting = {entry.share for entries in ready.values() for entry in entries}.union(*paused.values())
        shares = self._shares.whose_turn(waiting)
        ready = defaultdict(list, {lane: [x for x in entries if x.share in shares] for lane, entries in ready.items()})
        return ready, {lane for lane, members in paused.items() if not members.isdisjoint(shares)}

    def _with_riders(
        self, step: Stretch[Job], ready: list[Entry[Job]], agenda: Agenda[Job], slice_ms: float
    ) -> Plan[Job]:
        """Slack that riders use is lost to the promises still to come, so they get little of it."""
        rates, slowdown = self._rates[step.lane], agenda.caution.slowdown
        room_ms = max(min(agenda.spare_ms / 4 / slowdown, rates.step_ms), min(slice_ms, agenda.spare_ms) / slowdown)
        return self._plan(step.lane, best_effort.fill(step, ready, rates, room_ms), step.step_ms + room_ms)

    def _slice_ms(self, now_ms: float, agenda: Agenda[Job]) -> float:
        """How long best-effort work may have the device to itself."""
        if not agenda.stretches:
            return math.inf
        soonest = next(iter(agenda.slack_ms))
        assert soonest.due_ms is not None
        spare_ms = agenda.spare_ms
        if all(entry.pacing for entry in agenda.slack_ms) and min(spare_ms, soonest.due_ms - now_ms) > _LEAD_MS:
            return spare_ms - _LEAD_MS / 2
        if self._shares.is_ahead(now_ms, soonest.share):  # its promises wait, as far as they and reservations can
            last_ms = max(entry.due_ms or 0 for entry in agenda.slack_ms) - now_ms
            if spare_ms > _LEAD_MS + last_ms * max(sum(self._shares.allotments.reserved.values()), 0.25):
                return best_effort.TURN_MS
        return min(self._owed_ms, spare_ms + (soonest.due_ms - now_ms) * BEST_EFFORT_SHARE)

    def _promised(self) -> list[Entry[Job]]:
        return [entry for entry in self._entries.values() if entry.promise]

    def _planner(self, now_ms: float, without: Collection[Plan[Job]] = ()) -> Planner[Job]:
        spent_ms, outlook = {plan: plan.spent_ms for plan in self._paused}, self._slowdown.outlook(now_ms)
        if plan := self._running:
            spent_ms[plan] = plan.spent_ms + now_ms - self._started_ms
            if (rates := self._rates[plan.lane]).gauges_device and plan.was_timed_well:
                outlook = self._slowdown.outlook(now_ms, spent_ms[plan], rates.of(plan.work))
        spent_ms = {plan: ms for plan, ms in spent_ms.items() if not (plan.dropped or plan in without)}
        return Planner(now_ms, self._rates, outlook, spent_ms, sheltered=self._shares.within_reservation(now_ms))

    def _plan(self, lane: Lane, turns: dict[Job, int], limit_ms: float) -> Plan[Job]:
        """Guesses may make it as long as `limit_ms`."""
        by_entry = {self._entries[job]: rows for job, rows in turns.items()}
        plan = plan_step(lane, by_entry, self._rates, limit_ms)
        for entry in self._members(plan):
            entry.plan = plan
        return plan

    def _start(self, now_ms: float, plan: Plan[Job], slice_ms: float = math.inf) -> Plan[Job]:
        if plan in self._paused:
            self._paused.remove(plan)
        plan.slivers += slice_ms < best_effort.TURN_MS / 2
        self._running, self._started_ms, self.pause_at_ms = plan, now_ms, now_ms + slice_ms
        return plan

    def _stop(self, now_ms: float) -> Plan[Job]:
        plan, ran_ms = self._running, now_ms - self._started_ms
        assert plan
        self._running, self.pause_at_ms = None, math.inf
        plan.spent_ms += ran_ms
        spent_ms, on_promises_ms = defaultdict[str, float](float), defaultdict[str, float](float)
        for entry in self._members(plan):
            spent_ms[entry.share] += (ms := ran_ms * plan.turns[entry.job] / plan.work[1])
            on_promises_ms[entry.share] += 0 if entry.due_ms is None else ms
        self._shares.charge(now_ms, spent_ms, on_promises_ms)
        best_effort_ms = max(ran_ms - sum(on_promises_ms.values()), 0)
        for lane in {plan.lane, entry.next_lane}:  # a draft is also part of the turn of the lane that it drafts for
            self._turns.charge(lane, min(best_effort_ms, 2 * best_effort.TURN_MS))  # more ran with nobody waiting
        self._owed_ms = max(self._owed_ms + ran_ms * BEST_EFFORT_SHARE - best_effort_ms, 0)
        return plan

    def _members(self, plan: Plan[Job]) -> Iterable[Entry[Job]]:
        return [self._entries[job] for job in plan.turns]

    def _drop(self, plan: Plan[Job]) -> None:
        plan.dropped = True
        if plan is self._running:
            self.pause_at_ms = -math.inf
        else:
            self._abandon(plan)

    def _abandon(self, plan: Plan[Job]) -> None:
        if plan.as_planned and plan.was_timed_well:
            self._rates[plan.lane].learn_unfinished(plan.work, plan.spent_ms)
        self._paused.remove(plan)
        self._abandoned.append(plan)
        for entry in self._members(plan):
            entry.plan = None
            if entry.cancelled:
                self._remove(entry)

    def _evict(self, entry: Entry[Job]) -> None:
        if entry.plan:
            self._abandon(entry.plan)
        entry.pages, entry.demand = 0, dataclasses.replace(entry.demand, rows=entry.demand.length)
        self._freed_jobs.append(entry.job)

    def _remove(self, entry: Entry[Job]) -> None:
        del self._entries[entry.job]
        self._freed_jobs.append(entry.job)
