"""Opens the WebSocket of /v1/realtime at one address."""

import asyncio
import json
import logging
import ssl
from collections.abc import Mapping

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from substrate.client import wire
from substrate.core.errors import UnavailableError

# At the level DEBUG, the library would log the key and every frame.
_SILENT = logging.Logger("substrate.sockets", logging.CRITICAL + 1)


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """None is followed, since the key would go along."""
        return exc


async def open_session(
    url: str, update: bytes, headers: Mapping[str, str], context: ssl.SSLContext, patience_s: float
) -> ClientConnection:
    """Returns once the server has taken `update`, the session's settings."""
    address = httpx.URL(url)
    is_secure = address.scheme == "https"
    try:
        async with asyncio.timeout(patience_s):
            socket = await _Connect(
                str(address.copy_with(scheme="wss" if is_secure else "ws")),
                additional_headers=headers,
                ssl=context if is_secure else None,
                compression=None,
                open_timeout=None,
                ping_interval=None,
                logger=_SILENT,
            )
            try:
                await _settle(socket, update)
            except BaseException:
                socket.transport.abort()
                raise
            return socket
    except InvalidStatus as refusal:
        status, body = refusal.response.status_code, bytes(refusal.response.body or b"")
        raise wire.error_of(httpx.Response(status, content=body, request=httpx.Request("GET", url))) from None
    except (OSError, EOFError, WebSocketException) as error:  # a timeout is an OSError, as is an alert of TLS
        message = f"cannot reach {url.partition('?')[0]}: {str(error) or type(error).__name__}"
        raise UnavailableError(message, code="unreachable") from error


async def _settle(socket: ClientConnection, update: bytes) -> None:
    await socket.send(update, text=True)
    while True:
        message = await socket.recv()
        with wire.expecting_substrate():
            if (event := json.loads(message))["type"] == "error":
                raise wire.error_in_stream(event["error"])
        if event["type"] == "session.updated":
            return
