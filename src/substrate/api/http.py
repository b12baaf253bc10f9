"""HTTP's side of the gate: the guard before every route, and the shape of a reply and of an error."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NotRequired, TypedDict

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from substrate.accounts.register import Peer
from substrate.api.access import ANY_KEY, Access
from substrate.api.connections import Connection
from substrate.api.exchange import Exchange
from substrate.api.gate import Gate, as_error
from substrate.api.peers import origin
from substrate.core.errors import BudgetError, LimitError, RequestError, SubstrateError, UnavailableError
from substrate.core.requests import Kind
from substrate.node.call import Call
from substrate.node.view import View

GATE = web.AppKey("gate", Gate)
ACCESS: web.AppKey[Mapping[Any, Access]] = web.AppKey("access")  # by handler
EXCHANGE = web.RequestKey("exchange", Exchange)
_NOTED: web.RequestKey[tuple[str | None, dict[str, Any]]] = web.RequestKey("noted")


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str
    predicted_ms: NotRequired[float]


class ErrorReply(TypedDict):
    error: Error


class PlainErrorReply(TypedDict):
    """The Open Inference Protocol has room for a message alone. The header Substrate-Code has the code."""

    error: str


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    gate, connection = request.app[GATE], request.protocol
    assert isinstance(connection, Connection)
    connection.begin(request.content)
    address = origin(connection.peer.address, request.headers.getall("X-Forwarded-For", ()), gate.proxies)
    request[EXCHANGE] = exchange = Exchange(request.headers, Peer(address, connection.peer.names))
    access, resource = request.app[ACCESS].get(request.match_info.handler, ANY_KEY), request.match_info.route.resource
    route = f"{request.method} {resource.canonical}" if resource and request.match_info.route.method != "*" else None
    try:
        gate.admit(exchange, access, route)
        if not access.roles:
            return await handler(request)
        connection.vouch()
        if access.traced:  # which counts it as open
            return await handler(request)
        with gate.keeping_open(exchange):
            return await (_audited(request, handler, route or "") if access.audited else handler(request))
    except web.HTTPException as refusal:
        message = f"{request.method} {request.path}: {refusal.reason}"
        error: SubstrateError = RequestError(message, status=refusal.status, code="unknown_route")
        headers = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else {}
    except Exception as fault:
        error = _error_for(request, fault)
        headers = _advice(error)
    if request.path.split("/")[1:2] == ["v2"]:
        return json_response(
            PlainErrorReply(error=error.message), error.status, headers | {"Substrate-Code": error.code}
        )
    return json_response(error_body(error), error.status, headers)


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
    http[_NOTED] = target, details


async def add_headers(http: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(http.app[GATE].reply_headers(http.get(EXCHANGE) or Exchange({}, Peer())))


def error_body(error: SubstrateError) -> ErrorReply:
    kind = "invalid_request_error" if isinstance(error, RequestError) else "server_error"
    kind = error.code if isinstance(error, LimitError) else kind
    body = Error(message=error.message, type=kind, param=error.param, code=error.code)
    if isinstance(error, BudgetError) and error.predicted_ms is not None:
        body["predicted_ms"] = error.predicted_ms
    return {"error": body}


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


def _error_for(http: web.Request, fault: Exception) -> SubstrateError:
    if isinstance(fault, ConnectionError) and has_hung_up(http):
        return RequestError("the caller hung up", code="cancelled")
    return as_error(fault)


def _advice(error: SubstrateError) -> dict[str, str]:
    """Stock clients try again unless they are told not to, even long after a deadline."""
    if isinstance(error, LimitError) and error.retry_after_s:
        return {"Retry-After": str(math.ceil(error.retry_after_s))}
    if isinstance(error, BudgetError | LimitError):
        return {"x-should-retry": "false"}
    return {"Retry-After": "1"} if isinstance(error, UnavailableError) else {}


async def _audited(http: web.Request, handler: Handler, action: str) -> web.StreamResponse:
    """It runs to its end, and is logged, though its caller hangs up."""

    async def run() -> web.StreamResponse | SubstrateError:
        try:
            result: web.StreamResponse | SubstrateError = await handler(http)
        except Exception as fault:
            result = _error_for(http, fault)
        target, details = http.get(_NOTED, (None, {}))
        entry = http[EXCHANGE].entry(action, result if isinstance(result, SubstrateError) else None, target, details)
        http.app[GATE].accounts.audit.add(entry)
        return result

    if isinstance(result := await asyncio.shield(run()), SubstrateError):
        raise result
    return result
