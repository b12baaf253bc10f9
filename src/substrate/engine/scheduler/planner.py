"""The two questions that agendas answer: can this be promised, and how cautious can the next step afford to be?"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from substrate.engine.scheduler.agenda import Agenda, Caution, Hold
from substrate.engine.scheduler.best_effort import CHUNK_BESIDE_STREAMS
from substrate.engine.scheduler.costs import Outlook, Rates
from substrate.engine.scheduler.jobs import Job, JobState, Queue, StepPlan, Verdict

_MARGIN = 0.04  # of a budget, for the caller's side of the connection
_LUCK = 0.85  # a job has a fair chance if it would be on time with the device this much faster than likely
_RIDE_ROWS = 2 * CHUNK_BESIDE_STREAMS


@dataclass(frozen=True, slots=True)
class Planner(Generic[Job]):
    """The device as it is at one moment."""

    now_ms: float
    rates: Mapping[Queue, Rates]
    outlook: Outlook
    spent_ms: Mapping[StepPlan[Job], float]  # on each step that has begun
    holds: Sequence[Hold] = ()  # for other shares than the newcomers'
    sheltered: Collection[str] = ()  # shares whose steps take no riders that have time to wait

    def weigh(
        self, promised: list[JobState[Job]], newcomers: list[JobState[Job]], wait_ms: float, first: StepPlan[Job] | None
    ) -> tuple[Verdict, Agenda[Job]]:
        """Whether the newcomers fit, if nothing starts for `wait_ms`, and the step `first` ends before any other."""
        promise = newcomers[0].promise
        assert promise
        caution = Caution(self.outlook.high, self.outlook.stall_ms, _MARGIN)
        agenda = self._lay_out(promised + newcomers, caution, wait_ms, first)
        predicted_ms, is_crowded = None, bool(promised or self.holds or first)
        if promise.due_ms is not None:
            predicted_ms = promise.due_ms - promise.arrived_ms - min(agenda.slack_ms[entry] for entry in newcomers)
        if promise.pace_ms and agenda.pace_load > 1:
            return Verdict("pace", promise.pace_ms * agenda.pace_load, is_crowded), agenda
        if promise.due_ms is None:  # a pace alone: other streams are safe if the rates fit
            budget_ms, harmed = 0.0, [entry for entry in agenda.late if not entry.pacing]
        else:  # a job that is due before the newcomers is never delayed by them, so it may be at risk already
            budget_ms = promise.due_ms - promise.arrived_ms
            harmed = [entry for entry in agenda.late if self._deadline(entry) >= promise.due_ms]
        if harmed:
            short_ms = -min(agenda.slack_ms[entry] for entry in harmed) / (1 - sum(hold.part for hold in self.holds))
            needed_ms = caution.budget_leaving(budget_ms - caution.guard_ms(budget_ms) + short_ms)
            return Verdict("time", needed_ms, is_crowded), agenda
        return Verdict(None, predicted_ms), agenda

    def choose(self, promised: list[JobState[Job]]) -> tuple[Agenda[Job], list[JobState[Job]]]:
        """The most cautious agenda that keeps every deadline; or one that keeps what it can, and the jobs left out."""
        likely, high, stall_ms = self.outlook.likely, self.outlook.high, self.outlook.stall_ms
        agenda = self._lay_out(promised, Caution(high * 1.5, stall_ms * 2, _MARGIN * 2, _RIDE_ROWS))
        if not agenda.late:
            return agenda, []
        for caution in (
            Caution(high, stall_ms, _MARGIN),
            Caution((high + likely) / 2, stall_ms / 2, _MARGIN / 2),
            Caution(likely),
        ):
            agenda = self._lay_out(promised, caution)
            if not agenda.late or self._only_the_first_is_at_risk(agenda):
                return agenda, []

        # Streams that cannot keep their pace are never dropped, and do best in one batch.
        last_hope = Caution(likely, ride_rows=_RIDE_ROWS, keeps_paces=not any(e.pacing for e in agenda.late))
        lost: list[JobState[Job]] = []
        while True:
            agenda = self._lay_out([entry for entry in promised if entry not in lost], last_hope)
            if not (late := [entry for entry in agenda.late if not entry.pacing]):
                return agenda, lost
            lost += late[: 1 + len(lost) // 2]  # ever more at a time, so that a collapse costs few agendas

    def _only_the_first_is_at_risk(self, agenda: Agenda[Job]) -> bool:
        """Nobody rides with a late job, which is the best that can be done for it, if it has a fair chance at all."""
        first, slack_ms = next(iter(agenda.slack_ms.items()))
        left_ms = self._deadline(first) - self.now_ms
        likely_ms = (left_ms - slack_ms) * self.outlook.likely / agenda.caution.slowdown
        return agenda.late == [first] and likely_ms * _LUCK < left_ms

    def _lay_out(
        self, promised: list[JobState[Job]], caution: Caution, wait_ms: float = 0, first: StepPlan[Job] | None = None
    ) -> Agenda[Job]:
        start_ms, gap_ms = self.now_ms + wait_ms, self.outlook.gap_ms
        agenda = Agenda(start_ms, self.rates, caution, gap_ms, self.spent_ms, self.holds, self.sheltered)
        if first:
            agenda.add_rest_of(first)
        due = [(self._deadline(entry), entry) for entry in promised if entry.due_ms is not None and not entry.held]
        due.sort(key=lambda pair: pair[0])
        return agenda.lay_out(due, (entry for entry in promised if entry.due_ms is None or entry.held))

    def _deadline(self, entry: JobState[Job]) -> float:
        """A stream that has fallen behind goes on at least at its pace, but pushes nobody aside to catch up."""
        assert entry.promise and entry.due_ms is not None
        if entry.pacing and entry.promise.pace_ms and entry.due_ms < self.now_ms:
            return self.now_ms + entry.promise.pace_ms
        return entry.due_ms
