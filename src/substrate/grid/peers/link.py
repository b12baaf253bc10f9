"""The WebSocket from one node to another: how each proves itself, and how frames share it."""

import asyncio
import contextlib
import secrets
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping

import aiohttp
from aiohttp import web

from substrate.core.errors import UnavailableError
from substrate.grid.peers import codec
from substrate.grid.peers.calls import Frame
from substrate.grid.secret import Secret

ROUTE = "/v1/grid/link"
CHALLENGE = "Substrate-Run"
_NONCE, _PROOF = "Substrate-Nonce", "Substrate-Proof"
_PROTOCOL = "1"
_PIECE_BYTES = 2**16
_WHOLE, _PIECE, _LAST_PIECE = b"w", b"p", b"l"

Socket = aiohttp.ClientWebSocketResponse | web.WebSocketResponse


class Link:
    """A large frame goes in pieces, and other calls' frames go between them. So an image delays no token or ping."""

    def __init__(self, ws: Socket) -> None:
        self.heard = 0  # counts what comes
        self._ws, self._filled, self._ending = ws, asyncio.Event(), False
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
        if own := self._ws.get_extra_info("socket"):  # or the kernel would queue megabytes ahead of a small frame
            with contextlib.suppress(OSError):  # it has closed already, as the first receive finds
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * _PIECE_BYTES)
        writing, pieces = asyncio.create_task(self._write()), []
        try:
            while (message := await self._ws.receive()).type == aiohttp.WSMsgType.BINARY:
                self.heard += 1
                kind, data = message.data[:1], message.data[1:]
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
        with contextlib.suppress(ConnectionError):
            while await self._filled.wait():
                self._filled.clear()
                if self._small:
                    await self._ws.send_bytes(self._take_small())
                if self._large:
                    await self._ws.send_bytes(self._take_piece())
                    self._filled.set()
                    await asyncio.sleep(0)
                elif self._ending and not self._small:
                    await self._ws.close()

    def _take_small(self) -> bytes:
        frames, self._small = self._small, []
        return b"".join([_WHOLE, codec.list_head(len(frames)), *frames])

    def _take_piece(self) -> bytes:
        number, data = self._large.popleft()
        if rest := data[_PIECE_BYTES:]:
            self._large.appendleft((number, rest))
        return (_PIECE if rest else _LAST_PIECE) + data[:_PIECE_BYTES]


@contextlib.asynccontextmanager
async def dial(session: aiohttp.ClientSession, secret: Secret, name: str, url: str) -> AsyncIterator[Link]:
    """A proof names the run of the node that it is for, so whoever takes that node's port later learns nothing."""
    async with asyncio.timeout(3):
        async with session.get(url + ROUTE, allow_redirects=False) as challenge:
            words = _PROTOCOL, name, challenge.headers.get(CHALLENGE, ""), secrets.token_hex(16)
        headers = {_NONCE: words[-1], _PROOF: secret.proof("caller", *words)}
        ws = await session.ws_connect(url + ROUTE, headers=headers, max_msg_size=0)
    try:
        if not secret.is_proof(str((await ws.receive(3)).data), "callee", *words):
            raise UnavailableError("it does not know the Grid's secret")
        yield Link(ws)
    finally:
        with contextlib.suppress(TimeoutError):  # a frozen node would not say goodbye
            async with asyncio.timeout(0.05):
                await ws.close()


def proof_in_return(secret: Secret, name: str, run: str, headers: Mapping[str, str]) -> str | None:
    """None unless the caller has proved itself."""
    words = _PROTOCOL, name, run, headers.get(_NONCE, "")
    return secret.proof("callee", *words) if secret.is_proof(headers.get(_PROOF, ""), "caller", *words) else None
