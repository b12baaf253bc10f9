"""HTTP's connections: how many there may be, how long a silent one is waited for, and when a request began."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from aiohttp import StreamReader, web

from substrate.accounts.register import Peer
from substrate.api.arrival import StampedPlain, StampedTls, Stamps, stamp_packets
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError
from substrate.core.networks import parse_address

MAX_CONNECTIONS = 10_000
PATIENCE_S = 20.0  # for a handshake, for a request's head, and for each LEAST_BYTES of its body
LEAST_BYTES = 10_000
IDLE_S = 75.0  # longer than the SDK and most proxies keep a connection, so that they are the ones to close it
_READ_BYTES = 2**17  # at a time. aiohttp stops reading once twice as much is untaken, so one turn of the loop is short
_PROMPT_MS = 100  # a request that follows the TLS handshake so soon was waiting for it
_UNREAD_MS = 120_000  # the longest that a caller may leave a reply unread or unacknowledged

# aiohttp logs a malformed request by quoting it. Its sender gets a 400, and our own faults are logged by us.
_SILENT = logging.getLogger("substrate.http")
_SILENT.disabled = True


@dataclass
class _OpenConnections:
    """To make room, the oldest that has never shown a key goes, or else the one that has been idle for longest."""

    count: int = 0
    unauthenticated: dict["Connection", None] = field(default_factory=dict)
    idle: dict["Connection", None] = field(default_factory=dict)


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, pool: _OpenConnections) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(
            server, loop=loop, keepalive_timeout=IDLE_S, read_bufsize=_READ_BYTES, access_log=_SILENT, logger=_SILENT
        )
        self.stamps = Stamps()
        self._arrivals_ms: deque[float] = deque()  # of the requests whose heads are whole, until they begin
        self._head_ms: float | None = None  # the arrival of one whose head is not, or of a WebSocket's next frame
        self._last_body: StreamReader | None = None
        self.peer, self._pool, self._received, self._resting = Peer(), pool, 0, False
        self._timer: asyncio.TimerHandle | None = None
        self._counted: asyncio.Transport | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._made_ms, self._handshake_waited_ms = now_ms(), self.stamps.waited_ms
        self.peer, self._counted, pool = _peer_of(transport), transport, self._pool
        pool.count += 1
        spare = next(iter(pool.unauthenticated or pool.idle), self)
        pool.unauthenticated[self] = None
        self._after_patience(self._drop)
        if pool.count > MAX_CONNECTIONS:
            spare._drop()

    def connection_lost(self, error: BaseException | None) -> None:
        self._leave()
        self._last_body = None  # which refers to this
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        is_between = self._head_ms is None and (not self._last_body or self._last_body.is_eof())
        if is_between and data[:4].strip():  # some clients send an empty line after a body
            self._head_ms = self.stamps.arrived_ms
            if not self._last_body and self._head_ms < self._made_ms + _PROMPT_MS:
                # Under TLS 1.3 it may have come with the handshake's last read, whose wait must count only once.
                self._head_ms = min(self._head_ms, max(self._head_ms, self._made_ms) - self._handshake_waited_ms)
        waiting = len(self._messages)
        super().data_received(data)
        for _ in range(waiting, len(self._messages)):
            self._arrivals_ms.append(self._head_ms or self.stamps.arrived_ms)
            self._head_ms, self._last_body = None, self._messages[-1][1]
        if data and self._resting and not self._messages:  # a part of a head
            self._resting = False
            self._after_patience(self._drop)

    def begin(self, body: StreamReader) -> float:
        """A request's head has come. Returns when its first byte did."""
        self._resting = False
        self._watch(body, self._received - LEAST_BYTES)
        arrived_ms = self.stamps.arrived_ms
        while len(self._arrivals_ms) > len(self._messages):  # aiohttp answers a few by itself, and those never begin
            arrived_ms = self._arrivals_ms.popleft()
        return arrived_ms

    def take_frame(self) -> float:
        """A WebSocket's frame has come. Returns when its first byte did."""
        arrived_ms, self._head_ms = self._head_ms or self.stamps.arrived_ms, None
        return arrived_ms

    def note_authenticated(self) -> None:
        """The current request has a valid key, so this connection is not closed to make room for another."""
        self._unlist()

    def _unlist(self) -> None:
        self._pool.unauthenticated.pop(self, None)
        self._pool.idle.pop(self, None)

    async def finish_response(self, *arguments: Any) -> Any:
        result = await super().finish_response(*arguments)
        self._resting = True
        self._stop_timer()
        if self._counted and self not in self._pool.unauthenticated:
            self._pool.idle[self] = None
        return result

    def _watch(self, body: StreamReader, received: int) -> None:
        if body.is_eof():
            self._stop_timer()
        elif self._received - received >= LEAST_BYTES:
            self._after_patience(self._watch, body, self._received)
        else:
            message = f"the body came too slowly: under {LEAST_BYTES:,} bytes in {PATIENCE_S:g} s"
            body.set_exception(RequestError(message, status=408, code="request_timeout"))

    def _after_patience(self, action: Any, *arguments: object) -> None:
        self._stop_timer()
        self._timer = asyncio.get_running_loop().call_later(PATIENCE_S, action, *arguments)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _drop(self) -> None:
        if transport := self._counted:
            self._leave()
            transport.abort()

    def _leave(self) -> None:
        self._stop_timer()
        self._unlist()
        self._pool.count -= self._counted is not None
        self._counted = None


@contextlib.asynccontextmanager
async def serving_http(
    app: web.Application, listener: socket.socket, tls: ssl.SSLContext | None = None, shutdown_s: float = 2
) -> AsyncIterator[None]:
    runner, pool = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=shutdown_s), _OpenConnections()
    await runner.setup()
    try:
        server = runner.server
        assert server
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MS)  # connections inherit it
        stamp_packets(listener)
        buffer = memoryview(bytearray(_READ_BYTES))

        def connect() -> asyncio.BaseProtocol:
            stamps = (connection := Connection(server, pool)).stamps
            return StampedTls(connection, stamps, tls, PATIENCE_S) if tls else StampedPlain(connection, stamps, buffer)

        accepting = await asyncio.get_running_loop().create_server(connect, sock=listener, backlog=socket.SOMAXCONN)
        with contextlib.closing(accepting):
            yield
    finally:
        await runner.cleanup()


def _peer_of(transport: asyncio.BaseTransport) -> Peer:
    host, *_ = transport.get_extra_info("peername") or ("",)
    certificate = transport.get_extra_info("peercert") or {}
    names = [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"]
    names += [value for _, value in certificate.get("subjectAltName", ()) if isinstance(value, str)]
    return Peer(parse_address(host), frozenset(name.lower() for name in names))
