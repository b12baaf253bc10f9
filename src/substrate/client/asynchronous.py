"""The client for asyncio code."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any, Self, Unpack

import httpx

from substrate.client import wire
from substrate.core.errors import UnavailableError


class AsyncClient:
    """`base_url` is one address or several, tried in turn while they are unavailable."""

    def __init__(self, *, api_key: str | None = None, base_url: str | Sequence[str] | None = None) -> None:
        self._urls = wire.addresses(base_url)
        self._http = httpx.AsyncClient(headers=wire.key_headers(api_key), timeout=wire.TIMEOUT, limits=wire.LIMITS)

    async def generate(self, model: str, input: wire.Input, **options: Unpack[wire.Options]) -> str:
        """The whole answer to `input`, which is a user's text or a list of chat messages."""
        return wire.text_of(await self._post(wire.chat_body(model, input, options, stream=False)))

    async def stream(self, model: str, input: wire.Input, **options: Unpack[wire.Options]) -> AsyncIterator[str]:
        """The answer, piece by piece. Closing the iterator stops the work."""
        response = await self._post(wire.chat_body(model, input, options, stream=True))
        reader = wire.StreamReader()
        async with aclosing(response):
            with wire.reaching(str(response.url)):
                async for data in response.aiter_bytes():
                    for text in reader.feed(data):
                        yield text
        reader.finish()

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        *others, last = self._urls
        for url in others:
            try:
                return await self._post_to(url, body)
            except UnavailableError:
                self._urls = sorted(self._urls, key=url.__eq__)  # the next call tries it last
        return await self._post_to(last, body)

    async def _post_to(self, url: str, body: dict[str, Any]) -> httpx.Response:
        with wire.reaching(url):
            request = self._http.build_request("POST", url + wire.CHAT_PATH, json=body)
            response = await self._http.send(request, stream=body["stream"])
            if not response.is_success:
                await response.aread()
                raise wire.error_of(response)
        return response
