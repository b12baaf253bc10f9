"""Spends a step's spare arithmetic on draft tokens.

A step of few streams waits for memory, so a further row costs little. A row for a draft of a stream's next output
gives the one after it too, if the draft was right. It is taken only if it promises outputs at a better rate than the
step has without it, and only in time that no promise needs. No agenda counts on one, so a wrong one makes nobody late.
"""

from collections.abc import Mapping
from typing import Generic

from substrate.engine.scheduler.costs import Rates, work_of
from substrate.engine.scheduler.jobs import Draft, Job, JobState, Queue, StepPlan

# A draft token must promise this many times the step's rate, since both its chance and its cost are estimates.
_MARGIN = 1.2


def plan_step(
    queue: Queue, turns: Mapping[JobState[Job], int], rates: Mapping[Queue, Rates], limit_ms: float
) -> StepPlan[Job]:
    """Returns the step, with the draft tokens that are worth their time. If it is worth running the draft model for
    more of them first, it returns that step instead."""
    if any(entry.demand.draft_chances or entry.demand.draft for entry in turns):
        step = _SpeculativeStep(queue, dict(turns), rates[queue], limit_ms)
        step.take_draft_tokens()
        if drafting := step.draft(rates):
            return drafting
        turns = step.turns
    work = work_of(((entry.demand, rows) for entry, rows in turns.items()), queue.windows)
    return StepPlan(queue, {entry.job: rows for entry, rows in turns.items()}, work)


class _SpeculativeStep(Generic[Job]):
    def __init__(self, queue: Queue, turns: dict[JobState[Job], int], rates: Rates, limit_ms: float) -> None:
        self.turns, self._rates = turns, rates
        self._streams = [entry for entry in turns if entry.demand.rows == 1]
        outputs = sum(rows if entry.demand.dense else 1 for entry, rows in turns.items())
        self._rows = sum(turns.values())
        self._free_rows = min(queue.max_rows - self._rows, queue.max_outputs - outputs)
        work = work_of(((entry.demand, rows) for entry, rows in turns.items()), queue.windows)
        self._room_ms = min(limit_ms, rates.longest_ms()) - rates.of(work)
        # The rate to beat is the streams' own, as if no prompt shared their step.
        self._outputs: float = len(self._streams)
        self._ms = rates.step_ms + sum(rates.turn_ms(1, x.demand.length, 1, n) for n, x in enumerate(self._streams))

    def take_draft_tokens(self) -> None:
        """A stream's chances only fall, so its draft tokens are taken in their order."""
        offers = [(chance, entry) for entry in self._streams for chance in entry.demand.draft_chances]
        for chance, entry in sorted(offers, key=lambda offer: -offer[0]):
            if self._free_rows and (ms := self._row_ms(entry, 0)) <= self._room_ms and self._pays(chance, ms):
                self.turns[entry] += 1
                self._rows, self._free_rows, self._room_ms = self._rows + 1, self._free_rows - 1, self._room_ms - ms
                self._outputs, self._ms = self._outputs + chance, self._ms + ms

    def draft(self, rates: Mapping[Queue, Rates]) -> StepPlan[Job] | None:
        """Returns a step of the draft model, if one is worth its time. A step that has a prompt never waits for one."""
        if len(self._streams) < len(self.turns):
            return None
        drafts: dict[JobState[Job], tuple[Draft, int]] = {}
        chance = ms = rows = 0.0
        for entry in self._streams:
            draft = entry.demand.draft
            if not draft or self.turns[entry] <= len(entry.demand.draft_chances) or len(drafts) == self._free_rows:
                continue
            own, behind, length = rates[draft.queue], draft.demand.rows, draft.demand.length
            added_ms = own.turn_ms(1, length, 1) + self._row_ms(entry, len(drafts))
            added_ms += own.turn_ms(behind - 1, length - 1, 0) / draft.horizon if behind > 1 else 0
            in_time = (self._room_ms - own.step_ms) / own.turn_ms(1, length, 1)
            taken = int(min(behind, min(draft.queue.max_rows, in_time) - rows))
            if taken > 0 and self._pays(draft.chance, added_ms):
                drafts[entry] = draft, taken
                chance, ms, rows = chance + draft.chance, ms + added_ms, rows + taken
        if not drafts:
            return None
        queue = next(iter(drafts.values()))[0].queue  # the jobs of one queue all draft in the same other
        work = work_of(((draft.demand, taken) for draft, taken in drafts.values()), queue.windows)
        if rates[queue].of(work) > self._room_ms or not self._pays(chance, ms + rates[queue].step_ms):
            return None
        return StepPlan(queue, {entry.job: taken for entry, (_, taken) in drafts.items()}, work)

    def _row_ms(self, entry: JobState[Job], after: int) -> float:
        """The time of one more row of a stream, once `after` other rows have been added."""
        rates, length, beside = self._rates, entry.demand.length, self._rows + after - 1
        return rates.turn_ms(2, length, 2, beside) - rates.turn_ms(1, length, 1, beside)

    def _pays(self, outputs: float, ms: float) -> bool:
        return outputs * self._ms > _MARGIN * ms * self._outputs
