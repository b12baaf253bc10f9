"""Chooses the lane and the rows of jobs that have no deadline. The choice is made afresh for every step."""

import math
from collections.abc import Collection, Sequence

from substrate.scheduler.agenda import Stretch, fit_rows
from substrate.scheduler.costs import Rates
from substrate.scheduler.jobs import Entry, Job, Lane

# Enough rows that the products are bound by arithmetic, few enough that the streams in the step barely notice.
CHUNK_BESIDE_STREAMS = 32
# While other lanes wait, a step is paused after this long. Much less, and refilling the processor's caches would show.
TURN_MS = 25.0


class Turns:
    """Lanes share best-effort time equally, however long their steps are. One that was idle has saved none up."""

    def __init__(self) -> None:
        self._served_ms: dict[Lane, float] = {}
        self._least_ms = 0.0

    def next(self, waiting: Collection[Lane]) -> Lane | None:
        for lane in waiting:
            self._served_ms[lane] = max(self._served_ms.get(lane, 0), self._least_ms)
        if first := min(waiting, key=self._served_ms.__getitem__, default=None):
            self._least_ms = self._served_ms[first]
        return first

    def charge(self, lane: Lane, ms: float) -> None:
        self._served_ms[lane] = self._served_ms.get(lane, 0) + ms

    def forget(self, lane: Lane) -> None:
        self._served_ms.pop(lane, None)


def fill(step: Stretch[Job], ready: Sequence[Entry[Job]], rates: Rates, room_ms: float = math.inf) -> dict[Job, int]:
    """The step's turns, with as many more as fit. Jobs that are one row from an output go first."""
    if any(entry.demand.errand for entry in ready):
        return _fill_with_errands(step, ready, rates, room_ms)
    turns, rows, outputs = dict(step.turns), step.lane.max_rows - step.rows, step.lane.max_outputs - step.outputs
    streams = [entry for entry in ready if entry.demand.rows == 1]
    prompts = sorted((entry for entry in ready if entry.demand.rows > 1), key=lambda entry: entry.rank)
    chunk = CHUNK_BESIDE_STREAMS if turns or streams else rows
    for entry in (*streams, *prompts):
        demand = entry.demand
        wanted = min(demand.rows, rows, outputs if demand.dense else rows, chunk if demand.rows > 1 else 1)
        taken, given, added_ms = fit_rows(rates, entry, demand.length - demand.rows, wanted if outputs else 0, room_ms)
        if taken:
            turns[entry.job] = taken
            rows, outputs, room_ms = rows - taken, outputs - given, room_ms - added_ms
            chunk -= taken if demand.rows > 1 else 0
    return turns


def _fill_with_errands(step: Stretch[Job], ready: Sequence[Entry[Job]], rates: Rates, room_ms: float) -> dict[Job, int]:
    turns, rows = dict(step.turns), step.lane.max_rows - step.rows
    for entry in sorted(ready, key=lambda entry: entry.rank):
        if (errand := entry.demand.errand) and errand.rows <= rows and (ms := rates.errand_ms(errand)) <= room_ms:
            turns[entry.job] = errand.rows
            rows, room_ms = rows - errand.rows, room_ms - ms
    return turns
