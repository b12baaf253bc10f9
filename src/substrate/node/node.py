"""The one call that every protocol makes, and the models that it can name."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass

from substrate.backends.contract import Device
from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, UnavailableError
from substrate.core.traces import Trace
from substrate.node import promises
from substrate.node.answer import Answer
from substrate.node.call import Call
from substrate.node.worker import Worker
from substrate.scheduler.jobs import Verdict
from substrate.tasks.contract import Model, Request

# Takes a trace, and the `traceparent` of its request. It must return at once.
Record = Callable[[Trace, str | None], None]


@dataclass(frozen=True)
class Resident:
    name: str
    model: Model
    since: float


class Node:
    """It answers from the moment the server listens: until a model is warm, by saying that it is loading."""

    def __init__(self, name: str, expected: Iterable[str], record: Record) -> None:
        self.name = name
        self._record = record
        self.residents: dict[str, Resident] = {}
        self._loading = set(expected)
        self._worker: Worker | None = None
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._draining = False

    @property
    def fault(self) -> str | None:
        return self._worker.fault if self._worker else None

    @property
    def job_count(self) -> int:
        return self._worker.job_count if self._worker else 0

    @property
    def unready(self) -> str | None:
        """Why a load balancer should send nothing here."""
        if self._draining:
            return "the server is shutting down"
        return self.fault or (f"loading {', '.join(sorted(self._loading))}" if self._loading else None)

    @contextlib.asynccontextmanager
    async def running_on(self, device: Device) -> AsyncIterator[None]:
        self._worker = Worker(device)
        task = asyncio.create_task(self._worker.run())
        try:
            yield
        finally:
            self._worker.fail_all("the server has shut down")
            task.cancel()
            device.close()

    async def add(self, name: str, model: Model) -> None:
        """Callers see a model only once it is warm."""
        assert self._worker
        await self._worker.calibrate(model)
        self.residents[name] = Resident(name, model, time.time())
        self._loading.discard(name)

    def find(self, name: str) -> Resident:
        if resident := self.residents.get(name):
            return resident
        if name in self._loading:
            raise UnavailableError(f"model {name!r} is still loading", code="model_loading")
        known = ", ".join(sorted({*self.residents, *self._loading})) or "none"
        message = f"there is no model {name!r}; this server has: {known}"
        raise RequestError(message, status=404, code="model_not_found", param="model")

    @contextlib.contextmanager
    def attend(self, call: Call) -> Iterator[None]:
        """Encloses all that is done for a call, its parsing too. Leaving stops the work, and records it."""
        self._in_flight += 1
        try:
            yield
        finally:
            trace = call.trace(self.name, sys.exception())
            if self._worker:
                self._worker.cancel(call.answer)
            asyncio.get_running_loop().call_soon(self._record, trace, call.traceparent)  # after the reply has left
            self._in_flight -= 1
            self._idle.set()

    async def infer(self, call: Call, request: Request, budget: Budget) -> Answer:
        """Accepts the request, or raises why not."""
        answer = call.answer
        call.model, answer.budget = request.model, budget
        model = self.find(request.model).model
        call.version = model.version
        if self._draining:
            raise UnavailableError("the server is shutting down", code="shutting_down")
        assert self._worker
        due_ms = promises.last_moment_ms(answer)
        try:
            async with asyncio.timeout(due_ms and (due_ms - now_ms()) / 1000):
                jobs = await model.open(request, answer.emit, answer.usage)
        except TimeoutError:  # reading the input alone takes longer
            raise promises.refusal(Verdict("time", 2 * (now_ms() - answer.arrived_ms)), budget) from None
        self._worker.submit(model, jobs, answer)
        return answer

    async def drain(self) -> None:
        """Refuses new requests, and waits for those that are running."""
        self._draining = True
        while self._in_flight:
            self._idle.clear()
            await self._idle.wait()
