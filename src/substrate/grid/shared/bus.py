"""The connection to NATS, which is made again for as long as it takes. No request ever waits for it."""

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.errors import APIError

from substrate.core.errors import UnavailableError
from substrate.core.faults import log
from substrate.grid.secret import Secret

T = TypeVar("T")

PATIENCE_S = 3.0
_BEATS = "substrate.beats"
_NOT_A_CLUSTER = 10074
_ADVICE: dict[int | None, str] = {
    10005: "; a cluster needs three servers, each with room for --trace-size and the models",
    10047: "; its max_file_store must hold --trace-size and the models",
}


class Bus:
    def __init__(self, urls: Sequence[str], tls: ssl.SSLContext, secret: Secret) -> None:
        self.secret, self._urls, self._tls, self._client = secret, urls, tls, Client()
        self._places = ", ".join(urlsplit(url).netloc.rpartition("@")[2] for url in urls)  # without passwords
        self._trouble, self._closed = "no answer", asyncio.Event()

    @property
    def is_up(self) -> bool:
        return self._client.is_connected

    @property
    def client(self) -> Client:
        if not self.is_up:
            raise self._unavailable(self._trouble)
        return self._client

    @property
    def jetstream(self) -> JetStreamContext:
        return self.client.jetstream(timeout=PATIENCE_S)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (nats.errors.NoRespondersError, nats.js.errors.NoStreamResponseError) as error:
            raise self._unavailable("JetStream is off (nats-server needs -js), or has no leader") from error
        except APIError as error:
            reason = error.description or "JetStream is off (nats-server needs -js)"
            raise self._unavailable(reason + _ADVICE.get(error.err_code, "")) from error
        except (nats.errors.Error, TimeoutError, ConnectionError) as error:
            raise self._unavailable(str(error).removeprefix("nats: ") or "no answer") from error

    async def replicated(self, create: Callable[[int], Awaitable[T]]) -> T:
        """Makes a stream with three copies, or with one on a server that stands alone."""
        try:
            return await create(3)
        except APIError as error:
            if error.err_code != _NOT_A_CLUSTER:
                raise
        return await create(1)

    async def beat(self, data: bytes) -> None:
        with contextlib.suppress(UnavailableError), self.reaching():
            await asyncio.wait_for(self.client.publish(_BEATS, self.secret.sign(_BEATS, data)), 0.1)

    async def run(self, hear: Callable[[bytes], None]) -> None:
        async def on_beat(message: Msg) -> None:
            if data := self.secret.verified(_BEATS, message.data):
                hear(data)

        while True:  # the client gives up when, for one, its password is refused
            self._client = client = Client()
            self._closed.clear()
            try:
                with contextlib.suppress(nats.errors.Error, OSError):
                    await self._connect(client)
                    await client.subscribe(_BEATS, cb=on_beat)
                    await self._closed.wait()
            finally:
                with contextlib.suppress(Exception):  # one that never connected cannot be closed
                    await asyncio.wait_for(client.close(), 1)
            await asyncio.sleep(1)

    async def _connect(self, client: Client) -> None:
        async def on_error(error: Exception) -> None:
            self._trouble = str(error).removeprefix("nats: ") or "no answer"

        async def on_loss() -> None:
            if not client.is_closed:
                log.warning("NATS is lost; this node serves on what it knows")

        async def on_return() -> None:
            log.info("NATS is back")

        async def on_close() -> None:
            self._closed.set()

        await client.connect(
            list(self._urls),
            error_cb=on_error,
            disconnected_cb=on_loss,
            reconnected_cb=on_return,
            closed_cb=on_close,
            tls=self._tls if self._urls[0].startswith("tls:") else None,
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.25,  # type: ignore[arg-type]
            ping_interval=1,
            max_outstanding_pings=3,
            no_echo=True,
        )

    def _unavailable(self, reason: str) -> UnavailableError:
        return UnavailableError(f"NATS at {self._places} cannot be used: {reason}", code="grid_unavailable")
