"""Whether a request's jobs can be promised: beside those that have been, and within what their share may take."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Generic

from substrate.core.shares import has_room
from substrate.engine.scheduler import memory
from substrate.engine.scheduler.agenda import NEAR_JOBS, NEAR_MS, Agenda
from substrate.engine.scheduler.jobs import Job, JobState, StepPlan, Verdict
from substrate.engine.scheduler.planner import Planner
from substrate.engine.scheduler.shares import Need, Shares

MAX_PROMISED = 256  # of one share; an agenda of more would take milliseconds of every step


@dataclass(frozen=True, slots=True)
class Admission(Generic[Job]):
    planner: Planner[Job]
    shares: Shares
    promised: list[JobState[Job]]
    wait_ms: float  # before anything can start
    running: StepPlan[Job] | None
    can_pause: bool
    idle: bool

    def weigh(self, newcomers: list[JobState[Job]]) -> tuple[Verdict, Agenda[Job] | None]:
        now_ms, share, shares = self.planner.now_ms, newcomers[0].share, self.shares
        if not shares.has_company(now_ms, share):
            return self._fit(self.planner, newcomers, pages_held=0)
        far = sum(entry.share == share and (entry.due_ms or 0) > now_ms + NEAR_MS for entry in self.promised)
        if refusal := shares.standing_refusal(now_ms, share, has_backlog=far >= NEAR_JOBS):
            return Verdict("share", refusal.predicted_ms), None
        empty = dataclasses.replace(self.planner, spent_ms={}, holds=shares.holds(now_ms, share, 0))
        alone, agenda = empty.weigh([], newcomers, 0, None)
        if alone.refusal:  # no other share's work is in its way, so it has no claim on theirs
            return alone, agenda
        queue, promise = newcomers[0].queue, newcomers[0].promise
        assert promise
        budget_ms = 0.0 if promise.due_ms is None else promise.due_ms - promise.arrived_ms
        shares.note_need(share, Need(agenda.work_ms, budget_ms, queue, memory.promised_pages(queue, newcomers)))
        pages = Counter[str]()
        for entry in self.promised + newcomers:
            pages[entry.share] += memory.promised_pages(queue, [entry]) if entry.queue is queue else 0
        verdict, agenda = self._fit_fairly(newcomers, budget_ms, shares.pages_held(share, queue, pages), agenda)
        if verdict.refusal:
            shares.note_crowded_out(now_ms, share, verdict, sum(entry.share == share for entry in self.promised))
        return verdict, agenda

    def _fit_fairly(
        self, newcomers: list[JobState[Job]], budget_ms: float, pages_held: int, alone: Agenda[Job]
    ) -> tuple[Verdict, Agenda[Job]]:
        now_ms, share, shares = self.planner.now_ms, newcomers[0].share, self.shares
        if not self.idle and shares.is_ahead(now_ms, share, 0, budget_ms):  # without the cost of an agenda
            return Verdict("share", alone.length_ms), alone
        holds = shares.holds(now_ms, share, sum(entry.share == share for entry in self.promised))
        verdict, agenda = self._fit(dataclasses.replace(self.planner, holds=holds), newcomers, pages_held)
        booked_ms = agenda.booked_ms[share] - alone.work_ms
        if not (verdict.refusal or self.idle) and shares.is_ahead(now_ms, share, booked_ms, budget_ms):
            return Verdict("share", verdict.predicted_ms), agenda
        return verdict, agenda

    def _fit(
        self, planner: Planner[Job], newcomers: list[JobState[Job]], pages_held: int
    ) -> tuple[Verdict, Agenda[Job]]:
        promised, running, queue = self.promised, self.running, newcomers[0].queue
        # Checked first, because these limits are also what keeps an agenda quick to lay out.
        own = sum(entry.share == newcomers[0].share for entry in promised)
        pages = memory.promised_pages(queue, [entry for entry in promised + newcomers if entry.queue is queue])
        if not has_room(own, len(promised), len(newcomers), MAX_PROMISED) or pages + pages_held > queue.pages:
            verdict, agenda = planner.weigh([], newcomers[:1], self.wait_ms, None)
            is_crowded = len(newcomers) <= MAX_PROMISED and memory.promised_pages(queue, newcomers) <= queue.pages
            return Verdict("pages", verdict.predicted_ms, is_crowded), agenda
        # The running step is paused if others are due before its jobs; failing that, all wait for it.
        verdict, agenda = planner.weigh(promised, newcomers, self.wait_ms, None if self.can_pause else running)
        if verdict.refusal and running and any(stretch.plan is running for stretch in agenda.stretches[1:]):
            return planner.weigh(promised, newcomers, self.wait_ms, running)
        return verdict, agenda
