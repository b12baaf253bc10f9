"""Sends a request to an upstream, and reads its answer. However that goes wrong, it ends in one of our errors."""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from yarl import URL

from substrate.backends.upstream import wire
from substrate.backends.upstream.dialects import Dialect, dialect_of, spelled
from substrate.core.errors import RequestError
from substrate.core.generation import Delta, GenerateRequest
from substrate.core.shares import SERVER_SHARE

_CONNECT_S = 10
_KEEP_ALIVE_S = 2  # under the 5 of vLLM and llama-server, or a request could meet a connection as it is closed
_HALF_LONGEST_EVENT = 2**23
_LONGEST_ERROR = 2**14


class Connections:
    """To all of a node's upstreams."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    @property
    def session(self) -> aiohttp.ClientSession:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_S),
            read_bufsize=_HALF_LONGEST_EVENT,
        )
        return self._session

    async def close(self) -> None:
        if self._session:
            await self._session.close()


class Upstream:
    def __init__(self, connections: Connections, url: str, model: str, key: str | None, timeout_s: float) -> None:
        self._connections, self._model, self._timeout_s = connections, model, timeout_s
        path = URL(url).path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._url = URL(url).with_path(path or "/v1")
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key.strip()}"
        self._dialect: Dialect = "vllm"
        self._salt_key = secrets.token_bytes(32)
        self._takes_salt: bool | None = None  # until it has answered
        self._tenants: set[str] = set()

    async def generate(
        self, request: GenerateRequest, tenant: str
    ) -> AsyncGenerator[tuple[list[Delta], wire.Counts | None]]:
        """Closing it hangs up, which stops the upstream's work.

        If the upstream's first word shows that the request should have been spelled otherwise, it is sent again. As a
        rule that happens only to the first measurement.
        """
        self._tenants |= {tenant} - {SERVER_SHARE}
        salted = self._takes_salt is not False
        for tries_left in (2, 1, 0):
            async with contextlib.aclosing(self._exchange(*self._encode(request, tenant, salted))) as events:
                try:
                    deltas, counts, fingerprint = await anext(events, ([], None, None))
                except RequestError:
                    if not (salted and self._takes_salt is None):
                        raise
                    salted = False
                    continue
                assumed, self._dialect, self._takes_salt = self._dialect, dialect_of(fingerprint), salted
                if tries_left and assumed != self._dialect:
                    continue
                yield deltas, counts
                async for deltas, counts, _ in events:
                    yield deltas, counts
                return

    def _encode(self, request: GenerateRequest, tenant: str, salted: bool) -> tuple[str, dict[str, Any]]:
        """The salt keeps each tenant's cached prefixes from the others, and does not name the tenant."""
        route, body = wire.encode(request, self._model)
        if salted:
            body["cache_salt"] = hmac.digest(self._salt_key, f"{tenant}\0{request.cache_salt}".encode(), "sha256").hex()
        return route, spelled(body, self._dialect, is_shared=len(self._tenants) > 1)

    async def _exchange(
        self, route: str, body: dict[str, Any]
    ) -> AsyncGenerator[tuple[list[Delta], wire.Counts | None, object]]:
        try:
            async with asyncio.timeout(self._timeout_s):
                # A redirect would take the prompt and the key to a place that the operator did not name.
                response = await self._connections.session.post(
                    self._url / route, data=msgspec.json.encode(body), headers=self._headers, allow_redirects=False
                )
            async with response:
                await self._check(response)
                while (data := await self._next_event(response)) not in (None, b"[DONE]"):
                    yield wire.decode(data)
        except aiohttp.ClientConnectorError as error:
            raise wire.failure(f"cannot be reached ({type(error.os_error).__name__})") from None
        except TimeoutError:
            raise wire.failure(f"has not answered for {self._timeout_s:g} s") from None
        except (aiohttp.ClientError, HttpProcessingError, ValueError):
            raise wire.failure("broke off its answer") from None

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            body = b""
            async with asyncio.timeout(self._timeout_s):
                while len(body) < _LONGEST_ERROR and (more := await response.content.read(_LONGEST_ERROR)):
                    body += more
            raise wire.error_of(response.status, body)
        if response.content_type != "text/event-stream":
            raise wire.failure("did not answer with a stream; is it OpenAI-compatible?")

    async def _next_event(self, response: aiohttp.ClientResponse) -> bytes | None:
        """Comments that keep a connection alive are no sign of life."""
        async with asyncio.timeout(self._timeout_s):
            while line := await response.content.readline():
                if line.startswith(b"data:") and (data := line[5:].strip()):
                    return data
        return None
