"""Chooses the queue and the rows of jobs that have no deadline. The choice is made afresh for every step."""

from collections.abc import Collection, Sequence

from substrate.engine.scheduler.agenda import PlannedSteps, fit_rows
from substrate.engine.scheduler.costs import Rates
from substrate.engine.scheduler.jobs import Job, JobState, Queue

# While other queues wait, a step is paused after this long. Much less, and refilling the processor's caches would show.
TURN_MS = 25.0
_LIVE_WEIGHT = 7  # so a camera's frame takes a seventh longer beside chat, and not twice as long


class QueueTurns:
    """Shares best-effort time among queues by weight, however long their steps are. An idle queue saves up no time."""

    def __init__(self) -> None:
        self._served_ms: dict[Queue, float] = {}
        self._least_ms = 0.0

    def next(self, waiting: Collection[Queue]) -> Queue | None:
        for queue in waiting:
            self._served_ms[queue] = max(self._served_ms.get(queue, 0), self._least_ms)
        if first := min(waiting, key=self._served_ms.__getitem__, default=None):
            self._least_ms = self._served_ms[first]
        return first

    def charge(self, queue: Queue, ms: float, is_live: bool) -> None:
        self._served_ms[queue] = self._served_ms.get(queue, 0) + ms / (_LIVE_WEIGHT if is_live else 1)

    def forget(self, queue: Queue) -> None:
        self._served_ms.pop(queue, None)


def fill(
    step: PlannedSteps[Job], ready: Sequence[JobState[Job]], rates: Rates, room_ms: float, job_ms: float
) -> dict[Job, int]:
    """Returns each job's rows in the step, after adding as many ready jobs as fit. Jobs that are one row from an output
    go first. Each also takes `job_ms` of the engine's time.

    Where steps cannot pause, no job overtakes one that does not fit. It would use up the time that the other is saving
    for its own step.
    """
    if any(entry.demand.encoder_task for entry in ready):
        return _fill_with_encoder_tasks(step, ready, rates, room_ms, job_ms)
    queue, turns, rows, outputs = step.queue, dict(step.turns), step.rows, step.queue.max_outputs - step.outputs
    streams = [entry for entry in ready if entry.demand.rows == 1]
    prompts = sorted((entry for entry in ready if entry.demand.rows > 1), key=lambda entry: entry.rank)
    most_rows, whole_room_ms = queue.max_rows, room_ms
    for entry in (*streams, *prompts):
        demand, position = entry.demand, entry.demand.length - entry.demand.rows
        if prompts and entry is prompts[0]:  # streams do not count against the longest step, or prompts could starve
            most_rows = rows + rates.chunk_rows(rows) if turns or streams else most_rows
            whole_room_ms = room_ms
            room_ms = min(room_ms, rates.longest_ms(position) - max(step.without_jobs_ms(job_ms), rates.step_ms))
        wanted = min(demand.rows, most_rows - rows, outputs if demand.dense else most_rows) if outputs else 0
        its_room_ms = room_ms
        if outputs and demand.uncut and 1 < (least := demand.least(position)) <= queue.max_rows - rows:
            wanted, its_room_ms = max(wanted, least), whole_room_ms if entry is prompts[0] else room_ms
        taken, given, added_ms = fit_rows(rates, entry, position, wanted, rows, its_room_ms, job_ms)
        if taken and (taken == wanted or not demand.is_whole):
            turns[entry.job] = taken
            rows, outputs, room_ms = rows + taken, outputs - given, room_ms - added_ms
        elif not queue.can_pause:
            break
    return turns


def _fill_with_encoder_tasks(
    step: PlannedSteps[Job], ready: Sequence[JobState[Job]], rates: Rates, room_ms: float, job_ms: float
) -> dict[Job, int]:
    turns, rows = dict(step.turns), step.rows
    to_longest_ms = rates.longest_ms() - max(step.without_jobs_ms(job_ms), rates.step_ms)
    for entry in sorted(ready, key=lambda entry: entry.rank):
        if (
            (encoder_task := entry.demand.encoder_task)
            and rows + encoder_task.rows <= step.queue.max_rows
            and (ms := rates.encoder_ms(encoder_task, rows) + job_ms) <= room_ms
            and (not turns or (ms <= to_longest_ms and rows + encoder_task.rows <= step.queue.joined_rows))
        ):
            turns[entry.job] = encoder_task.rows
            rows, room_ms, to_longest_ms = rows + encoder_task.rows, room_ms - ms, to_longest_ms - ms
        elif not step.queue.can_pause:
            break
    return turns
