"""The one call that every protocol makes, and the models that it can name."""

import asyncio
import contextlib
import itertools
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from substrate.backends.contract import Device
from substrate.core.budget import Budget
from substrate.core.errors import SUPERSEDED, BudgetError, RequestError, SubstrateError, UnavailableError
from substrate.core.requests import ROUTES, Event, Kind, Request
from substrate.core.traces import Trace
from substrate.node import promises
from substrate.node.answer import Answer
from substrate.node.call import Call
from substrate.node.worker import Worker
from substrate.tasks.contract import Caller, Job, Model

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
        self._lines: dict[Answer[Any], tuple[str, str, str]] = {}  # oldest first: each one's tenant, model and line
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
        for engine in model.engines:
            await self._worker.add(engine)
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

    def of_kind(self, name: str, kind: Kind) -> Model:
        if (model := self.find(name).model).kind != kind:
            work = "take plain tensors" if kind == "infer" else kind
            message = f"model {name!r} cannot {work}; its route is {ROUTES[model.kind].replace('NAME', name)}"
            raise RequestError(message, code="wrong_kind_of_model", param="model")
        return model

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
            self._lines.pop(call.answer, None)
            self._in_flight -= 1
            self._idle.set()

    def model_for(self, call: Call, request: Request[Event], budget: Budget) -> Model:
        """Notes what the call asks for, and checks that it is served here."""
        call.model, call.answer.budget = request.model, budget
        call.version = self.find(request.model).model.version
        model = self.of_kind(request.model, request.kind)
        if self._draining:
            raise UnavailableError("the server is shutting down", code="shutting_down")
        return model

    async def infer(self, call: Call, request: Request[Event], budget: Budget) -> Answer[Event]:
        """Accepts the request or a lighter one, or raises why not."""
        model, answer, worker = self.model_for(call, request, budget), call.answer, self._worker
        assert worker
        engine = model.engines[0]
        if request.line:
            self._lines[answer] = call.tenant, request.model, request.line

        def foresee(jobs: Sequence[Job]) -> None:
            self._replace_older(answer, worker, spare_one=True)
            worker.foresee(engine, jobs, answer)

        caller = Caller(answer.emit, answer.usage, budget.streamed, foresee, answer.end_with, lambda: not answer.error)
        while True:
            try:
                async with promises.reading_in_time(answer):
                    jobs = await model.open(request, caller)
                self._replace_older(answer, worker, spare_one=False)
                worker.submit(engine, jobs, answer)
                return answer
            except BudgetError:
                if not (lighter := request.lighter()):
                    raise
                request = lighter

    def _replace_older(self, newest: Answer[Any], worker: Worker, spare_one: bool) -> None:
        """Until the newest has been decoded, one that is being read is spared. Or, with observations that come faster
        than they are decoded, none would ever run."""
        if not (line := self._lines.get(newest)) or newest.error:
            return
        older = itertools.takewhile(lambda answer: answer is not newest, self._lines)
        waiting = [each for each in older if self._lines[each] == line and not (each.error or worker.has_begun(each))]
        spared = next((each for each in waiting if spare_one and not worker.has_accepted(each)), None)
        for answer in waiting:
            if answer is not spared:
                message = "a newer observation from the same robot has replaced this one"
                worker.cancel(answer, SubstrateError(message, status=409, code=SUPERSEDED))

    async def drain(self) -> None:
        """Refuses new requests, and waits for those that are running."""
        self._draining = True
        while self._in_flight:
            self._idle.clear()
            await self._idle.wait()
