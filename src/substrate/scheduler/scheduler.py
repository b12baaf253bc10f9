"""Continuous batching, as a state machine.

There is no window: whatever is ready when a step ends is in the next one. Jobs that are one row from an output go
first, and long jobs are cut into chunks that fit beside them. When pages run out, the youngest job gives its own
back and computes its rows again later.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from substrate.scheduler.jobs import Demand, Lane

Job = TypeVar("Job")

# Enough rows that the products are bound by arithmetic, few enough that the streams in the step barely notice.
CHUNK_BESIDE_STREAMS = 32
MAX_JOBS = 1024


@dataclass(frozen=True, slots=True)
class Plan(Generic[Job]):
    lane: Lane
    turns: list[tuple[Job, int]]  # each with its number of rows
    evicted: list[Job]  # these must free their pages before the step is made


@dataclass(eq=False, slots=True)
class _Entry(Generic[Job]):
    job: Job
    demand: Demand
    rank: int  # the rows served at its arrival, plus its own: short jobs overtake long ones, but not for ever
    pages: int = 0
    held: bool = False


class Scheduler(Generic[Job]):
    def __init__(self, max_jobs: int = MAX_JOBS) -> None:
        self.max_jobs = max_jobs
        self._lanes: dict[Lane, dict[Job, _Entry[Job]]] = {}  # longest unserved first; jobs oldest first
        self._entries: dict[Job, tuple[Lane, _Entry[Job]]] = {}
        self._rows_served = 0

    def admit(self, lane: Lane, demands: dict[Job, Demand]) -> bool:
        """Takes all of a request's jobs, or none if the queue is full."""
        if len(self._entries) + len(demands) > self.max_jobs:
            return False
        for job, demand in demands.items():
            entry = _Entry(job, demand, self._rows_served + demand.rows)
            self._lanes.setdefault(lane, {})[job] = entry
            self._entries[job] = lane, entry
        return True

    def cancel(self, job: Job) -> None:
        lane, _ = self._entries.pop(job)
        del self._lanes[lane][job]
        if not self._lanes[lane]:
            del self._lanes[lane]

    def hold(self, job: Job, held: bool) -> None:
        """A held job gets no rows, and is the first to lose its pages."""
        self._entries[job][1].held = held

    def next_step(self) -> Plan[Job] | None:
        """Lanes take turns."""
        for lane, jobs in self._lanes.items():
            ready, evicted = _give_pages(lane, list(jobs.values()))
            if ready:
                self._lanes[lane] = self._lanes.pop(lane)
                return Plan(lane, _fill_step(lane, ready), evicted)
        return None

    def finished(self, plan: Plan[Job], demands: dict[Job, Demand | None]) -> None:
        """`demands` says what each job of the step wants next; None if it has ended."""
        self._rows_served += sum(rows for _, rows in plan.turns)
        for job, demand in demands.items():
            if demand:
                self._entries[job][1].demand = demand
            else:
                self.cancel(job)


def _give_pages(lane: Lane, entries: list[_Entry[Job]]) -> tuple[list[_Entry[Job]], list[Job]]:
    """The jobs that have the pages to run, and those that lost theirs. The oldest always runs, so all end in time."""
    free = lane.pages - sum(entry.pages for entry in entries)
    victims = sorted((entry for entry in entries if entry.pages), key=lambda entry: entry.held)
    ready: list[_Entry[Job]] = []
    evicted = []
    for entry in entries:
        if entry.held:
            continue
        if len(ready) == lane.max_outputs:
            break
        wanted = lane.pages_for(entry.demand.length) - entry.pages
        # A newcomer leaves a page for each older job to grow into, or it would be evicted again at once.
        spare = 0 if entry.pages else len(ready)
        while wanted + spare > free and victims and victims[-1] is not entry and victims[-1] not in ready:
            victim = victims.pop()
            free, victim.pages = free + victim.pages, 0
            victim.demand = Demand(victim.demand.length, victim.demand.length, victim.demand.dense)
            evicted.append(victim.job)
        if wanted + spare <= free:
            free, entry.pages = free - wanted, entry.pages + wanted
            ready.append(entry)
        elif not entry.pages:
            break  # nobody younger starts before it
    return ready, evicted


def _fill_step(lane: Lane, ready: list[_Entry[Job]]) -> list[tuple[Job, int]]:
    turns = [(entry.job, 1) for entry in ready if entry.demand.rows == 1]
    rows = min(lane.max_rows - len(turns), CHUNK_BESIDE_STREAMS) if turns else lane.max_rows
    outputs = lane.max_outputs - len(turns)
    for entry in sorted((entry for entry in ready if entry.demand.rows > 1), key=lambda entry: entry.rank):
        if not rows or not outputs:
            break
        taken = min(entry.demand.rows, rows, outputs if entry.demand.dense else rows)
        turns.append((entry.job, taken))
        rows, outputs = rows - taken, outputs - (taken if entry.demand.dense else 1)
    return turns
