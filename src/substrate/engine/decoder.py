"""The runner of a program that continues sequences, a token at a time, over a paged cache."""

import bisect
from collections.abc import Sequence as Items
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Program, RepeatedStep, SampledToken, SampleRequest, Span, Step, TokenFeed
from substrate.compiler.formats import PAGE_ROWS
from substrate.compiler.limits import Limits
from substrate.core.errors import SubstrateError
from substrate.core.faults import without_frames
from substrate.core.generation import Sampling
from substrate.engine.contract import Job, Runner, adapted
from substrate.engine.pages import Pages
from substrate.engine.scheduler.jobs import Demand, Queue
from substrate.engine.sequence import Marks, Sequence
from substrate.engine.states import STATES_HELD

_NOT_FINITE = "the model's logits are not finite; its weights may be damaged"
# The length of a probe's long context. A GPU reads the shorter one too quickly for its time to show.
_FAR, _FAR_WITH_BUCKETS = 2048, 32_768


class DecoderJob(Job, Protocol):
    def span(self, rows: int) -> Span: ...

    def commit(self, span: Span, sampled: Items[SampledToken]) -> None:
        """A token for each sample request; but those of its draft tokens, the rows past its demand, may end early."""

    def commit_hidden(self, span: Span, hidden: NDArray[np.float32]) -> None:
        """Just before `commit`, if the program has a second output."""
        return


class RepeatingJob(DecoderJob, Protocol):
    """One whose demand offers repeats."""

    def feed(self, repeats: int) -> TokenFeed:
        """Also takes the pages for those rows, which its next span then lists."""

    def follow(self, sampled: Items[SampledToken]) -> bool:
        """Commits a step of one row for each. False once it can use no more of this run, as after a stop string."""


@dataclass(frozen=True, slots=True)
class DecoderBatch:
    step: Step
    spans: dict[DecoderJob, Span]

    @property
    def rows(self) -> int:
        return sum(len(span.tokens) for span in self.spans.values())

    def commit(self) -> dict[Job, SubstrateError]:
        sampled, hidden, row = iter(self.step.sampled()), self.step.hidden(), 0
        failures: dict[Job, SubstrateError] = {}
        for job, span in self.spans.items():
            own = list(islice(sampled, len(span.requests)))
            try:
                if hidden is not None:
                    job.commit_hidden(span, hidden[row : (row := row + len(span.tokens))])
                job.commit(span, _finite(own, span, job))
            except SubstrateError as error:
                failures[job] = without_frames(error)
        return failures


class RepeatedBatch:
    """A step that the device repeats by itself. What is whole of it can be committed at any time."""

    def __init__(self, step: RepeatedStep, jobs: Items[RepeatingJob]) -> None:
        self.step, self.jobs, self.rows = step, jobs, len(jobs)
        self.steps = 0  # committed so far
        self._following = dict(enumerate(jobs))

    @property
    def is_wanted(self) -> bool:
        """Whether every job can use a further step."""
        return len(self._following) == self.rows

    def commit(self) -> dict[Job, SubstrateError]:
        steps = [self.step.sampled(index) for index in range(self.steps, self.step.steps)]
        self.steps += len(steps)
        failures: dict[Job, SubstrateError] = {}
        for index, job in list(self._following.items()) if steps else ():
            finite = [step[index] for step in steps if step[index].token >= 0]  # any other ends the run
            try:
                if not job.follow(finite):
                    del self._following[index]
                elif len(finite) < len(steps):
                    raise SubstrateError(_NOT_FINITE)
            except SubstrateError as error:
                failures[self._following.pop(index)] = without_frames(error)
        return failures


def _finite(sampled: list[SampledToken], span: Span, job: Job) -> list[SampledToken]:
    """A draft token whose logits are not finite counts as wrong. If it was right, its row fails again as a true one."""
    for index, each in enumerate(sampled):
        if each.token < 0:
            if (demand := job.demand()) and span.requests[index].row >= demand.rows:
                return sampled[:index]
            raise SubstrateError(_NOT_FINITE)
    return sampled


def queue_of(limits: Limits, page_rows: int) -> Queue:
    """A step reads only the experts that its rows choose, so each further row costs less than the one before."""
    bends = (*(rows for shift in range(12) if (rows := 2 << shift) < limits.max_rows), limits.max_rows)
    queue = Queue(limits.max_rows, limits.max_samples, page_rows, windows=limits.windows)
    return replace(queue, state_pages=STATES_HELD * limits.state_pages, bends=bends * limits.has_experts)


def context_of(limits: Limits, pages: int) -> int:
    """The longest sequence that a cache of so many pages can hold."""
    return bisect.bisect(range(1, limits.context + 1), pages, key=queue_of(limits, PAGE_ROWS).pages_for)


def probe_demands(queue: Queue, context: int) -> list[Demand]:
    """Steps whose times tell what each part of a step costs, and what each bucket does."""
    shapes = [(1, 1, False), (8, 8, True), (32, 32, False), (32, 32, True), (1, _FAR, False), (24, _FAR, False)]
    if edges := [rows for rows in queue.bucket_edges if rows <= context]:
        # Each of the others has as many rows as some edge, so the difference is what its outputs or positions cost.
        many, outputs = (max(rows for rows in edges if rows <= most) for most in (128, queue.max_outputs))
        far = _FAR_WITH_BUCKETS if queue.buckets else _FAR
        shapes = [(1, 1, False), (1, far, False), (many, far, False), (outputs, outputs, True)]
        shapes += [(rows, rows, False) for rows in edges[1:]]
    most_rows = {False: min(context, queue.max_rows), True: min(context, queue.max_outputs)}
    return [Demand(min(rows, most_rows[dense]), min(end, context), dense, is_whole=True) for rows, end, dense in shapes]


class Decoder(Runner):
    program: Program

    def __init__(self, program: Program, queue: Queue | None = None, unit: int = 1) -> None:
        """One of the queue's pages stands for `unit` of the program's."""
        self.program = program
        queue = queue or replace(queue_of(program.limits, program.page_rows), pages=program.cache_pages)
        self.queue = replace(queue, can_pause=program.can_pause, buckets=tuple(program.buckets))
        self._unit, self._most = unit, self.queue.pages
        self.pages = Pages(program.cache_pages, program.discard)
        self.allow(program.cache_pages)

    @property
    def pages_held(self) -> int:
        return self.pages.held

    def allow(self, pages: int) -> None:
        if not pages:
            self.pages = Pages(self.program.cache_pages, self.program.discard)
            return
        self.context = context_of(self.program.limits, pages)
        self.queue.pages = min(pages // self._unit, self._most)
        self.pages.allow(pages)

    def sequence(self, tokens: list[int], marks: Marks | None = None, scope: bytes = b"") -> Sequence:
        limits = self.program.limits
        sizes = limits.windows, limits.longrope_threshold, limits.state_pages
        return Sequence(tokens, self.pages, self.program.page_rows, marks, scope, *sizes)

    def batch(self, turns: Items[tuple[DecoderJob, int]]) -> DecoderBatch:
        spans = {job: self._span(job, rows) for job, rows in turns}
        return DecoderBatch(self.program.prepare([span for span in spans.values() if span.tokens]), spans)

    def repeat(self, jobs: Items[RepeatingJob], repeats: int) -> RepeatedBatch:
        feeds, spans = [job.feed(repeats) for job in jobs], [self._span(job, 1) for job in jobs]
        return RepeatedBatch(self.program.prepare_repeated(spans, feeds), jobs)

    def _span(self, job: DecoderJob, rows: int) -> Span:
        span, threshold = adapted(job.span(rows), job), self.program.limits.longrope_threshold
        is_long = threshold and (demand := job.demand()) and demand.length > threshold
        return replace(span, is_long=True) if is_long else span

    def probes(self) -> list["_Probe"]:
        cross_kv = self.program.new_cross_kv()
        return [self._probe(demand, cross_kv) for demand in probe_demands(self.queue, self.context)]

    def probe(self) -> "_Probe":
        return self._probe(Demand(rows := min(8, self.context), rows), self.program.new_cross_kv())

    def _probe(self, demand: Demand, cross_kv: object) -> "_Probe":
        known = self.program.limits.tokens  # equal tokens would choose the same experts
        given = self.program.limits.needs_features and self.program.limits.features
        features = np.zeros((demand.rows, given[1]), given[0]) if given else None
        return _Probe(demand, self.sequence([row % known for row in range(demand.rows)]), cross_kv, features)


class _Probe(DecoderJob):
    """It reads pages as they are, and publishes none."""

    def __init__(self, demand: Demand, sequence: Sequence, cross_kv: object, features: NDArray[Any] | None) -> None:
        self._demand: Demand | None = demand
        self._sequence, self._cross_kv, self._features = sequence, cross_kv, features

    def demand(self) -> Demand | None:
        return self._demand

    def release(self) -> None:
        self._sequence.release()

    def span(self, rows: int) -> Span:
        assert self._demand
        sequence = self._sequence
        sequence.computed = self._demand.length - rows
        sequence.make_room(rows)
        requests = [SampleRequest(row, Sampling(), 0.5) for row in range(0 if self._demand.dense else rows - 1, rows)]
        features = None if self._features is None else self._features[:rows]
        span = Span(sequence.tokens[:rows], sequence.computed, sequence.pages, requests, features, self._cross_kv)
        return replace(span, recurrence=sequence.recurrence(rows, takes_snapshots=False))

    def commit(self, span: Span, sampled: Items[SampledToken]) -> None:
        self._demand = None
