"""The one call that every protocol makes."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import BudgetError, RequestError, UnavailableError
from substrate.core.generation import GenerateRequest
from substrate.core.requests import Event, Request
from substrate.core.shares import Allotments
from substrate.engine.contract import Job
from substrate.engine.loop import Worker
from substrate.frontend import promises
from substrate.frontend.call import Call
from substrate.frontend.forecasts import Forecast
from substrate.frontend.lines import Lines
from substrate.frontend.relay import Relay
from substrate.registry.catalog import Catalog
from substrate.registry.loader import Loader
from substrate.registry.means import Means
from substrate.registry.memory import MemoryBudget
from substrate.registry.model_list import ModelList
from substrate.registry.residency import Residency
from substrate.registry.served import Served
from substrate.tasks.contract import Caller, Model


class Node:
    """It answers from the moment the server listens: until a model is warm, by saying that it is loading."""

    def __init__(self, name: str, means: Means, model_list: ModelList, allotments: Allotments) -> None:
        self.name, self._device, self._speculates = name, means.device, means.speculates
        self._worker = worker = Worker(means.device, allotments)
        self._residency = residency = Residency(worker, means.memory)
        self.cards = self.catalog = Catalog(model_list, Loader(worker, residency, means), residency)
        self._lines = Lines(worker)
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._draining = False

    @property
    def fault(self) -> str | None:
        return self._worker.fault

    @property
    def job_count(self) -> int:
        return self._worker.job_count

    @property
    def request_count(self) -> int:
        return self._worker.request_count

    @property
    def pages_held(self) -> int:
        return sum(runner.pages_held for served in self.room.known for runner in served.runners)

    @property
    def room(self) -> MemoryBudget:
        return self._residency.room

    @property
    def free_bytes(self) -> int:
        return self.room.memory - self.room.needed([x for x in self.room.known if x.loaded], fairly=True)

    def step_ms(self, served: Served) -> float:
        """How fast it runs a model just now, in a measure that nodes can compare."""
        return self._worker.step_ms(served.runners[0]) if served.runners else 1.0

    @property
    def unready(self) -> str | None:
        """Why a load balancer should send nothing here."""
        if self._draining:
            return "the server is shutting down"
        return self.fault or ("the server is loading its models" if self.catalog.expected else None)

    async def probe(self) -> bool:
        """Whether a resident model runs a step, the quickest being tried first. It loads none, and is no use of one."""
        resident = [each for each in self.catalog.served.values() if each.loaded and each.runners]
        for served in sorted(resident, key=self.step_ms):
            if served.loaded and not served.card.is_down and await self._worker.probe(served.runners[0]):
                return True
        return not resident

    def fail(self, reason: str) -> None:
        self._worker.fail_all(reason)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._worker.run())
        try:
            yield
        finally:
            self._worker.fail_all("the server has shut down")
            task.cancel()
            self._device.close()
            await self.catalog.close()

    @contextlib.contextmanager
    def attend(self, call: Call[Any]) -> Iterator[None]:
        """Encloses all that is done for a call, its parsing too. Leaving stops the work."""
        self._in_flight += 1
        try:
            yield
        finally:
            answer = call
            while call.on_leaving:
                call.on_leaving.pop()()
            if served := call.served:
                (served.model if isinstance(served.model, Relay) else self._worker).cancel(answer)
                self._residency.release(served)
                call.served = None
            self._lines.leave(answer)
            self._in_flight -= 1
            self._idle.set()

    def check(self, call: Call[Any], request: Request[Event], budget: Budget) -> None:
        """That what the call asks for is served here. From then on, no swap touches the call."""
        call.request = request
        if not call.served:
            call.open(self.catalog, request, budget)
            call.served = self.catalog.served[request.model]
            self._residency.hold(call.served)
        self.check_open()

    def check_open(self) -> None:
        if self._draining:
            raise UnavailableError("the server is shutting down", code="shutting_down")

    async def infer(self, call: Call[Any], request: Request[Event], budget: Budget) -> None:
        """Accepts the request or a lighter one, or raises why not."""
        self.check(call, request, budget)
        served, call.budget = call.served, budget
        assert served
        if not served.resident:
            await self._residency.bring_back(served, call)
        if (form := request.open_form) is not None:
            forecast = served.forecasts.find(call.key.tenant, form)
            call.expected_outputs = forecast.tokens(now_ms())
            call.on_leaving.append(lambda: _learn(forecast, call))
        if isinstance(served.model, Relay):
            assert isinstance(request, GenerateRequest)
            call.hold_tokens(*served.model.estimate(request))
            served.model.submit(request, call)
            return None
        try:
            await self._submit(served.model, call, request)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            if open_ended := _without_default_limit(request, served):
                return await self.infer(call, open_ended, budget)
            if self._residency.is_squeezed(served):
                message = f"while a model is being swapped, {error.message}; try again shortly"
                raise UnavailableError(message, code="overloaded") from None
            raise

    async def _submit(self, model: Model, call: Call[Any], request: Request[Event]) -> None:
        answer, runner = call, model.runners[0]
        self._lines.join(answer, call.key.tenant, request.model, request.line)

        def foresee(jobs: Sequence[Job]) -> None:
            self._lines.replace_older(answer, spare_one=True)
            self._worker.foresee(runner, jobs, answer)

        caller = Caller(
            emit=answer.emit,
            usage=answer.usage,
            streamed=answer.budget.streamed,
            foresee=foresee,
            end_with=answer.end_with,
            is_waiting=lambda: not answer.error,
            # Or the time to a first token would tell of another's prompts.
            scope=repr((call.key.tenant, getattr(request, "cache_salt", ""))).encode(),
            speculates=self._speculates,
        )
        while True:
            try:
                async with promises.in_time(answer, "reading the input"):
                    jobs = await model.open(request, caller)
                tokens = [job.tokens_to_write for job in jobs]
                call.hold_tokens(sum(needed for needed, _ in tokens), sum(most for _, most in tokens))
                self._lines.replace_older(answer, spare_one=False)
                self._worker.submit(runner, jobs, answer)
                return
            except BudgetError:
                if not (lighter := request.lighter()):
                    raise
                request, call.lightened = lighter, True

    async def drain(self) -> None:
        """Refuses new requests, and waits for those that are running."""
        self._draining = True
        while self._in_flight:
            self._idle.clear()
            await self._idle.wait()


def _learn(forecast: Forecast, call: Call[Any]) -> None:
    if call.longest_choice and (call.missed or (call.delivered and not call.error)):
        forecast.learn(call.longest_choice, is_whole=not call.missed)


def _without_default_limit(request: Request[Any], served: Served) -> Request[Any] | None:
    """A model's default `max_tokens` refuses no prompt. One that leaves less room gets the rest of the context."""
    limit = served.defaults.get("max_tokens")
    if limit and isinstance(request, GenerateRequest) and (request.max_tokens, len(request.prompts)) == (limit, 1):
        return dataclasses.replace(request, max_tokens=None)
    return None
