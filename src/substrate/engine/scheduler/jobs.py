"""All that the scheduler knows of the work: rows to compute, pages to hold, and times to keep."""

import math
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from substrate.core.shares import SERVER_SHARE
from substrate.core.traces import Estimate

Job = TypeVar("Job")
# The last two are an upstream's: it would make others late whatever its own budget; nothing is known of its speed.
Refusal = Literal["queue", "unready", "time", "pace", "pages", "share", "reserved", "harm", "unmeasured"]


@dataclass(eq=False)
class Queue:
    """One program. Only jobs of the same queue can share a step."""

    max_rows: int
    max_outputs: int
    page_rows: int = 1
    pages: int = 2**31  # changes as models come and go; as good as endless, for a program with no cache
    foreign: bool = False  # another runtime's: its costs follow no law of ours, and it holds one begun step at a time
    windows: tuple[int, ...] = (0,)  # a sequence has pages in each table, for so many of its latest positions; 0 is all
    can_pause: bool = True  # or a step that has begun runs to its end, and only a run of repeats can be cut short
    buckets: tuple[int, ...] = ()  # the numbers of rows, ascending, past which a step's cost may jump
    bends: tuple[int, ...] = ()  # or, without buckets, those between which its cost is close to a straight line
    state_pages: int = 0  # that a sequence holds whatever its length
    task_rows: int = 0  # encoder tasks are worth joining up to so many rows; known once its costs are
    joined_rows: float = math.inf  # a step takes no further encoder task past so many, since the first would only wait

    @property
    def bucket_edges(self) -> list[int]:
        """The fewest and the most rows of each bucket. A step's cost is close to a straight line between them."""
        edges = {*self.buckets, *(bucket + 1 for bucket in self.buckets)} or {*self.bends}
        return sorted(rows for rows in (edges and {1, *edges}) if rows <= self.max_rows)

    def pages_for(self, length: int) -> int:
        """The most that a sequence holds on its way to this length."""
        pages, held = -(-length // self.page_rows), self.state_pages * (length > 0)
        for window in self.windows:
            # What a step's rows see between them may begin on the last position of a page.
            held += min(pages, 1 - (2 - window - self.max_rows) // self.page_rows) if window else pages
        return held


@dataclass(frozen=True, slots=True)
class EncoderTask:
    """`count` turns in a queue, one after another, each of `rows` rows that cannot be cut and need no pages."""

    queue: Queue
    rows: int
    keys: float  # that a row attends to, on average
    count: int = 1


@dataclass(frozen=True, slots=True)
class Demand:
    """What a job can do now: an encoder task, and then rows in its own queue, the last of which gives an output.

    After any step it may demand something else.
    """

    rows: int = 0
    length: int = 0  # of its sequence once these rows are done, which is what its pages must hold
    dense: bool = False  # every row gives an output
    encoder_task: EncoderTask | None = None
    later: tuple[EncoderTask, ...] = ()  # an estimate of what it will demand after its outputs
    expects: int | None = None  # the outputs still to be promised, for a job that learns their number as it goes
    # With one row to do, it may take more, for draft tokens: for each, the chance that it gives an output.
    draft_chances: tuple[float, ...] = ()
    draft: "Draft | None" = None
    # Further one-row steps that it could take after its next, with no Python, if it is given the pages.
    repeats: int = 0
    is_whole: bool = False  # its rows are of no use in a step that has no time for them all
    uncut: tuple[range, ...] = ()  # runs of positions, within which no step may end
    # Of a paced stream whose outputs are encoder tasks: a usual one, and, since they last unequally, when this is due.
    each_output: EncoderTask | None = None
    due_ms: float | None = None

    def cut(self, position: int, rows: int) -> int:
        """The most of so many rows from `position` on that a step can take."""
        inside = (run for run in self.uncut if run.start < position + rows < run.stop)
        return next((max(run.start - position, 0) for run in inside), rows)

    def least(self, position: int) -> int:
        """The fewest rows that a step can take from there."""
        return next((run.stop - position for run in self.uncut if position in run), 1)

    @property
    def encoder_queues(self) -> list[Queue]:
        return [encoder_task.queue for encoder_task in (self.encoder_task, *self.later) if encoder_task]

    @property
    def all_rows(self) -> int:
        return self.rows + sum(
            encoder_task.rows * encoder_task.count for encoder_task in (self.encoder_task, *self.later) if encoder_task
        )


@dataclass(frozen=True, slots=True)
class Draft:
    """An offer: once this demand is met in another queue, the job has one more draft token."""

    queue: Queue
    demand: Demand
    chance: float
    horizon: int  # if it has more than one row to do there, those also serve about so many later drafts


@dataclass(frozen=True, slots=True)
class Promise:
    """What a job asks to be sure of. Times are milliseconds on the clock that the scheduler is told."""

    arrived_ms: float
    due_ms: float | None  # for the first `outputs` outputs; with none, those are best effort
    outputs: int
    final_length: int  # the longest that its sequence gets while the promise lasts
    pace_ms: float | None = None  # each later output is due this long after the one before


@dataclass(frozen=True, slots=True)
class Verdict:
    refusal: Refusal | None = None
    predicted_ms: float | None = None  # about the least budget that would be taken; for a refused pace, pace
    is_crowded: bool = False  # it was weighed beside other promises or reservations, and not by itself
    stands_ms: float = 0.0  # for so long, its share's requests that are no smaller and have no more time are refused
    estimate: Estimate | None = None  # for its trace


@dataclass(eq=False, slots=True)
class StepPlan(Generic[Job]):
    """One step, from when it is planned until it ends. A paused one is handed out again."""

    queue: Queue
    turns: dict[Job, int]  # each job's number of rows
    work: tuple[float, ...]  # see costs.work_of
    repeats: int = 0  # the device may run it so many further times, feeding each job's output into its next row
    spent_ms: float = 0.0  # on the device, before its present run
    as_planned: bool = True  # or its time so far teaches nothing
    slivers: int = 0  # runs so short that stopping and starting took much of them
    dropped: bool = False  # it is thrown away as soon as it pauses

    @property
    def was_timed_well(self) -> bool:
        return self.slivers <= 1


@dataclass(eq=False, slots=True)
class JobState(Generic[Job]):
    """A job's state inside the scheduler."""

    job: Job
    queue: Queue  # its own, where it holds pages
    demand: Demand
    rank: int  # the rows served at its arrival, plus its own: short jobs overtake long ones, but not for ever
    promise: Promise | None = None
    share: str = SERVER_SHARE
    due_ms: float | None = None  # by when its sequence must have grown to `due_length`
    due_length: int = 0
    pacing: bool = False  # what is due is the next output of a stream that has begun
    pages: int = 0
    length_ahead: int = 0  # its pages hold at least so many positions, since it was given them for repeats
    promised_pages: int = 0  # the most that it may need while its promise lasts
    is_live: bool = False  # its result grows stale while it runs
    held: bool = False
    plan: StepPlan[Job] | None = None  # the running or paused step that it is in
    cancelled: bool = False  # but kept, since that step still writes to its pages

    @property
    def next_queue(self) -> Queue:
        return self.demand.encoder_task.queue if self.demand.encoder_task else self.queue

    def after_step(self, now_ms: float) -> None:
        """Once what was due is done, a pace sets the next deadline, and any other job goes on as best effort."""
        if self.promise and self.demand.due_ms is not None:
            self.due_ms, self.pacing = self.demand.due_ms, True
            return
        if self.demand.expects is not None:
            self.due_length = self.demand.length + self.demand.expects
        if not self.promise or (done := self.demand.length - self.due_length + 1) <= 0:
            return
        if self.promise.pace_ms:
            self.due_ms = (now_ms if self.due_ms is None else self.due_ms) + done * self.promise.pace_ms
            self.due_length += done
            self.pacing = True
        else:
            self.promise = self.due_ms = None
