"""The runner of a program that takes sequences whole: texts, windows of audio, tiles of an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Program, Span, Step
from substrate.compiler.formats import MAX_ROWS, round_up
from substrate.core.errors import SubstrateError
from substrate.core.faults import without_frames
from substrate.engine.contract import Job, Runner, adapted
from substrate.engine.scheduler.jobs import Demand, EncoderTask, Queue

_LONG_PROBE = 1024  # rows at which attention is a large part of a step


class EncoderJob(Job, Protocol):
    def encoder_spans(self) -> Sequence[Span]:
        """The sequences of its next encoder task; none, if that is no longer needed."""

    def commit_encoded(self, output: NDArray[np.float32]) -> None: ...


@dataclass(frozen=True, slots=True)
class EncoderBatch:
    step: Step
    spans: dict[EncoderJob, Sequence[Span]]

    @property
    def rows(self) -> int:
        return sum(len(span.tokens) for spans in self.spans.values() for span in spans)

    def commit(self) -> dict[Job, SubstrateError]:
        output, failures = self.step.output(), dict[Job, SubstrateError]()
        # A pooled sequence gives one row. Any other gives rows in proportion to its length.
        is_pooled, all_rows, given = len(output) == sum(map(len, self.spans.values())), self.rows, len(output)
        for job, spans in self.spans.items():
            count = len(spans) if is_pooled else sum(len(span.tokens) for span in spans) * given // all_rows
            own, output = output[:count], output[count:]
            try:
                check_finite(own)
                if spans:
                    job.commit_encoded(own)
            except SubstrateError as error:
                failures[job] = without_frames(error)
        return failures


def check_finite(output: NDArray[Any]) -> None:
    if not np.isfinite(output).all():
        raise SubstrateError("the model's output is not finite; its weights may be damaged")


class Encoder(Runner):
    program: Program

    def __init__(self, program: Program) -> None:
        self.program = program
        limits, buckets = program.limits, tuple(program.buckets)
        self.queue = Queue(limits.max_rows, limits.max_spans, can_pause=program.can_pause, buckets=buckets)
        if not buckets:  # a GPU's products go on gaining from more rows
            self.queue.joined_rows = 2 * MAX_ROWS

    def encoder_task(self, lengths: Sequence[int], count: int = 1) -> EncoderTask:
        """A task of `count` steps, each of which has sequences of these lengths."""
        return EncoderTask(self.queue, sum(lengths), sum(n * n for n in lengths) / sum(lengths), count)

    def batch(self, turns: Sequence[tuple[EncoderJob, int]]) -> EncoderBatch:
        spans = {job: job.encoder_spans() for job, _ in turns}
        return EncoderBatch(self.program.prepare([adapted(x, job) for job, own in spans.items() for x in own]), spans)

    def probes(self) -> list["_Probe"]:
        context, edges = self.program.limits.context, self.queue.bucket_edges
        # The largest image takes seconds, so its cost is inferred from smaller ones.
        if self.program.limits.takes_any_size:
            sizes = {self._part_of_context(divisor) for divisor in (64, 16, 4)} | {
                rows for rows in edges if rows <= context
            }
            return [_Probe(self, [round_up(rows, self.program.limits.row_stride)]) for rows in sorted(sizes)]
        if self.program.limits.features:  # media come in one size
            counts = sorted({1, *(rows // context for rows in edges if rows >= context)})
            return [_Probe(self, [context] * count) for count in counts]
        if not edges:
            shapes = [(4, 1), (16, 1), (16, 16), (384, 1), *[(_LONG_PROBE, 1)] * (context > _LONG_PROBE)]
            return [_Probe(self, [min(n, context)] * count) for n, count in shapes]
        # The last probe has as many rows as the one before, in longer sequences. So the difference between their times
        # is what attention costs.
        shapes = [*((rows, min(64, context)) for rows in edges), (edges[-1], context)]
        return [_Probe(self, [min(n, rows - start) for start in range(0, rows, n)]) for rows, n in shapes]

    def probe(self) -> "_Probe":
        limits = self.program.limits
        if limits.takes_any_size:
            return _Probe(self, [self._part_of_context(64)])
        return _Probe(self, [limits.context if limits.features else min(16, limits.context)])

    def _part_of_context(self, divisor: int) -> int:
        return round_up(-(-self.program.limits.context // divisor), self.program.limits.row_stride)


class _Probe(Job):
    def __init__(self, encoder: Encoder, lengths: list[int]) -> None:
        self._program, self._lengths = encoder.program, lengths
        self._demand: Demand | None = Demand(encoder_task=encoder.encoder_task(lengths))

    def demand(self) -> Demand | None:
        return self._demand

    def encoder_spans(self) -> list[Span]:
        cross_kv = self._program.new_cross_kv()  # nobody reads the result, so its sequences can share one

        def span(rows: int) -> Span:
            features = self._program.limits.features
            given = np.ones((rows, features[1]), features[0]) if features else None
            filled = self._program.limits.max_cross_filled
            return Span([0] * rows, features=given, cross_kv=cross_kv, cross_filled=filled)

        return list(map(span, self._lengths))

    def commit_encoded(self, output: NDArray[np.float32]) -> None:
        self._demand = None
