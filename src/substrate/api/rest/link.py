"""/v1/grid/link, where another node calls this one."""

from aiohttp import web

from substrate.accounts.audit import DENIED
from substrate.api.connections import Connection
from substrate.api.http.context import CALL, GATE, SITE
from substrate.api.http.replies import error_body, json_response
from substrate.core.errors import RequestError
from substrate.grid.peers import link

_HEARTBEAT_S = 20  # the caller's own checks are far quicker; this frees what a caller that is gone had asked for


async def attend(http: web.Request) -> web.StreamResponse:
    gate, grid = http.app[GATE], http.app[SITE].grid
    assert grid and isinstance(http.protocol, Connection)
    own = grid.members.me.record
    if not (proof := link.proof_in_return(grid.bus.secret, own.name, own.run, http.headers)):
        error = RequestError("this route is for the Grid's nodes", status=401, code="invalid_api_key")
        if "Upgrade" in http.headers:  # or it is a node that asks what to prove
            gate.accounts.audit.add_denial(http[CALL].audit_entry(DENIED, error, f"GET {link.ROUTE}"))
            gate.accounts.stir()
        return json_response(error_body(error), 401, {link.CHALLENGE: own.run})
    http.protocol.vouch()
    socket = web.WebSocketResponse(max_msg_size=0, compress=False, heartbeat=_HEARTBEAT_S, timeout=0.1)
    await socket.prepare(http)
    await socket.send_str(proof)
    await grid.attend(link.Link(socket))
    return socket
