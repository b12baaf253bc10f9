"""Chooses the rows of jobs that have no deadline. The choice is made afresh for every step."""

import math
from collections.abc import Sequence

from substrate.scheduler.agenda import Stretch, fit_rows
from substrate.scheduler.costs import Rates
from substrate.scheduler.jobs import Entry, Job

# Enough rows that the products are bound by arithmetic, few enough that the streams in the step barely notice.
CHUNK_BESIDE_STREAMS = 32


def fill(step: Stretch[Job], ready: Sequence[Entry[Job]], rates: Rates, room_ms: float = math.inf) -> dict[Job, int]:
    """The step's turns, with as many more as fit. Jobs that are one row from an output go first."""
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
