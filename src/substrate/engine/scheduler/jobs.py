"""All that the scheduler knows of the work: rows to compute, pages to hold, and times to keep."""

import math
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from substrate.core.shares import SERVER_SHARE
from substrate.core.traces import Estimate

Job = TypeVar("Job")
# Only an upstream gives the last two. With "harm", the request would make others late whatever its own budget is. With
# "unmeasured", nothing is known of the upstream's speed yet.
Refusal = Literal["queue", "unready", "time", "pace", "pages", "share", "reserved", "harm", "unmeasured"]


@dataclass(eq=False)
class Queue:
    """One program, as the scheduler knows it. Only jobs of the same queue can share a step."""

    max_rows: int
    max_outputs: int
    page_rows: int = 1
    pages: int = 2**31  # changes as models come and go; the default is for a program with no cache
    # Another runtime runs it, so its costs fit no formula of ours, and only one of its steps can be under way at a
    # time.
    foreign: bool = False
    # For each table of the cache, how many of a sequence's latest positions it keeps; 0 keeps all.
    windows: tuple[int, ...] = (0,)
    can_pause: bool = True  # if not, a step runs to its end, and only a run of repeats can be cut short
    buckets: tuple[int, ...] = ()  # a GPU's batch buckets, ascending: past each, a step's cost may jump
    bends: tuple[int, ...] = ()  # without buckets, the numbers of rows between which the cost is nearly linear
    state_pages: int = 0  # the pages that a sequence holds for recurrent states, whatever its length
    task_rows: int = 0  # one caller's encoder tasks are worth joining up to this many rows; calibration sets it
    # Past this many rows a step takes no further encoder task, since that would only delay the first.
    joined_rows: float = math.inf

    @property
    def bucket_edges(self) -> list[int]:
        """The fewest and the most rows of each bucket. A step's cost is close to a straight line between them."""
        edges = {*self.buckets, *(bucket + 1 for bucket in self.buckets)} or {*self.bends}
        return sorted(rows for rows in (edges and {1, *edges}) if rows <= self.max_rows)

    def pages_for(self, length: int) -> int:
        """The most pages that a sequence holds on its way to this length."""
        pages, held = -(-length // self.page_rows), self.state_pages * (length > 0)
        for window in self.windows:
            # A step's rows together attend to a window and a step's worth of positions. In the worst case, the first of
            # those is the last of its page.
            held += min(pages, 1 - (2 - window - self.max_rows) // self.page_rows) if window else pages
        return held


@dataclass(frozen=True, slots=True)
class EncoderTask:
    """Work in an encoder: `count` steps one after another, each with `rows` rows that cannot be cut and need no
    pages."""

    queue: Queue
    rows: int
    keys: float  # how many keys a row attends to, on average
    count: int = 1


@dataclass(slots=True)  # a step makes one for each job while the device waits, and a frozen one is slower to make
class Demand:
    """What a job can do now: an encoder task, and then rows in its own queue, the last of which gives an output.

    After any step it may demand something else.
    """

    rows: int = 0
    length: int = 0  # the sequence's length once these rows are done, which its pages must hold
    dense: bool = False  # every row gives an output
    encoder_task: EncoderTask | None = None
    later: tuple[EncoderTask, ...] = ()  # an estimate of the encoder tasks that it will demand after its outputs
    expects: int | None = None  # the outputs still to be promised, for a job that learns their number as it goes
    # A job with one row to do may take more for draft tokens. For each of those, this has the chance that it gives an
    # output.
    draft_chances: tuple[float, ...] = ()
    draft: "Draft | None" = None
    # How many one-row steps the device could run after the next one without Python, if the job is given the pages.
    repeats: int = 0
    is_whole: bool = False  # its rows must all be in one step
    uncut: tuple[range, ...] = ()  # runs of positions, within which no step may end
    # These two are for a paced stream whose outputs are encoder tasks, such as spoken sentences. One is a typical task.
    # The other is when the next task is due, since the outputs play for different lengths of time.
    each_output: EncoderTask | None = None
    due_ms: float | None = None

    def cut(self, position: int, rows: int) -> int:
        """How many of `rows` rows from `position` on a step can take, without ending inside an uncut run."""
        inside = (run for run in self.uncut if run.start < position + rows < run.stop)
        return next((max(run.start - position, 0) for run in inside), rows)

    def least(self, position: int) -> int:
        """The fewest rows that a step can take from `position` on."""
        return next((run.stop - position for run in self.uncut if position in run), 1)

    @property
    def encoder_tasks(self) -> list[EncoderTask]:
        return [self.encoder_task, *self.later] if self.encoder_task else [*self.later]

    @property
    def encoder_queues(self) -> list[Queue]:
        return [task.queue for task in self.encoder_tasks]

    @property
    def all_rows(self) -> int:
        return self.rows + sum(task.rows * task.count for task in self.encoder_tasks)


@dataclass(frozen=True, slots=True)
class Draft:
    """A job's offer to run its draft model: once `demand` is met in that model's queue, the job has one more draft
    token."""

    queue: Queue
    demand: Demand
    chance: float  # that the draft token gives an output
    horizon: int  # if the draft model must first catch up, that cost is spread over this many drafts


@dataclass(frozen=True, slots=True)
class Promise:
    """What a job asks to be sure of. Times are milliseconds on the clock that the scheduler is told."""

    arrived_ms: float
    due_ms: float | None  # when the first `outputs` outputs are due; with None, they are best effort
    outputs: int
    final_length: int  # the longest that its sequence gets while the promise lasts
    pace_ms: float | None = None  # each later output is due this long after the one before


@dataclass(frozen=True, slots=True)
class Verdict:
    refusal: Refusal | None = None
    # About the least budget that would be accepted, or for a refused pace, the least pace.
    predicted_ms: float | None = None
    is_crowded: bool = False  # it was weighed beside other promises or reservations, and not by itself
    # For this long, the share's requests that are no smaller and have no more time are refused too.
    stands_ms: float = 0.0
    estimate: Estimate | None = None  # for its trace


@dataclass(eq=False, slots=True)
class StepPlan(Generic[Job]):
    """One step, from when it is planned until it ends. A paused one is handed out again."""

    queue: Queue
    turns: dict[Job, int]  # each job's number of rows
    work: tuple[float, ...]  # see costs.work_of
    repeats: int = 0  # the device may run it this many more times, feeding each job's output into its next row
    spent_ms: float = 0.0  # on the device, before its present run
    as_planned: bool = True  # False if it has other rows than were planned, so its time says nothing of the costs
    short_runs: int = 0  # how many of its runs were so short that stopping and starting took much of the time
    dropped: bool = False  # it is thrown away as soon as it pauses

    @property
    def was_timed_well(self) -> bool:
        return self.short_runs <= 1


@dataclass(eq=False, slots=True)
class JobState(Generic[Job]):
    """A job's state inside the scheduler."""

    job: Job
    queue: Queue  # its own queue, in which it holds pages
    demand: Demand
    rank: int  # the rows served before it came, plus its own: short jobs overtake long ones, but not for ever
    promise: Promise | None = None
    share: str = SERVER_SHARE
    due_ms: float | None = None  # by when its sequence must have grown to `due_length`
    due_length: int = 0
    pacing: bool = False  # it is a paced stream that has begun, so what is due is its next output
    pages: int = 0
    length_ahead: int = 0  # it was given pages for repeats, and so for at least this many positions
    promised_pages: int = 0  # the most pages that it may need while its promise lasts
    is_live: bool = False  # its result grows stale while it runs
    held: bool = False
    plan: StepPlan[Job] | None = None  # the running or paused step that it is in
    cancelled: bool = False  # it stays until its step stops, since that step still writes to its pages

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
