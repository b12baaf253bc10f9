"""The two questions that agendas answer: can this be promised, and how cautious can the next step afford to be?"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from substrate.engine.scheduler.agenda import Agenda, Caution, HeldTime
from substrate.engine.scheduler.costs import Rates
from substrate.engine.scheduler.jobs import Job, JobState, Queue, StepPlan, Verdict
from substrate.engine.scheduler.slowdown import Outlook

_MARGIN = 0.04  # the part of a budget that is kept for the caller's side of the connection
_LUCK = 0.85  # a job has a fair chance if it would be on time with the device this much faster than likely


@dataclass(slots=True)
class Planner(Generic[Job]):
    """Lays out agendas for the device as it is at one moment."""

    now_ms: float
    rates: Mapping[Queue, Rates]
    outlook: Outlook
    spent_ms: Mapping[StepPlan[Job], float]  # the time that each begun step has had so far
    # Shares inside their reservation: no job that has time to wait is piggybacked on their steps.
    sheltered: Collection[str] = ()

    def weigh(
        self,
        promised: list[JobState[Job]],
        newcomers: list[JobState[Job]],
        holds: Sequence[HeldTime],
        wait_ms: float = 0,
        first: StepPlan[Job] | None = None,
    ) -> tuple[Verdict, Agenda[Job]]:
        """Decides whether the newcomers fit, supposing that nothing starts for `wait_ms`, and that the step `first`
        ends before any other."""
        caution = Caution(self.outlook.high, self.outlook.stall_ms, _MARGIN)
        agenda = self._lay_out(promised + newcomers, caution, holds, wait_ms, first)
        return self._judge(agenda, newcomers, is_crowded=bool(promised or holds or first)), agenda

    def extend(self, agenda: Agenda[Job], newcomers: list[JobState[Job]], wait_ms: float) -> Verdict | None:
        """Accepts the newcomers if they fit at the end of an earlier agenda. If not, they may still fit in a new one.

        The requests of a burst are not read in the order of their arrival, so they may be a little out of order."""
        due_ms, start_ms = newcomers[0].due_ms, self.now_ms + wait_ms
        if due_ms is None or due_ms < agenda.last_due_ms - (due_ms - start_ms) / 10:
            return None
        agenda.delay_until(start_ms)
        for entry in newcomers:
            agenda.add(due_ms, entry)
        return None if (verdict := self._judge(agenda, newcomers, True)).refusal else verdict

    def _judge(self, agenda: Agenda[Job], newcomers: list[JobState[Job]], is_crowded: bool) -> Verdict:
        promise, caution = newcomers[0].promise, agenda.caution
        assert promise
        if promise.pace_ms and agenda.pace_load > 1:
            return Verdict("pace", promise.pace_ms * agenda.pace_load, is_crowded)
        if promise.due_ms is None:  # it asks only for a pace, so the other streams are safe if all the paces fit
            budget_ms, harmed = 0.0, [entry for entry in agenda.late if not entry.pacing]
        else:  # a job that is due before the newcomers is never delayed by them, so it may be at risk already
            budget_ms = promise.due_ms - promise.arrived_ms
            harmed = [entry for entry in agenda.late if self._deadline(entry) >= promise.due_ms]
        if harmed:
            short_ms = -min(agenda.slack_ms[entry] for entry in harmed) / (1 - sum(hold.part for hold in agenda.holds))
            needed_ms = caution.budget_leaving(budget_ms - caution.guard_ms(budget_ms) + short_ms)
            return Verdict("time", needed_ms, is_crowded)
        return Verdict(
            None, None if promise.due_ms is None else budget_ms - min(map(agenda.slack_ms.__getitem__, newcomers))
        )

    def choose(self, promised: list[JobState[Job]]) -> tuple[Agenda[Job], list[JobState[Job]]]:
        """Returns the most cautious agenda that keeps every deadline. If none does, it returns one that keeps as many
        as it can, together with the jobs that it leaves out."""
        likely, high, stall_ms = self.outlook.likely, self.outlook.high, self.outlook.stall_ms
        most_cautious = Caution(high * 1.5, stall_ms * 2, _MARGIN * 2, keeps_steps_short=True)
        agenda = self._lay_out(promised, most_cautious, until_late=1)
        if not agenda.late:
            return agenda, []
        for caution in (
            Caution(high, stall_ms, _MARGIN),
            Caution((high + likely) / 2, stall_ms / 2, _MARGIN / 2),
            Caution(likely),
        ):
            agenda = self._lay_out(promised, caution, until_late=2)
            if not agenda.late or self._only_the_first_is_at_risk(agenda):
                return agenda, []

        # Streams that cannot keep their pace are never dropped, and do best in one batch.
        last_hope = Caution(likely, keeps_steps_short=True, keeps_paces=not any(entry.pacing for entry in agenda.late))
        lost: list[JobState[Job]] = []
        while True:
            more = 1 + len(lost) // 2  # more each time, so that few agendas are laid out if many are late
            agenda = self._lay_out([entry for entry in promised if entry not in lost], last_hope, until_late=more)
            if not (late := [entry for entry in agenda.late if not entry.pacing]):
                return agenda, lost
            lost += late[:more]

    def _only_the_first_is_at_risk(self, agenda: Agenda[Job]) -> bool:
        """Whether only the most urgent job is late, and still has a fair chance. Nothing is piggybacked on a late job's
        steps, so a less cautious agenda would not help it."""
        first, slack_ms = next(iter(agenda.slack_ms.items()))
        left_ms = self._deadline(first) - self.now_ms
        likely_ms = (left_ms - slack_ms) * self.outlook.likely / agenda.caution.slowdown
        return agenda.late == [first] and likely_ms * _LUCK < left_ms

    def _lay_out(
        self,
        promised: list[JobState[Job]],
        caution: Caution,
        holds: Sequence[HeldTime] = (),
        wait_ms: float = 0,
        first: StepPlan[Job] | None = None,
        until_late: float = math.inf,
    ) -> Agenda[Job]:
        """It is left unfinished once so many jobs are late, unless some have a pace. When time is short, the device
        would otherwise wait for several whole agendas that come to nothing."""
        start_ms, due = self.now_ms + wait_ms, {}
        agenda = Agenda(start_ms, self.rates, caution, self.outlook, self.spent_ms, holds, self.sheltered)
        if first:
            agenda.add_rest_of(first)
        for entry in promised:
            if entry.due_ms is None or entry.held:  # a stream with a pace, which could start at any time
                agenda.pacing.add(entry, 0)
            else:
                due[entry] = self._deadline(entry) if entry.pacing else entry.due_ms
        has_paces = any(entry.pacing for entry in due)
        for entry in sorted(due, key=due.__getitem__):
            agenda.add(due[entry], entry)
            if len(agenda.late) >= until_late and not has_paces:
                break
        return agenda

    def _deadline(self, entry: JobState[Job]) -> float:
        """A stream that has fallen behind goes on at least at its pace, but pushes nobody aside to catch up."""
        assert entry.promise and entry.due_ms is not None
        if entry.pacing and entry.promise.pace_ms and entry.due_ms < self.now_ms:
            return self.now_ms + entry.promise.pace_ms
        return entry.due_ms
