"""The one owner of the device, as a state machine that is told the time.

A job with a promise is accepted only if an agenda exists in which it, and every job that it could delay, is on time.
Each step is the first of an agenda laid out afresh. Jobs without a deadline ride along where there is slack, get the
device when nothing is due, and are owed a twentieth of it whatever is due.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Generic

from substrate.scheduler import best_effort, memory
from substrate.scheduler.agenda import BEST_EFFORT_SHARE, Agenda, Stretch
from substrate.scheduler.costs import Rates, Slowdown, work_of
from substrate.scheduler.jobs import Demand, Entry, Job, Lane, Plan, Promise, Verdict
from substrate.scheduler.planner import Planner

MAX_BEST_EFFORT = 1024
MAX_PROMISED = 256  # an agenda of more would take milliseconds of every step
_MAX_PAUSED = 8  # each holds its scratch

_LEAST_SLICE_MS = 2.0  # best-effort work is not started for less
_LEAD_MS = 60.0  # a paced stream gets this far ahead before it lets best-effort work lead


class Scheduler(Generic[Job]):
    def __init__(self) -> None:
        self.pause_at_ms = math.inf  # when `tick` will next ask for a pause
        self._entries: dict[Job, Entry[Job]] = {}  # oldest first
        self._rates: dict[Lane, Rates] = defaultdict(Rates)
        self._slowdown = Slowdown()
        self._running: Plan[Job] | None = None
        self._started_ms = 0.0
        self._paused: list[Plan[Job]] = []
        self._turn: dict[Lane, float] = {}  # when best-effort work last had rows in each
        self._rows_served = 0
        self._owed_ms = 0.0  # to best-effort work
        self._freed: tuple[list[Job], list[Plan[Job]]] = [], []

    def admit(self, now_ms: float, lane: Lane, jobs: Mapping[Job, tuple[Demand, Promise | None]]) -> Verdict:
        """Takes all of a request's jobs, or none."""
        entries = [Entry(job, lane, d, self._rows_served + d.rows, promise) for job, (d, promise) in jobs.items()]
        for entry in entries:
            if entry.promise:
                entry.due_ms, entry.due_length = entry.promise.due_ms, entry.demand.length + entry.promise.outputs
        if entries[0].promise:
            verdict = self._weigh(now_ms, entries)
        else:
            waiting = sum(not entry.promise for entry in self._entries.values())
            verdict = Verdict("queue" if waiting + len(entries) > MAX_BEST_EFFORT else None)
        if not verdict.refusal:
            self._entries |= {entry.job: entry for entry in entries}
        return verdict

    def cancel(self, job: Job) -> None:
        entry = self._entries[job]
        entry.cancelled, entry.promise, entry.due_ms = True, None, None
        if not entry.plan:
            self._remove(entry)
        elif self._is_deserted(entry.plan):
            if entry.plan is self._running:
                self.pause_at_ms = -math.inf
            else:
                self._abandon(entry.plan)

    def hold(self, job: Job, held: bool) -> None:
        """A held job gets no rows. Unless it has a promise, it is the first to lose its pages."""
        self._entries[job].held = held

    def next_step(self, now_ms: float) -> Plan[Job] | None:
        lanes: dict[Lane, list[Entry[Job]]] = defaultdict(list)
        for entry in self._entries.values():
            lanes[entry.lane].append(entry)
        ready = {lane: memory.give_pages(lane, entries, self._evict) for lane, entries in lanes.items()}
        agenda, lost = self._planner(now_ms).choose(self._promised())
        for entry in lost:  # they may yet be lucky, in the slack
            ready[entry.lane] += [] if entry.plan else [entry]

        # Best-effort work's turn goes to the lane that has waited longest: to its paused step, or to a new one.
        resumable = {p.lane: p for p in self._paused if not any(stretch.plan is p for stretch in agenda.stretches)}
        waiting = (lane for lane in lanes if ready[lane] or lane in resumable)
        lane = min(waiting, key=lambda lane: self._turn.get(lane, -math.inf), default=None)
        self._owed_ms = self._owed_ms if lane else 0.0
        slice_ms = self._slice_ms(now_ms, agenda)
        first = agenda.stretches[0] if agenda.stretches else None
        can_ride = first and first.lane is lane and not first.plan and lane not in resumable
        if lane and slice_ms >= _LEAST_SLICE_MS and not (can_ride and self._owed_ms < _LEAST_SLICE_MS):
            self._turn[lane] = now_ms
            turns = {} if lane in resumable else best_effort.fill(Stretch(lane, 1, 0), ready[lane], self._rates[lane])
            return self._start(now_ms, resumable.get(lane) or self._plan(lane, turns), slice_ms)
        if not first:
            return None
        if first.plan:
            return self._start(now_ms, first.plan)

        # Slack that riders use is lost to the promises still to come, so they get little of it.
        rates, slowdown = self._rates[first.lane], agenda.caution.slowdown
        room_ms = max(min(agenda.spare_ms / 4 / slowdown, rates.step_ms), min(slice_ms, agenda.spare_ms) / slowdown)
        turns = best_effort.fill(first, ready[first.lane], rates, room_ms)
        if len(turns) > len(first.turns):
            self._turn[first.lane] = now_ms
        return self._start(now_ms, self._plan(first.lane, turns))

    def tick(self, now_ms: float) -> bool:
        """Whether the running step should pause now."""
        return self._running is not None and now_ms >= self.pause_at_ms

    def paused(self, now_ms: float) -> None:
        plan = self._stop(now_ms)
        self._paused.append(plan)
        if self._is_deserted(plan):
            self._abandon(plan)

    def finished(self, now_ms: float, demands: Mapping[Job, Demand | None], as_planned: bool = True) -> None:
        """`demands` says what each job of the step wants next; None if it has ended. A step that found rows in a
        cache was not `as_planned`, and its time teaches nothing."""
        plan = self._stop(now_ms)
        rates, likely = self._rates[plan.lane], self._slowdown.outlook(now_ms).likely
        if as_planned and plan.spent_ms > 0:
            if rates.calibrated:
                self._slowdown.learn(now_ms, plan.spent_ms, rates.of(plan.work))
            rates.learn(plan.work, plan.spent_ms / likely)
        self._rows_served += sum(plan.turns.values())
        for entry in self._members(plan):
            entry.plan = None
            if entry.cancelled or not (demand := demands[entry.job]):
                self._remove(entry)
            else:
                entry.demand = demand
                entry.after_output(now_ms)

    def take_freed(self) -> tuple[list[Job], list[Plan[Job]]]:
        """Jobs whose pages must be freed before another step is made, and paused steps that will never resume."""
        freed, self._freed = self._freed, ([], [])
        return freed

    def calibrate(self, lane: Lane) -> None:
        """Sets a lane's costs from the steps that it has run so far."""
        self._rates[lane].calibrate()

    def needs_probe(self, now_ms: float) -> bool:
        """Whether it is judging by old measurements, with nothing running to renew them."""
        return not self._running and not self._entries and now_ms - self._slowdown.measured_ms > 100

    def _weigh(self, now_ms: float, newcomers: list[Entry[Job]]) -> Verdict:
        promised, planner, running = self._promised(), self._planner(now_ms), self._running
        lane, due_ms = newcomers[0].lane, newcomers[0].due_ms
        # Checked first, because these limits are also what keeps an agenda quick to lay out.
        everyone = promised + newcomers
        if len(everyone) > MAX_PROMISED or not memory.can_promise(lane, [e for e in everyone if e.lane is lane]):
            return Verdict("pages", planner.weigh(promised, newcomers[:1], self._owed_ms, None)[0].predicted_ms)
        # The running step is paused if others are due before its jobs; failing that, all wait for it.
        first = running if len(self._paused) >= _MAX_PAUSED else None
        verdict, agenda = planner.weigh(promised, newcomers, self._owed_ms, first)
        if verdict.refusal and running and any(stretch.plan is running for stretch in agenda.stretches[1:]):
            verdict, agenda = planner.weigh(promised, newcomers, self._owed_ms, running)
        if verdict.refusal:
            return verdict
        if running and due_ms is not None and agenda.stretches[0].plan is not running:
            # A step that is nearly over may end, so that its jobs can ride in the next.
            grace_ms = min(agenda.spare_ms, (due_ms - now_ms) / 10)
            rest_ms = self._rates[running.lane].of(running.work) * planner.outlook.high - planner.spent_ms[running]
            self.pause_at_ms = min(self.pause_at_ms, now_ms + (grace_ms if rest_ms < grace_ms else 0))
        return verdict

    def _slice_ms(self, now_ms: float, agenda: Agenda[Job]) -> float:
        """How long best-effort work may have the device to itself."""
        if not agenda.stretches:
            return math.inf
        soonest = next(iter(agenda.slack_ms))
        assert soonest.due_ms is not None
        spare_ms = agenda.spare_ms
        if all(entry.pacing for entry in agenda.slack_ms) and min(spare_ms, soonest.due_ms - now_ms) > _LEAD_MS:
            return spare_ms - _LEAD_MS / 2
        return min(self._owed_ms, spare_ms + (soonest.due_ms - now_ms) * BEST_EFFORT_SHARE)

    def _promised(self) -> list[Entry[Job]]:
        return [entry for entry in self._entries.values() if entry.promise]

    def _planner(self, now_ms: float) -> Planner[Job]:
        spent_ms, outlook = {plan: plan.spent_ms for plan in self._paused}, self._slowdown.outlook(now_ms)
        if plan := self._running:
            spent_ms[plan] = plan.spent_ms + now_ms - self._started_ms
            if (rates := self._rates[plan.lane]).calibrated:
                outlook = self._slowdown.outlook(now_ms, spent_ms[plan], rates.of(plan.work))
        return Planner(now_ms, self._rates, outlook, spent_ms)

    def _plan(self, lane: Lane, turns: dict[Job, int]) -> Plan[Job]:
        plan = Plan(lane, turns, work_of((self._entries[job].demand, rows) for job, rows in turns.items()))
        for entry in self._members(plan):
            entry.plan = plan
        return plan

    def _start(self, now_ms: float, plan: Plan[Job], slice_ms: float = math.inf) -> Plan[Job]:
        if plan in self._paused:
            self._paused.remove(plan)
        self._running, self._started_ms, self.pause_at_ms = plan, now_ms, now_ms + slice_ms
        return plan

    def _stop(self, now_ms: float) -> Plan[Job]:
        plan, ran_ms = self._running, now_ms - self._started_ms
        assert plan
        self._running, self.pause_at_ms = None, math.inf
        plan.spent_ms += ran_ms
        best_effort_rows = sum(plan.turns[entry.job] for entry in self._members(plan) if entry.due_ms is None)
        self._owed_ms = max(self._owed_ms + ran_ms * (BEST_EFFORT_SHARE - best_effort_rows / plan.work[1]), 0)
        return plan

    def _members(self, plan: Plan[Job]) -> Iterable[Entry[Job]]:
        return [self._entries[job] for job in plan.turns]

    def _is_deserted(self, plan: Plan[Job]) -> bool:
        return all(entry.cancelled for entry in self._members(plan))

    def _abandon(self, plan: Plan[Job]) -> None:
        self._paused.remove(plan)
        self._freed[1].append(plan)
        for entry in self._members(plan):
            entry.plan = None
            if entry.cancelled:
                self._remove(entry)

    def _evict(self, entry: Entry[Job]) -> None:
        if entry.plan:
            self._abandon(entry.plan)
        entry.pages, entry.demand = 0, Demand(entry.demand.length, entry.demand.length, entry.demand.dense)
        self._freed[0].append(entry.job)

    def _remove(self, entry: Entry[Job]) -> None:
        del self._entries[entry.job]
        self._freed[0].append(entry.job)
