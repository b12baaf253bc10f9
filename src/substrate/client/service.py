"""The SDK's connection to its servers. Both clients send through it; it has no timer and no fallback of its own."""

import ssl
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import anyio._backends._asyncio  # noqa: F401  (or httpx would import it within the first call's budget)
import httpx

from substrate.client import wire
from substrate.client.attempt import Attempt
from substrate.client.prober import Prober
from substrate.client.ranking import Ranking
from substrate.client.reporter import Reporter
from substrate.client.tls import context_from_environment
from substrate.core.budget import OUTCOME_HEADER
from substrate.core.errors import BudgetError, UnavailableError


class Service:
    def __init__(
        self, api_key: str | None, base_url: str | Sequence[str] | None, context: ssl.SSLContext | None
    ) -> None:
        self._ranking = Ranking(wire.addresses(base_url))
        headers, context = wire.key_headers(api_key), context or context_from_environment()
        self._http = httpx.AsyncClient(headers=headers, limits=wire.LIMITS, verify=context)
        self._prober = Prober(self._ranking, context)
        self.reporter = Reporter(lambda: self._ranking.urls, httpx.Client(headers=headers, verify=context))

    async def post(self, attempt: Attempt[Any, Any]) -> httpx.Response:
        """Returns at a stream's first token. Tries each address in turn, while they refuse or are unavailable."""
        *others, last = self._ranking.urls
        self._prober.note_use()
        for url in others:
            try:
                return await self._post_to(url, attempt, wire.timeout_within(attempt.left_s))
            except (UnavailableError, BudgetError) as error:
                if error.code == "budget_exceeded":
                    raise
        return await self._post_to(last, attempt, wire.TIMEOUT)

    async def pieces(self, response: httpx.Response, wants_json: bool) -> AsyncGenerator[str]:
        reader = wire.StreamReader(wants_json)
        async with aclosing(response):
            with wire.reaching(str(response.url)):
                async for data in response.aiter_bytes():
                    for text in reader.feed(data):
                        yield text
        reader.finish()

    async def abandon(self, attempt: Attempt[Any, Any]) -> None:
        """Its time has run out. A stream may have begun at that very moment."""
        if attempt.url:
            self._ranking.demote(attempt.url)
        if attempt.response:
            await attempt.response.aclose()

    async def close(self) -> None:
        self._prober.close()
        await self._http.aclose()

    async def _post_to(self, url: str, attempt: Attempt[Any, Any], patience: httpx.Timeout) -> httpx.Response:
        request = self._http.build_request(
            "POST",
            url + attempt.call.path,
            content=attempt.call.body,
            headers=attempt.headers_for(url),
            timeout=patience,
        )
        try:
            with wire.reaching(url):
                response = attempt.response = await self._http.send(request, stream=attempt.budget.streamed)
                if not response.is_success:
                    await response.aread()
                    raise wire.error_of(response)
        except UnavailableError:
            self._ranking.demote(url)
            raise
        if response.headers.get(OUTCOME_HEADER) == "missed":
            raise BudgetError(
                "the answer was not whole at its deadline; a longer budget or a `max_tokens` would end it"
            )
        return response
