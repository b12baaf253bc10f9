"""HTTP's side of the gate: reading a body, and the shape of an error."""

import asyncio
import codecs
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from substrate.api.gate import Exchange, Gate, as_error, invalid
from substrate.core.errors import BudgetError, RequestError, SubstrateError, UnavailableError
from substrate.core.requests import MAX_BODY_BYTES, Kind
from substrate.node.call import Call

T = TypeVar("T")

MAX_VALUES = 500_000  # decoding cannot leave the event loop, and this many take tens of milliseconds
_SLICE_BYTES = 2**19
OPEN_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})

GATE = web.AppKey("gate", Gate)
EXCHANGE = web.RequestKey("exchange", Exchange)


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    request[EXCHANGE] = Exchange(request.headers)
    try:
        request.app[GATE].admit(request[EXCHANGE], needs_key=request.path not in OPEN_PATHS)
        return await handler(request)
    except web.HTTPException as refusal:
        message = f"{request.method} {request.path}: {refusal.reason}"
        error: SubstrateError = RequestError(message, status=refusal.status, code="unknown_route")
        headers = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else {}
    except Exception as fault:
        error, headers = as_error(fault), {}
    if isinstance(error, UnavailableError):
        headers["Retry-After"] = "1"
    if isinstance(error, BudgetError):  # or stock clients would try again, long after the deadline
        headers["x-should-retry"] = "false"
    if request.path.split("/")[1:2] == ["v2"]:  # that protocol's errors have room for a message alone
        return json_response({"error": error.message}, error.status, headers | {"Substrate-Code": error.code})
    return json_response(error_body(error), error.status, headers)


def inference(kind: Kind, route: Callable[[web.Request, Call], Awaitable[web.StreamResponse]]) -> Handler:
    async def handler(http: web.Request) -> web.StreamResponse:
        with http.app[GATE].attend(http[EXCHANGE], kind) as call:
            return await route(http, call)

    return handler


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request.app[GATE].reply_headers(request.get(EXCHANGE) or Exchange({})))


def error_body(error: SubstrateError) -> object:
    kind = "invalid_request_error" if isinstance(error, RequestError) else "server_error"
    body: dict[str, object] = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, BudgetError) and error.predicted_ms is not None:
        body["predicted_ms"] = error.predicted_ms
    return {"error": body}


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


async def read_json(request: web.Request, shape: type[T]) -> T:
    await check_values(body := await read_body(request))
    return decode_json(body, shape)


async def read_body(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES)
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB"
        raise RequestError(message, status=413, code="request_too_large") from None
    except web.RequestPayloadError as error:
        raise RequestError(f"the body cannot be read: {error}") from None


async def check_values(body: bytes, objects_only: bool = False) -> None:
    """In slices, since counting through a photograph would hold up other requests."""
    count, weights = 0, {b"{": 4} if objects_only else {b"{": 4, b"[": 4, b",": 1}
    for at in range(0, len(body), _SLICE_BYTES) if len(body) > MAX_VALUES / 4 else ():
        part = body[at : at + _SLICE_BYTES]
        count += sum(weight * part.count(mark) for mark, weight in weights.items() if mark in part)
        if count > MAX_VALUES:
            message = f"the body has over {MAX_VALUES} values, with each list or object counted as four"
            raise RequestError(message, status=413, code="request_too_large")
        await asyncio.sleep(0)


def decode_json(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=shape)
    except msgspec.ValidationError as error:
        raise invalid(error) from None
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        _refuse_nan(body, error)
        raise RequestError(f"the body is not JSON in UTF-8: {error}") from None


def _refuse_nan(body: bytes, error: Exception) -> None:
    """Python's own encoder writes NaN and Infinity, which JSON lacks. The nearest key before one is its field."""
    if (byte := re.search(r"\(byte (\d+)\)", str(error))) and body.startswith((b"NaN", b"Inf"), at := int(byte[1])):
        keys = re.findall(rb'"(\w+)"\s*:', body[max(at - 2**16, 0) : at])
        field = keys[-1].decode() if keys else None
        raise RequestError(f"{field or 'the body'} has a value that is not finite, at byte {at}", param=field) from None
