"""One request in the engine: its jobs, what they have made since the last report, and where its time has gone."""

import asyncio
from typing import TYPE_CHECKING, Any

from substrate.core.errors import Failure, SubstrateError
from substrate.core.requests import Usage
from substrate.core.shares import SERVER_SHARE
from substrate.core.traces import Estimate
from substrate.engine.protocol import Progress, Submit
from substrate.engine.scheduler.jobs import Demand, Promise
from substrate.ipc.parcels import NOTHING, pack

if TYPE_CHECKING:
    from substrate.engine.contract import Job

_PROBE = Submit(0, 0, None, NOTHING, SERVER_SHARE, 0, None, None, False, 0, False)


class EngineRequest:
    """Without `terms` it is one of the engine's own probes, which is reported to nobody."""

    error: SubstrateError | None = None
    was_accepted = has_begun = has_output = has_sent_output = has_ended = is_held = False
    output_bytes = 0
    predicted_ms: float | None = None
    estimate: Estimate | None = None
    queue_ms = compute_ms = device_ms = busy_ms = waiting_since_ms = 0.0
    making: asyncio.Future[Any] | None = None  # the making of its jobs, if that is done in a thread
    deadline: asyncio.TimerHandle | None = None
    ended: asyncio.Future[None] | None = None  # for the engine itself to wait on

    def __init__(self, terms: Submit = _PROBE, speculates: bool = False) -> None:
        self.terms, self.speculates = terms, speculates
        self.jobs: set[Job] = set()  # those that have not ended
        self.usage = Usage()
        self.outputs: list[Any] = []

    @property
    def is_promised(self) -> bool:
        return self.terms.due_ms is not None or bool(self.terms.pace_ms)

    def emit(self, output: object, size: int = 0) -> None:
        """Adds an output to the next report. It must not change until then. For a large one, give its `size` in
        bytes."""
        if self.has_ended:  # its step was still running, and its last report may not have left yet
            return
        self.outputs.append(output)
        self.has_output, self.output_bytes = True, self.output_bytes + size

    def promise_for(self, job: "Job", demand: Demand) -> Promise | None:
        if not self.is_promised:
            return None
        terms, (needed, most) = self.terms, job.outputs
        outputs = 1 if terms.streamed else min(max(needed, terms.expected_outputs), most)
        final_length = demand.length + (most if terms.pace_ms else outputs) - 1
        return Promise(terms.arrived_ms, terms.due_ms, outputs, final_length, terms.pace_ms or job.pace_ms)

    def note_run(self, started_ms: float, stopped_ms: float, device_ms: float) -> None:
        self.queue_ms += max(started_ms - self.waiting_since_ms, 0)
        self.compute_ms += stopped_ms - started_ms
        self.device_ms += device_ms
        self.waiting_since_ms = stopped_ms

    def take_progress(self) -> Progress:
        outputs, self.outputs = self.outputs, []
        self.has_sent_output = self.has_output
        return Progress(
            self.terms.number,
            self.was_accepted,
            self.has_begun,
            pack(outputs) if outputs else None,
            self.usage.output_tokens,
            self.usage.cached_tokens,
            self.predicted_ms,
            self.estimate,
            self.queue_ms,
            self.compute_ms,
            self.device_ms,
            self.busy_ms,
            self.has_ended,
            Failure.of(self.error) if self.error else None,
        )
