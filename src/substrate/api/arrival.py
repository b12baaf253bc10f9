"""When a connection's bytes reached this machine, which is long before they are read if the server was held up.

Linux stamps each packet as it comes. An event loop does not pass that on, but it asks a buffered protocol for room
just before each read. At that moment the stamp of the first unread byte can still be had, by peeking at it.
gRPC keeps its sockets to itself, so there the loop's own lag stands in.
"""

import asyncio
import contextlib
import socket
import ssl
import struct
import time
from asyncio.sslproto import SSLProtocol
from typing import Any

from substrate.core.clock import now_ms

_SO_TIMESTAMPNS = 35
_STAMP = struct.Struct("ll")  # seconds since 1970, and nanoseconds
_STAMP_ROOM = socket.CMSG_SPACE(_STAMP.size)
_PEEK = int(socket.MSG_PEEK | socket.MSG_DONTWAIT)
_TICK_MS, _WATCH_MS = 10, 2000


class _Borrowed(socket.socket):
    def __del__(self) -> None:
        """The descriptor is the transport's, which closes it."""


class Stamps:
    """Of one connection."""

    arrived_ms = 0.0  # the first byte of the latest read
    waited_ms = 0.0  # for the server to read them, summed over all reads

    def attach(self, transport: asyncio.BaseTransport) -> None:
        own = transport.get_extra_info("socket")
        self._socket = _Borrowed(own.family, own.type, 0, own.fileno())

    def note_read(self) -> None:
        waited_ms = 0.0
        with contextlib.suppress(OSError):  # there is nothing to read, or the read will fail too
            for *_, stamp in self._socket.recvmsg(1, _STAMP_ROOM, _PEEK)[1]:
                seconds, nanoseconds = _STAMP.unpack(stamp)
                waited_ms = max((time.time() - seconds) * 1e3 - nanoseconds / 1e6, 0)
        self.arrived_ms, self.waited_ms = now_ms() - waited_ms, self.waited_ms + waited_ms


class StampedPlain(asyncio.BufferedProtocol):
    """Stands before a protocol. All of a loop's connections can share one `buffer`."""

    def __init__(self, inner: asyncio.Protocol, stamps: Stamps, buffer: memoryview) -> None:
        self._inner, self._stamps, self._buffer = inner, stamps, buffer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._stamps.attach(transport)
        self._inner.connection_made(transport)

    def get_buffer(self, _: int) -> memoryview:
        self._stamps.note_read()
        return self._buffer

    def buffer_updated(self, size: int) -> None:
        self._inner.data_received(self._buffer[:size].tobytes())

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._inner.connection_lost(error)


class StampedTls(SSLProtocol):
    def __init__(self, inner: asyncio.Protocol, stamps: Stamps, tls: ssl.SSLContext, handshake_s: Any) -> None:
        super().__init__(asyncio.get_running_loop(), inner, tls, None, True, ssl_handshake_timeout=handshake_s)  # type: ignore[arg-type]
        self._stamps = stamps

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._stamps.attach(transport)
        super().connection_made(transport)

    def get_buffer(self, size: int) -> memoryview:
        self._stamps.note_read()
        return super().get_buffer(size)


class LoopLag:
    """A timer tells when the loop was held up. It runs only while calls come, so that an idle server sleeps."""

    _due_ms = _stalled_since_ms = _until_ms = 0.0

    def arrival_ms(self) -> float:
        """Of a call that begins now. If the loop has just been held up, it may have waited for all of that time."""
        self._until_ms = (now := now_ms()) + _WATCH_MS
        if not self._due_ms:
            self._tick()
        return min(now, self._due_ms, self._stalled_since_ms or now)

    def _tick(self) -> None:
        now = now_ms()
        self._stalled_since_ms = self._due_ms if now > self._due_ms + _TICK_MS else 0.0
        self._due_ms = now + _TICK_MS
        if now < self._until_ms or self._stalled_since_ms:
            asyncio.get_running_loop().call_later(_TICK_MS / 1000, self._tick)
        else:
            self._due_ms = 0.0


def stamp_packets(listener: socket.socket) -> None:
    """Its connections inherit this, those that wait to be accepted too."""
    listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
