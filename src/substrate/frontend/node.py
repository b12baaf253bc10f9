"""This node's part in a request: it finds the model, has it loaded if it is not, and hands the request on to it."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SetupError, SubstrateError, UnavailableError
from substrate.core.requests import Request
from substrate.core.shares import Allotments
from substrate.core.tokenizing import TokenizeRequest
from substrate.engine import protocol
from substrate.frontend import promises, reservations
from substrate.frontend.call import Call
from substrate.frontend.engines import Engines
from substrate.frontend.relay import Relay
from substrate.registry.catalog import Catalog
from substrate.registry.devices import Devices
from substrate.registry.forecasts import Forecast
from substrate.registry.loader import Loader
from substrate.registry.model_list import ModelList
from substrate.registry.residency import Residency
from substrate.registry.served import Served
from substrate.registry.storage import Storage
from substrate.tasks.contract import Model

_STATUS_S = 0.5  # a frozen engine's is not waited for


class Node:
    """It answers from the moment the server listens: until a model is warm, by saying that it is loading."""

    def __init__(
        self,
        name: str,
        devices: Devices,
        model_list: ModelList,
        allotments: Allotments,
        data_dir: Path,
        cache_bytes: int,
    ) -> None:
        self.name, self.engines, self.residency = name, devices.engines, Residency(devices)
        relay_for = functools.partial(Relay, allotments=allotments)
        loader = Loader(devices, self.residency, Engines(allotments), relay_for)
        storage = Storage(data_dir, cache_bytes, lambda: self.residency.known, model_list.all_places)
        self.residency.on_freed = storage.tidy_soon
        self.cards = self.catalog = Catalog(model_list, loader, self.residency, storage)
        self.fault: str | None = None
        self.request_count = 0  # that hold one of its models
        self._allotments, self._reserving = allotments, set[Call[Any]]()
        self._in_flight = 0
        self._only_call: Call[Any] | None = None  # while no other has been in flight beside it
        self._idle = asyncio.Event()
        self._draining = False

    @contextlib.contextmanager
    def attend(self, call: Call[Any]) -> Iterator[None]:
        """Encloses all that is done for a call, its parsing too. Leaving stops the work."""
        if self._only_call:
            self._only_call.alone_since_ms = None
            self._only_call = None
        elif not self._in_flight:
            self._only_call, call.alone_since_ms = call, now_ms()
        self._in_flight += 1
        try:
            yield
        finally:
            while call.on_leaving:
                call.on_leaving.pop(0)()
            if call.served:
                self.residency.release(call.served)
                self.request_count -= 1
            call.served = call.on_caught_up = self._only_call = None
            self._in_flight -= 1
            self._idle.set()

    def check(self, call: Call[Any], request: Request[Any], budget: Budget) -> None:
        """That what the call asks for is served here. From then on, no swap touches the call."""
        call.request = request
        if not call.served:
            call.open(self.catalog, request, budget)
            call.served = self.catalog.served[request.model]
            self.residency.hold(call.served)
            self.request_count += 1
        self.check_open()

    def check_open(self) -> None:
        if self._draining:
            raise UnavailableError("the server is shutting down", code="shutting_down")

    async def infer(self, call: Call[Any], request: Request[Any], budget: Budget) -> None:
        """Returns once the request is accepted, or raises why it is not."""
        self.check(call, request, budget)
        served, call.budget = call.served, budget
        assert served
        if self.fault:
            raise UnavailableError(self.fault)
        if isinstance(request, TokenizeRequest):
            return await _tokenize(served, call, request)
        if not served.resident:
            await self._bring_back(served, call)
        if (forecast_key := request.forecast_key) is not None:
            forecast = served.forecasts.find(call.key.tenant, forecast_key)
            call.expected_outputs = forecast.tokens(now_ms())
            call.on_leaving.append(functools.partial(_learn, forecast, call))
        try:
            await served.destination.submit(call, request)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            if open_ended := request.without_soft_limit(served.defaults):
                return await self.infer(call, open_ended, budget)
            if self.residency.is_squeezed(served):
                message = f"while a model is being swapped, {error.message}; try again shortly"
                raise UnavailableError(message, code="overloaded", cause="cache") from None
            raise

    async def reserve(self, call: Call[Any], request: Request[Any], budget: Budget, every_ms: float) -> None:
        """Sets time aside for a request like this one every so often, and keeps its model resident, until the call is
        left. The call ends with an error if that is lost."""
        self.check(call, request, Budget())  # no request is waiting yet, so a load may take its time
        assert call.served
        if self.fault:
            raise UnavailableError(self.fault)
        if not call.served.resident:
            await self._bring_back(call.served, call)
        call.budget, call.reserved_at = budget, self.name
        await reservations.reserve(call, request, every_ms, self._allotments)
        self.check_open()
        self._reserving.add(call)
        call.on_leaving.append(functools.partial(self._reserving.discard, call))

    def is_reserved(self, call: Call[Any]) -> bool:
        """Whether what it reserved is still where its requests would go."""
        return not call.has_ended and self.catalog.served.get(call.model or "") is call.served

    @property
    def unready(self) -> str | None:
        """Why a load balancer should send nothing here."""
        if self._draining:
            return "the server is shutting down"
        is_loading = self.catalog.expected or (self.engines and not any(engine.is_up for engine in self.engines))
        return self.fault or ("the server is loading its models" if is_loading else None)

    @property
    def free_bytes(self) -> int:
        if not self.engines:
            return 0
        budget = self.residency.budget_of()
        return budget.memory - budget.needed(budget.resident, fairly=True)

    async def refresh(self) -> None:
        """Renews each engine's `status`."""
        if self.engines:
            await asyncio.wait([engine.refresh() for engine in self.engines], timeout=_STATUS_S)

    async def probe(self) -> bool:
        """Whether a resident model runs a step, the quickest being tried first. It loads none, and is no use of one."""
        bases = (each for each in self.catalog.served.values() if not each.base)
        models = [each for each in bases if each in self.residency.budget_of(each).resident]
        await self.refresh()
        for served in sorted(models, key=lambda each: each.step_ms):
            for engine in served.ready_engines:
                with contextlib.suppress(SubstrateError):
                    if not served.is_down:
                        await engine.ask(functools.partial(protocol.Probe, model=served.in_engines.number), type(None))
                        return True
        return not models

    def fail(self, reason: str) -> None:
        """Ends the running requests, and refuses all others."""
        self.fault = reason
        self.residency.close()
        for engine in self.engines:
            engine.close(reason)

    async def drain(self) -> None:
        """Refuses new requests, and waits for those that are running."""
        self._draining = True
        for call in self._reserving:
            call.end(UnavailableError("the server is shutting down", code="shutting_down"))
        while self._in_flight:
            self._idle.clear()
            await self._idle.wait()

    async def aclose(self) -> None:
        self.fail("the server has shut down")
        await self.catalog.close()

    async def _bring_back(self, served: Served, call: Call[Any]) -> None:
        """A request whose budget cannot cover the load is refused, and starts it all the same."""
        wait_ms = self.residency.begin_loading(served)
        if (due_ms := promises.last_moment_ms(call)) and now_ms() + wait_ms > due_ms:
            raise promises.not_resident(served.name, wait_ms, call)
        try:
            async with promises.in_time(call, f"loading {served.name!r}", "not_ready"):
                await self.residency.load(served)
        except SetupError:
            message = f"model {served.name!r} could not be loaded again; the server's log says why"
            raise UnavailableError(message, code="model_unavailable") from None


async def _tokenize(served: Served, call: Call[Any], request: TokenizeRequest) -> None:
    """A tokenizer outlives its model's eviction, so nothing is loaded. No token is computed, so none is metered."""
    if not isinstance(served.model, Model):
        message = f"{served.name!r} is an upstream, whose tokenizer this server does not have"
        raise RequestError(message, code="unsupported_parameter", param="model")
    request.check_size(served.context)
    async with promises.in_time(call, "tokenizing"):
        answer = await served.model.tokenize(request)
    if (due_ms := promises.last_moment_ms(call)) and now_ms() > due_ms:
        raise promises.spent("tokenizing", call.budget, promises.cause_of_spending(call))
    call.emit(answer)
    call.end()


def _learn(forecast: Forecast, call: Call[Any]) -> None:
    if call.longest_choice and (call.missed or (call.delivered and not call.error)):
        forecast.learn(call.longest_choice, is_whole=not call.missed)
