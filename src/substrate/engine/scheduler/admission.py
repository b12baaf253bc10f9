"""Decides whether a request's jobs can be promised, beside the promises already made and within their share's part."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from substrate.core.shares import has_room
from substrate.engine.scheduler.agenda import NEAR_JOBS, NEAR_MS, Agenda, HeldTime
from substrate.engine.scheduler.jobs import Job, JobState, StepPlan, Verdict
from substrate.engine.scheduler.planner import Planner
from substrate.engine.scheduler.shares import Need, Shares

MAX_PROMISED = 256  # jobs of one share; laying out an agenda of more would add milliseconds to every step
_LONGEST_STAND_MS = 30.0  # that a refusal stands for similar requests
_SHARE_STAND_MS = 5.0  # a share that is ahead of the others loses little by waiting so long
# Weighing a request takes time for each job that is promised. With many jobs the device has enough work anyway, so a
# refusal stands longer.
_MANY_JOBS, _STAND_MS_PER_JOB = 16, 0.2


@dataclass(slots=True)
class StandingRefusal:
    """A refusal that also answers the similar requests which follow it, so that they need not be weighed."""

    verdict: Verdict
    until_ms: float
    budget_ms: float
    rows: int
    outputs: int

    @classmethod
    def of(cls, now_ms: float, entries: list[JobState[Job]], verdict: Verdict, jobs: int) -> "StandingRefusal | None":
        promise = entries[0].promise
        if not promise or promise.due_ms is None or promise.pace_ms or verdict.refusal not in ("time", "share"):
            return None
        budget_ms, stands_ms = promise.due_ms - promise.arrived_ms, _SHARE_STAND_MS
        if verdict.refusal == "time":
            # A request that arrived just now would be short by this much time. The refusal stands for half of that,
            # since the device may work twice as fast as was planned.
            lacks_ms = (verdict.predicted_ms or 0) - budget_ms - (now_ms - promise.arrived_ms)
            stands_ms = max(lacks_ms / 2, jobs * _STAND_MS_PER_JOB if jobs >= _MANY_JOBS and lacks_ms > 0 else 0)
        until_ms = now_ms + min(stands_ms, _LONGEST_STAND_MS)
        return cls(verdict, until_ms, budget_ms, *_size_of(entries)) if stands_ms else None

    def at(self, now_ms: float) -> Verdict:
        return Verdict(self.verdict.refusal, self.verdict.predicted_ms, self.verdict.is_crowded, self.until_ms - now_ms)

    def covers(self, now_ms: float, entries: list[JobState[Job]]) -> bool:
        promise, (rows, outputs) = entries[0].promise, _size_of(entries)
        if not promise or promise.due_ms is None or now_ms >= self.until_ms:
            return False
        return (
            promise.due_ms - promise.arrived_ms <= self.budget_ms + 1e-3
            and rows >= self.rows
            and outputs >= self.outputs
        )


def _size_of(entries: list[JobState[Job]]) -> tuple[int, int]:
    return sum(x.demand.all_rows for x in entries), sum(x.due_length - x.demand.length for x in entries)


@dataclass(slots=True)
class Admission(Generic[Job]):
    """The weighing of one request, against the scheduler's state at that moment."""

    planner: Planner[Job]
    shares: Shares
    promised: list[JobState[Job]]
    wait_ms: float  # how long it is until any promised step can start
    running: StepPlan[Job] | None
    can_pause: bool
    idle: bool
    last: Agenda[Job] | None  # the agenda of the last acceptance, if nothing has changed since
    reserved: Sequence[HeldTime]  # the time that is kept for callers who will send more requests

    def weigh(self, newcomers: list[JobState[Job]]) -> tuple[Verdict, Agenda[Job] | None]:
        """Also returns the agenda that the verdict rests on, if one was laid out."""
        now_ms, share, shares = self.planner.now_ms, newcomers[0].share, self.shares
        own = [entry for entry in self.promised if entry.share == share]
        if not shares.has_company(now_ms, share):
            return self._fit(newcomers, len(own), [], pages_held=0)
        far = len(own) >= NEAR_JOBS and sum((entry.due_ms or 0) > now_ms + NEAR_MS for entry in own)
        if refusal := shares.standing_refusal(now_ms, share, has_backlog=far >= NEAR_JOBS):
            return Verdict("share", refusal.predicted_ms), None
        empty: Planner[Job] = Planner(now_ms, self.planner.rates, self.planner.outlook, {})
        verdict, alone = empty.weigh([], newcomers, shares.holds(now_ms, share, 0))
        if verdict.refusal:  # no other share's work is in its way, so it has no claim on theirs
            return verdict, None
        queue, promise = newcomers[0].queue, newcomers[0].promise
        assert promise
        budget_ms = 0.0 if promise.due_ms is None else promise.due_ms - promise.arrived_ms
        shares.note_need(share, Need(alone.work_ms, budget_ms, queue, sum(x.promised_pages for x in newcomers)))
        verdict, agenda = self._fit_fairly(newcomers, len(own), budget_ms, alone)
        if verdict.refusal:
            shares.note_crowded_out(now_ms, share, verdict, len(own))
        return verdict, agenda

    def _fit_fairly(
        self, newcomers: list[JobState[Job]], own: int, budget_ms: float, alone: Agenda[Job]
    ) -> tuple[Verdict, Agenda[Job]]:
        """Like `_fit`, but it leaves other shares their part. `alone` is the newcomers' agenda on an empty device."""
        now_ms, share, queue, shares = self.planner.now_ms, newcomers[0].share, newcomers[0].queue, self.shares
        if not self.idle and shares.is_ahead(now_ms, share, 0, budget_ms):  # a first check, which needs no agenda
            return Verdict("share", alone.length_ms), alone
        pages: dict[str, int] = defaultdict(int)
        for entry in self.promised + newcomers if newcomers[0].promised_pages else ():
            pages[entry.share] += entry.promised_pages if entry.queue is queue else 0
        pages_held = shares.pages_held(share, queue, pages) if pages else 0
        verdict, agenda = self._fit(newcomers, own, shares.holds(now_ms, share, own), pages_held)
        booked_ms = agenda.booked_ms[share] - alone.work_ms
        if not (verdict.refusal or self.idle) and shares.is_ahead(now_ms, share, booked_ms, budget_ms):
            return Verdict("share", verdict.predicted_ms), agenda
        return verdict, agenda

    def _fit(
        self, newcomers: list[JobState[Job]], own: int, holds: Sequence[HeldTime], pages_held: int
    ) -> tuple[Verdict, Agenda[Job]]:
        """Checks the limits on jobs and pages, and then the deadlines. Their share has `own` promises already."""
        planner, promised, running, queue = self.planner, self.promised, self.running, newcomers[0].queue
        holds = [*holds, *self.reserved]
        # Checked first, because these limits are also what keeps an agenda quick to lay out.
        wanted = sum(entry.promised_pages for entry in newcomers)
        pages = wanted and wanted + pages_held + sum(x.promised_pages for x in promised if x.queue is queue)
        if not has_room(own, len(promised), len(newcomers), MAX_PROMISED) or pages > queue.pages:
            verdict, agenda = planner.weigh([], newcomers[:1], holds, self.wait_ms)
            return Verdict(
                "pages", verdict.predicted_ms, len(newcomers) <= MAX_PROMISED and wanted <= queue.pages
            ), agenda
        if (last := self.last) and last.holds == holds and (accepted := planner.extend(last, newcomers, self.wait_ms)):
            return accepted, last
        # The running step is paused if others are due before its jobs; failing that, all wait for it.
        verdict, agenda = planner.weigh(promised, newcomers, holds, self.wait_ms, None if self.can_pause else running)
        if verdict.refusal and running and any(planned.plan is running for planned in agenda.steps[1:]):
            return planner.weigh(promised, newcomers, holds, self.wait_ms, running)
        return verdict, agenda
