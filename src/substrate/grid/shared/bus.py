"""The connection to NATS, which is made again for as long as it takes. No request ever waits for it."""

import asyncio
import contextlib
import functools
import hashlib
import ssl
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js import JetStreamContext
from nats.js.errors import APIError

from substrate.core.errors import UnavailableError
from substrate.core.faults import log
from substrate.grid.secret import Key, Keyring

T = TypeVar("T")

PATIENCE_S = 3.0
_NOT_A_CLUSTER = 10074
_ADVICE: dict[int | None, str] = {
    10005: "; a cluster needs three servers, each with room for --trace-size and the models",
    10047: "; its max_file_store must hold --trace-size and the models",
}


def topic_for(name: str) -> str:
    """A name may have what a subject may not."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]


class Bus:
    def __init__(self, urls: Sequence[str], tls: ssl.SSLContext, keyring: Keyring) -> None:
        self.keyring, self._urls, self._tls, self._client = keyring, urls, tls, Client()
        self._places = ", ".join(urlsplit(url).netloc.rpartition("@")[2] for url in urls)  # without passwords
        self._trouble, self._stirred = "no answer", asyncio.Event()
        self._listeners: dict[str, tuple[Key, Callable[[bytes], None]]] = {}  # by subject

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

    async def tell(self, topic: str, data: bytes) -> None:
        """Whoever listens just now hears it, unless NATS is down."""
        subject = _subject(key := self.keyring.current, topic)
        with contextlib.suppress(UnavailableError), self.reaching():
            async with asyncio.timeout(0.1):
                await self.client.publish(subject, key.encrypt(subject, data))

    def listen(self, topic: str, hear: Callable[[bytes], None] | None) -> None:
        """To other nodes, from now on; with None, no longer."""
        for key in self.keyring.keys:
            self._listeners.pop(subject := _subject(key, topic), None)
            self._listeners |= {subject: (key, hear)} if hear else {}
        self._stirred.set()

    async def run(self) -> None:
        while True:  # the client gives up when, for one, its password is refused
            self._client = client = Client()
            try:
                with contextlib.suppress(nats.errors.Error, OSError):
                    await self._connect(client)
                    await self._keep_subscribed(client)
            finally:
                with contextlib.suppress(Exception):  # one that never connected cannot be closed
                    await asyncio.wait_for(client.close(), 1)
            await asyncio.sleep(1)

    async def _keep_subscribed(self, client: Client) -> None:
        async def take(subject: str, message: Msg) -> None:
            key, hear = self._listeners.get(subject, (None, None))
            if hear and key and key in self.keyring.keys and (data := key.decrypt(message.subject, message.data)):
                hear(data)

        subscriptions: dict[str, Subscription] = {}
        while not client.is_closed:
            self._stirred.clear()
            for subject in subscriptions.keys() - self._listeners.keys():
                await subscriptions.pop(subject).unsubscribe()
            for subject in self._listeners.keys() - subscriptions.keys():
                subscriptions[subject] = await client.subscribe(subject, cb=functools.partial(take, subject))
            await self._stirred.wait()

    async def _connect(self, client: Client) -> None:
        async def on_error(error: Exception) -> None:
            self._trouble = str(error).removeprefix("nats: ") or "no answer"

        async def on_loss() -> None:
            if not client.is_closed:
                log.warning("NATS is lost; this node serves on what it knows")

        async def on_return() -> None:
            log.info("NATS is back")

        async def on_close() -> None:
            self._stirred.set()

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
            **_credentials(self._urls),
        )

    def _unavailable(self, reason: str) -> UnavailableError:
        return UnavailableError(f"NATS at {self._places} cannot be used: {reason}", code="grid_unavailable")


def _subject(key: Key, topic: str) -> str:
    kind, _, name = topic.partition(".")
    return f"substrate.{key.id}.{kind}.{name if name == '*' else key.conceal(name)}"


def _credentials(urls: Sequence[str]) -> dict[str, Any]:
    """Of a cluster, whose servers share them. NATS's client would send them as the URL spells them."""
    match list({(url.username, url.password) for url in map(urlsplit, urls) if url.username}):
        case [(str(user), str(password))]:
            return {"user": unquote(user), "password": unquote(password)}
        case [(str(token), None)]:
            return {"token": unquote(token)}
    return {}
