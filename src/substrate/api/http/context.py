"""What a route finds on its request: the gate, the exchange, and a place for what the audit log should say."""

from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from substrate.api.exchange import Exchange
from substrate.api.gate import Gate
from substrate.core.requests import Kind
from substrate.node.call import Call
from substrate.node.view import View

GATE = web.AppKey("gate", Gate)
EXCHANGE = web.RequestKey("exchange", Exchange)
NOTED: web.RequestKey[tuple[str | None, dict[str, Any]]] = web.RequestKey("noted")


def inference(kind: Kind, route: Callable[[web.Request, Call], Awaitable[web.StreamResponse]]) -> Handler:
    async def handler(http: web.Request) -> web.StreamResponse:
        with http.app[GATE].attend(http[EXCHANGE], kind) as call:
            return await route(http, call)

    return handler


def models_for(http: web.Request) -> View:
    return http.app[GATE].models_for(http[EXCHANGE])


def has_hung_up(http: web.Request) -> bool:
    return not http.transport or http.transport.is_closing()


def note_for_audit(http: web.Request, target: str | None, /, **details: Any) -> None:
    """Once they have been checked, so that no stray text reaches the log."""
    http[NOTED] = target, details
