"""The connection from one node to another: how it is made, and how frames share it."""

import asyncio
import contextlib
import socket
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable

import aiohttp

from substrate.core.errors import UnavailableError
from substrate.grid.peers import codec
from substrate.grid.peers.calls import Frame
from substrate.grid.peers.tunnel import HANDSHAKE_S, MAX_MESSAGE_BYTES, Tunnel
from substrate.grid.secret import Key

ROUTE = "/v1/grid/link"
KEY_ID = "Substrate-Grid-Key"
_PIECE_BYTES = 2**16
_TCP_NOTSENT_LOWAT = 25  # conda's Python has no name for it
_WHOLE, _PIECE, _LAST_PIECE = b"w", b"p", b"l"


class Link:
    """A large frame goes in pieces, and other calls' frames go between them. So an image delays no token or ping."""

    def __init__(self, tunnel: Tunnel) -> None:
        self.heard = 0  # counts what comes
        self._tunnel, self._filled, self._ending = tunnel, asyncio.Event(), False
        self._small: list[bytes] = []
        self._large: deque[tuple[int, memoryview]] = deque()

    def send(self, frame: Frame) -> None:
        if len(data := codec.encode(frame)) > _PIECE_BYTES or any(number == frame[0] for number, _ in self._large):
            self._large.append((frame[0], memoryview(data)))
        else:
            self._small.append(data)
        self._filled.set()

    def end(self) -> None:
        """Once all has been sent."""
        self._ending = True
        self._filled.set()

    async def run(self, receive: Callable[[Frame], None], decode: Callable[[bytes], list[Frame]]) -> None:
        """Until it is closed, or cancelled."""
        if own := self._tunnel.socket.get_extra_info("socket"):  # or megabytes would queue ahead of a small frame
            with contextlib.suppress(OSError):  # it has closed already, as the first receive finds
                own.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 2 * _PIECE_BYTES)
        writing, pieces = asyncio.create_task(self._write()), []
        try:
            while message := await self._tunnel.receive():
                self.heard += 1
                kind, data = message[:1], message[1:]
                if kind == _WHOLE:
                    deque(map(receive, decode(data)), 0)
                else:
                    pieces.append(data)
                if kind == _LAST_PIECE:
                    receive(*decode(b"".join([codec.list_head(1), *pieces])))
                    pieces.clear()
                del message, data  # or an idle link would keep its last prompt
        finally:
            writing.cancel()

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            while await self._filled.wait():
                self._filled.clear()
                if self._small:
                    await self._tunnel.send(self._take_small())
                if self._large:
                    await self._tunnel.send(self._take_piece())
                    self._filled.set()
                    await asyncio.sleep(0)
                elif self._ending and not self._small:
                    await self._tunnel.socket.close()

    def _take_small(self) -> bytes:
        frames, self._small = self._small, []
        return b"".join([_WHOLE, codec.list_head(len(frames)), *frames])

    def _take_piece(self) -> bytes:
        number, data = self._large.popleft()
        if rest := data[_PIECE_BYTES:]:
            self._large.appendleft((number, rest))
        return (_PIECE if rest else _LAST_PIECE) + data[:_PIECE_BYTES]


@contextlib.asynccontextmanager
async def dial(session: aiohttp.ClientSession, key: Key, own_name: str, name: str, url: str) -> AsyncIterator[Link]:
    """Nothing is sent before the other end has shown that it is the node of that name."""
    try:
        async with asyncio.timeout(HANDSHAKE_S):
            ws = await session.ws_connect(url + ROUTE, headers={KEY_ID: key.id}, max_msg_size=MAX_MESSAGE_BYTES)
    except aiohttp.WSServerHandshakeError as error:
        if error.status == 401:
            raise UnavailableError("it has another secret, or runs Substrate 0.1.0") from None
        raise
    try:
        async with asyncio.timeout(HANDSHAKE_S):
            await (tunnel := Tunnel(ws, key, own_name, name)).shake_hands()
        yield Link(tunnel)
    finally:
        with contextlib.suppress(TimeoutError):  # a frozen node would not say goodbye
            async with asyncio.timeout(0.05):
                await ws.close()
