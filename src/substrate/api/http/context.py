"""What a route finds on its request: the gate, its call, and a place for what the audit log should say."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.typedefs import Handler

from substrate.api.calls import METADATA_HEADER, attach
from substrate.core.requests import Work
from substrate.frontend.call import Call
from substrate.frontend.view import View

if TYPE_CHECKING:  # a worker imports the routes for their types, and should not load the whole server with them
    from substrate.api.site import Site
    from substrate.frontend.gate import Gate

GATE: "web.AppKey[Gate]" = web.AppKey("gate")
SITE: "web.AppKey[Site]" = web.AppKey("site")
CALL: web.RequestKey[Call[Any]] = web.RequestKey("call")
NOTED: web.RequestKey[tuple[str | None, dict[str, Any]]] = web.RequestKey("noted")


def inference(kind: Work, route: Callable[[web.Request, Call[Any]], Awaitable[web.StreamResponse]]) -> Handler:
    async def handler(http: web.Request) -> web.StreamResponse:
        with http.app[GATE].attend(call := http[CALL], kind):
            await http.app[GATE].floods.wait(call.key.tenant)
            attach(call, http.headers.get(METADATA_HEADER))
            await (response := await route(http, call)).prepare(http)
            await response.write_eof()  # here, so that the trace counts to the last byte
            return response

    return handler


def models_for(http: web.Request) -> View:
    return http.app[GATE].models_for(http[CALL])


def subprotocols_of(http: web.Request) -> list[str]:
    return [name.strip() for name in http.headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]


def has_hung_up(http: web.Request) -> bool:
    return not http.transport or http.transport.is_closing()


def note_for_audit(http: web.Request, target: str | None, /, **details: Any) -> None:
    """Once they have been checked, so that no stray text reaches the log."""
    http[NOTED] = target, details
