"""The client for asyncio code."""

import asyncio
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, Self, TypeVar, Unpack

import httpx

from substrate.client import wire
from substrate.client.attempt import Attempt, as_pieces
from substrate.client.service import Service
from substrate.core.budget import Budget
from substrate.core.errors import SubstrateError

T = TypeVar("T")


class AsyncClient:
    """As `Client`, and a fallback may be an `async` function."""

    def __init__(self, *, api_key: str | None = None, base_url: str | Sequence[str] | None = None) -> None:
        self._service = Service(api_key, base_url)

    async def generate(
        self,
        model: str,
        input: wire.Input,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        **options: Unpack[wire.Options],
    ) -> str | T:
        attempt = Attempt(model, wire.chat_body(model, input, options, stream=False), Budget(budget_ms), fallback)
        try:
            return wire.text_of(await self._post(attempt))
        except (SubstrateError, TimeoutError) as error:
            value: T = await self._give_up(attempt, error)
            return value

    async def stream(
        self,
        model: str,
        input: wire.Input,
        *,
        budget_ms: float | None = None,
        token_budget_ms: float | None = None,
        fallback: Callable[[], object] | None = None,
        **options: Unpack[wire.Options],
    ) -> AsyncIterator[str]:
        budget = Budget(budget_ms, token_budget_ms, streamed=True)
        attempt = Attempt(model, wire.chat_body(model, input, options, stream=True), budget, fallback)
        try:
            response = await self._post(attempt)
        except (SubstrateError, TimeoutError) as error:
            if isinstance(value := await self._give_up(attempt, error), AsyncIterable):
                async for piece in value:
                    yield piece
            else:
                for piece in as_pieces(value):
                    yield piece
            return
        async with aclosing(self._service.pieces(response)) as pieces:
            async for piece in pieces:
                yield piece

    async def close(self) -> None:
        await self._service.close()
        await asyncio.to_thread(self._service.reporter.flush)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _post(self, attempt: Attempt[Any]) -> httpx.Response:
        try:
            async with asyncio.timeout(attempt.left_s):
                return await self._service.post(attempt)
        except TimeoutError:
            await self._service.abandon(attempt)
            raise

    async def _give_up(self, attempt: Attempt[Any], error: SubstrateError | TimeoutError) -> Any:
        value = attempt.give_up(error, self._service.reporter.report)
        return await value if inspect.isawaitable(value) else value
