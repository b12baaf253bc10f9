"""The one call that every protocol makes, and the models that it can name."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass

from substrate.backends.contract import Device
from substrate.core.errors import RequestError, UnavailableError
from substrate.node.answer import Answer
from substrate.node.worker import Worker
from substrate.tasks.contract import Model, Request


@dataclass(frozen=True)
class Resident:
    name: str
    model: Model
    since: float


class Node:
    """It answers from the moment the server listens: until a model is warm, by saying that it is loading."""

    def __init__(self, name: str, expected: Iterable[str]) -> None:
        self.name = name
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
        async with self._answer(model, model.warm_up()) as answer:
            async for _ in answer:
                pass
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

    def infer(self, request: Request) -> contextlib.AbstractAsyncContextManager[Answer]:
        """Leaving the context, however early, stops the work and frees its pages."""
        if self._draining:
            raise UnavailableError("the server is shutting down")
        return self._answer(self.find(request.model).model, request)

    async def drain(self) -> None:
        """Refuses new requests, and waits for those that are running."""
        self._draining = True
        while self._in_flight:
            self._idle.clear()
            await self._idle.wait()

    @contextlib.asynccontextmanager
    async def _answer(self, model: Model, request: Request) -> AsyncIterator[Answer]:
        assert self._worker
        answer = Answer()
        self._in_flight += 1
        try:
            self._worker.submit(model, await model.open(request, answer.emit, answer.usage), answer)
            yield answer
        finally:
            self._worker.cancel(answer)
            self._in_flight -= 1
            self._idle.set()
