"""The SDK's connection to its servers. Both clients send through it; it has no timer and no fallback of its own."""

import asyncio
import contextlib
import functools
import os
import ssl
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio._backends._asyncio  # noqa: F401  (or httpx would import it within the first call's budget)
import httpx
from websockets.asyncio.client import ClientConnection

from substrate.client import wire
from substrate.client.attempt import Attempt
from substrate.client.reporter import Reporter
from substrate.client.sockets import open_session
from substrate.client.tls import context_from_environment
from substrate.core.budget import OUTCOME_HEADER
from substrate.core.errors import BudgetError, UnavailableError

P = TypeVar("P")

_INTERVAL_S = 10.0
_IDLE_S = 60.0  # without a call, after which the client counts as out of use
_PATIENCE_S = 3.0
_HEAD_START_S = 0.1  # for the call that wakes this, which may have a short budget
# An address is clearly faster if it wins by both. Less is noise, and not worth leaving a server's cached prefixes.
_FACTOR = 1.5
_MARGIN_MS = 5.0
_SAMPLES = 3  # the least of these counts, so that one busy moment moves nobody


@functools.cache
def loop_of(process: int) -> asyncio.AbstractEventLoop:
    """The SDK's own event loop, whose thread all clients share. A fork lacks that thread, so it gets a new one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="substrate-client", daemon=True).start()
    return loop


class Ranking:
    """The caller's order, but for addresses that are clearly faster, and with those that have failed last."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._round_trips_ms = {url: deque[float](maxlen=_SAMPLES) for url in urls}
        self._demoted: list[str] = []  # the latest last
        self._lock = threading.Lock()
        self.urls = tuple(self._round_trips_ms)

    def answered(self, url: str, round_trip_ms: float) -> None:
        with self._lock:
            self._round_trips_ms[url].append(round_trip_ms)
            self._demoted = [each for each in self._demoted if each != url]
            self._rank()

    def demote(self, url: str) -> None:
        with self._lock:
            self._demoted = [*(each for each in self._demoted if each != url), url]
            self._rank()

    def _rank(self) -> None:
        ranked, rest = [], [url for url in self._round_trips_ms if url not in self._demoted]
        while rest:
            ranked.append(next(url for url in rest if not any(self._beats(other, url) for other in rest)))
            rest.remove(ranked[-1])
        self.urls = (*ranked, *self._demoted)

    def _beats(self, one: str, other: str) -> bool:
        ours, theirs = self._round_trips_ms[one], self._round_trips_ms[other]
        return bool(ours and theirs) and min(theirs) > max(min(ours) * _FACTOR, min(ours) + _MARGIN_MS)


class AddressProber:
    """Asks each of a client's addresses whether it is ready, and times the answer.

    It runs on the SDK's own loop, since a caller's may stand still for seconds, and that would count as distance.
    """

    def __init__(self, ranking: Ranking, context: ssl.SSLContext) -> None:
        self._ranking, self._context = ranking, context
        self._used_s = 0.0
        self._running: Future[None] | None = None

    def note_use(self) -> None:
        self._used_s = time.monotonic()
        if len(self._ranking.urls) > 1 and (self._running is None or self._running.done()):
            self._running = asyncio.run_coroutine_threadsafe(self._run(), loop_of(os.getpid()))

    def close(self) -> None:
        if self._running:
            self._running.cancel()

    async def _run(self) -> None:
        await asyncio.sleep(_HEAD_START_S)
        # Connections of its own: a call that found one open would not notice that its host no longer accepts any.
        async with httpx.AsyncClient(timeout=None, limits=wire.LIMITS, verify=self._context) as http:
            while True:
                await asyncio.gather(*(self._probe(http, url) for url in self._ranking.urls))
                await asyncio.sleep(_INTERVAL_S)
                if time.monotonic() - self._used_s > _IDLE_S:
                    return

    async def _probe(self, http: httpx.AsyncClient, url: str) -> None:
        try:
            async with asyncio.timeout(_PATIENCE_S):
                await http.get(f"{url}/readyz")  # not timed, since it may have to connect
                response = await http.get(f"{url}/readyz")
        except (httpx.RequestError, OSError):  # a timeout is an OSError, as is an alert of TLS
            self._ranking.demote(url)
            return
        if response.is_success:
            self._ranking.answered(url, response.elapsed.total_seconds() * 1000)
        elif response.is_server_error:  # any other status is a proxy's, and says nothing of the server
            self._ranking.demote(url)


class Service:
    def __init__(
        self, api_key: str | None, base_url: str | Sequence[str] | None, context: ssl.SSLContext | None
    ) -> None:
        self._ranking = Ranking(wire.addresses(base_url))
        headers, context = wire.key_headers(api_key), context or context_from_environment()
        self._http = httpx.AsyncClient(headers=headers, limits=wire.LIMITS, verify=context)
        self._headers, self._context = headers, context
        self._prober = AddressProber(self._ranking, context)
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

    async def connect(self, attempt: Attempt[Any, Any], patience_s: float) -> ClientConnection:
        """As `post`, for a WebSocket. The call's body is its first message."""
        *others, last = self._ranking.urls
        self._prober.note_use()
        for url in others:
            with contextlib.suppress(UnavailableError, BudgetError):
                return await self._connect_to(url, attempt, min(patience_s, wire.CONNECT_S))
        return await self._connect_to(last, attempt, patience_s)

    async def pieces(self, response: httpx.Response, reader: wire.Reader[P]) -> AsyncGenerator[P]:
        async with contextlib.aclosing(response):
            with wire.reaching(str(response.url)):
                async for data in response.aiter_bytes():
                    for piece in reader.feed(data):
                        yield piece
        reader.finish()

    def demote(self, attempt: Attempt[Any, Any]) -> None:
        if attempt.url:
            self._ranking.demote(attempt.url)

    async def abandon(self, attempt: Attempt[Any, Any]) -> None:
        """Its time has run out. A stream may have begun at that very moment."""
        self.demote(attempt)
        if attempt.response:
            await attempt.response.aclose()

    async def close(self) -> None:
        self._prober.close()
        await self._http.aclose()

    async def _connect_to(self, url: str, attempt: Attempt[Any, Any], patience_s: float) -> ClientConnection:
        attempt.url, call = url, attempt.call
        try:
            headers = self._headers | attempt.headers
            return await open_session(url + call.path, call.body, headers, self._context, patience_s)
        except UnavailableError:
            self._ranking.demote(url)
            raise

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
