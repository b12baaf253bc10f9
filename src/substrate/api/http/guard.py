"""HTTP's side of the gate, which stands before every route and turns whatever that raises into a reply."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from substrate.accounts.register import Peer
from substrate.api.connections import Connection
from substrate.api.http.context import CALL, GATE, NOTED, has_hung_up, subprotocols_of
from substrate.api.http.cors import CORS
from substrate.api.http.replies import error_response, is_anthropic
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.faults import as_error
from substrate.core.networks import origin
from substrate.frontend.access import ANY_KEY, Access
from substrate.frontend.call import Call

ACCESS: web.AppKey[Mapping[Any, Access]] = web.AppKey("access")  # by handler
_KEY_PROTOCOL = "openai-insecure-api-key."


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    gate, connection = request.app[GATE], request.protocol
    assert isinstance(connection, Connection)
    arrived_ms = connection.begin(request.content)
    peer = connection.peer
    if gate.proxies:
        peer = Peer(origin(peer.address, request.headers.getall("X-Forwarded-For", ()), gate.proxies), peer.names)
    call: Call[Any] = Call(_with_browsers_key(request), peer, arrived_ms)
    request[CALL] = call
    access, resource = request.app[ACCESS].get(request.match_info.handler, ANY_KEY), request.match_info.route.resource
    route = f"{request.method} {resource.canonical}" if resource and request.match_info.route.method != "*" else None
    try:
        if request.method == "OPTIONS" and (answer := await request.app[CORS].preflight(request)) is not None:
            return answer
        gate.admit(call, access, route)
        if not access.roles:
            return await handler(request)
        connection.note_authenticated()
        if access.traced:  # which counts it as open
            return await handler(request)
        with gate.keeping_open(call):
            return await (_audited(request, handler, route or "") if access.audited else handler(request))
    except web.HTTPException as refusal:
        message = f"{request.method} {request.path}: {refusal.reason}"
        response = error_response(request, RequestError(message, status=refusal.status, code="unknown_route"))
        if "Allow" in refusal.headers:
            response.headers["Allow"] = refusal.headers["Allow"]
        return response
    except Exception as fault:
        response = error_response(request, _error_for(request, fault))
        if gate.floods.is_overrun(call.key.tenant):
            response.force_close()
        return response


async def add_headers(http: web.Request, response: web.StreamResponse) -> None:
    response.headers.update((http.get(CALL) or Call()).reply_headers(http.app[GATE].node.name))
    if CALL in http:  # or its head could not be read
        response.headers.update(http.app[CORS].headers(http))
        if is_anthropic(http):
            response.headers["request-id"] = http[CALL].id


def _with_browsers_key(http: web.Request) -> Mapping[str, str]:
    """A browser can give a WebSocket no header, so OpenAI's clients send the key as a subprotocol."""
    if "Authorization" not in http.headers and http.path == "/v1/realtime":
        for name in subprotocols_of(http):
            if name.startswith(_KEY_PROTOCOL):
                (headers := http.headers.copy())["Authorization"] = f"Bearer {name.removeprefix(_KEY_PROTOCOL)}"
                return headers
    return http.headers


def _error_for(http: web.Request, fault: Exception) -> SubstrateError:
    """A route lets the ConnectionError of a write pass. The reply to it goes nowhere, and nothing is logged."""
    if isinstance(fault, ConnectionError) and has_hung_up(http):
        return RequestError("the caller hung up", code="cancelled")
    return as_error(fault)


async def _audited(http: web.Request, handler: Handler, action: str) -> web.StreamResponse:
    """It runs to its end, and is logged, though its caller hangs up."""

    async def run() -> web.StreamResponse | SubstrateError:
        try:
            result: web.StreamResponse | SubstrateError = await handler(http)
        except Exception as fault:
            result = _error_for(http, fault)
        target, details = http.get(NOTED, (None, {}))
        entry = http[CALL].audit_entry(action, result if isinstance(result, SubstrateError) else None, target, details)
        http.app[GATE].accounts.audit.add(entry)
        return result

    if isinstance(result := await asyncio.shield(run()), SubstrateError):
        raise result
    return result
