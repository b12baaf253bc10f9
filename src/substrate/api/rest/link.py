"""/v1/grid/link, where another node calls this one."""

import asyncio

from aiohttp import web

from substrate.accounts.audit import DENIED
from substrate.api.connections import Connection
from substrate.api.http.context import CALL, GATE, SITE
from substrate.api.http.replies import error_body, json_response
from substrate.core.errors import RequestError
from substrate.grid.peers import link
from substrate.grid.peers.tunnel import HANDSHAKE_S, MAX_MESSAGE_BYTES, Tunnel

_HEARTBEAT_S = 20  # the caller's own checks are far quicker; this frees what a caller that is gone had asked for


async def attend(http: web.Request) -> web.StreamResponse:
    def deny() -> RequestError:
        error = RequestError("this route is for the Grid's nodes", status=401, code="invalid_api_key")
        gate.accounts.note_denial(http[CALL].audit_entry(DENIED, error, f"GET {link.ROUTE}"))
        return error

    gate, grid, connection = http.app[GATE], http.app[SITE].grid, http.protocol
    assert grid and isinstance(connection, Connection)
    if not (key := grid.bus.keyring.find(http.headers.get(link.KEY_ID, ""))):
        return json_response(error_body(deny()), 401)
    socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False, heartbeat=_HEARTBEAT_S, timeout=0.1)
    await socket.prepare(http)
    tunnel = Tunnel(socket, key, grid.members.me.name)
    try:
        async with asyncio.timeout(HANDSHAKE_S):
            await tunnel.shake_hands()
    except (ConnectionError, TimeoutError):  # as when a node no longer needs the link
        return socket
    except OSError:
        deny()
        return socket
    connection.note_authenticated()
    await grid.attend(link.Link(tunnel))
    return socket
