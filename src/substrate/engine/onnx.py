"""The runner of an ONNX program. A job's turn is one feed of tensors."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from substrate.backends.arrays import as_array, as_tensor
from substrate.backends.onnx.memory import POOL_PAGE_BYTES
from substrate.backends.onnx.messages import SWEEP, Feed
from substrate.backends.onnx.program import OnnxProgram, OnnxStep
from substrate.core.clock import now_ms
from substrate.core.errors import SubstrateError
from substrate.core.faults import without_frames
from substrate.core.tensors import DATATYPES, Tensor, TensorSpec
from substrate.engine.contract import Job, Runner
from substrate.engine.encoder import check_finite
from substrate.engine.scheduler.jobs import Demand, EncoderTask, Queue

_PROBE_EVERY_MS = 10_000  # the least time between two probes, since each is as long as a whole request


class OnnxJob(Job, Protocol):
    def feed(self) -> Feed: ...

    def take(self, outputs: Sequence[Tensor]) -> None: ...


@dataclass(frozen=True, slots=True)
class Example:
    """The shapes of a feed, and its size: any number that the time to run it grows with."""

    inputs: Sequence[TensorSpec]
    size: int


@dataclass(frozen=True, slots=True)
class OnnxBatch:
    runner: "OnnxRunner"
    step: OnnxStep
    turns: Sequence[tuple[OnnxJob, int]]

    @property
    def rows(self) -> int:
        """0 if the step failed or was delayed, so that no costs are learned from its time."""
        result = self.step.result
        usual = not (self.step.delayed or isinstance(result, SubstrateError) or any(feed.error for feed in result))
        return sum(rows for _, rows in self.turns) if usual else 0

    def commit(self) -> dict[Job, SubstrateError]:
        if isinstance(result := self.step.result, SubstrateError):
            return {job: copy.copy(result) for job, _ in self.turns}
        failures: dict[Job, SubstrateError] = {}
        for (job, _), feed in zip(self.turns, result, strict=True):
            try:
                if feed.error:
                    raise self.step.error_for(feed.error)
                self.runner.note_done(job)
                job.take(feed.tensors)
            except SubstrateError as error:
                failures[job] = without_frames(error)
        return failures


class OnnxRunner(Runner):
    program: OnnxProgram

    def __init__(self, program: OnnxProgram, examples: Sequence[Example], max_rows: int = 1) -> None:
        self.program, self.queue = program, Queue(max_rows, max_rows, foreign=True)
        self._latest = examples[0] if examples else None
        self._examples, self._probed_ms = examples, now_ms()

    @property
    def is_down(self) -> bool:
        return self.program.is_down

    def allow(self, pages: int) -> None:
        self.program.allowance.pool.size = pages * POOL_PAGE_BYTES

    def encoder_task(self, size: int, rows: int = 1, count: int = 1) -> EncoderTask:
        rows = min(max(rows, 1), self.queue.max_rows)
        return EncoderTask(self.queue, rows, max(size, 1) / rows, count)

    def batch(self, turns: Sequence[tuple[OnnxJob, int]]) -> OnnxBatch:
        return OnnxBatch(self, self.program.prepare([job.feed() for job, _ in turns]), turns)

    def note_done(self, job: OnnxJob) -> None:
        """Remembers the job's shapes for the probe that follows a refusal. That cannot take the shapes of the refused
        request, which might be of any cost."""
        if (demand := job.demand()) and (encoder_task := demand.encoder_task):
            inputs = [tensor.spec for tensor in job.feed().tensors]
            self._latest = Example(inputs, round(encoder_task.rows * encoder_task.keys))

    def probes(self) -> list[Job]:
        return [_Probe(self, example) for example in self._examples]

    def probe(self) -> Job:
        if now_ms() - self._probed_ms < _PROBE_EVERY_MS:
            return _Probe(self, None)
        self._probed_ms = now_ms()
        return self.usual_probe()

    def usual_probe(self) -> Job:
        return _Probe(self, self._latest)

    def sweep(self) -> Job | None:
        return _Sweep(self, Example((), 1)) if self.program.has_unanswered else None


def finite_arrays(outputs: Sequence[Tensor]) -> list[NDArray[Any]]:
    arrays = list(map(as_array, outputs))
    for array in arrays:
        check_finite(array)
    return arrays


class _Probe(Job):
    def __init__(self, runner: OnnxRunner, example: Example | None) -> None:
        self._inputs = example.inputs if example else ()
        self._demand = Demand(encoder_task=runner.encoder_task(example.size)) if example else None

    def demand(self) -> Demand | None:
        return self._demand

    def feed(self) -> Feed:
        def ones(spec: TensorSpec) -> NDArray[Any]:
            return np.full(spec.shape, "1" if spec.datatype == "BYTES" else 1, DATATYPES[spec.datatype])

        return Feed([as_tensor(spec.name, ones(spec)) for spec in self._inputs])

    def take(self, outputs: Sequence[Tensor]) -> None:
        self._demand = None


class _Sweep(_Probe):
    def feed(self) -> Feed:
        return SWEEP
