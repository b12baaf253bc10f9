"""What every HTTP request goes through: its id, its key, its timing, and the one shape of its errors."""

import asyncio
import codecs
import hmac
import re
import secrets
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from substrate.core.clock import now_ms
from substrate.core.errors import BudgetError, RequestError, SubstrateError, UnavailableError
from substrate.core.faults import error_for_fault
from substrate.core.traces import ADMIN_TENANT, MAX_NAME_LENGTH
from substrate.node.answer import Answer
from substrate.node.node import Node

T = TypeVar("T")

MAX_BODY_BYTES = 64 * 2**20
_MAX_VALUES = 500_000  # decoding cannot leave the event loop, and this many take tens of milliseconds
_SLICE_BYTES = 2**19
OPEN_PATHS = frozenset({"/healthz", "/readyz"})
_REQUEST_ID = re.compile(f"[ -~]{{1,{MAX_NAME_LENGTH}}}")


@dataclass(slots=True)
class Exchange:
    id: str
    arrived_ms: float
    tenant: str = ""  # once its key has been checked
    answer: Answer[Any] | None = None


NODE = web.AppKey("node", Node)
ADMIN_KEY = web.AppKey("admin key", str)
EXCHANGE = web.RequestKey("exchange", Exchange)


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    given_id = request.headers.get("x-request-id", "")
    usable = _REQUEST_ID.fullmatch(given_id)
    request[EXCHANGE] = Exchange(given_id if usable else f"req_{secrets.token_hex(16)}", now_ms())
    try:
        if request.path not in OPEN_PATHS:
            request[EXCHANGE].tenant = _tenant_of(request)
        if given_id and not usable:
            raise RequestError("x-request-id must be at most 200 printable ASCII characters", param="x-request-id")
        return await handler(request)
    except web.HTTPException as refusal:
        message = f"{request.method} {request.path}: {refusal.reason}"
        body = error_body(RequestError(message, code="unknown_route"))
        allowed = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else None
        return json_response(body, refusal.status, allowed)
    except Exception as fault:
        error = as_error(fault)
    response = json_response(error_body(error), error.status)
    if isinstance(error, UnavailableError):
        response.headers["Retry-After"] = "1"
    if isinstance(error, BudgetError):  # or stock clients would try again, long after the deadline
        response.headers["x-should-retry"] = "false"
    return response


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Substrate-Node"] = request.app[NODE].name
    if exchange := request.get(EXCHANGE):
        answer = exchange.answer
        queue, compute, device = (answer.queue_ms, answer.compute_ms, answer.device_ms) if answer else (0, 0, 0)
        total = now_ms() - exchange.arrived_ms
        timing = f"queue;dur={queue:.2f}, compute;dur={compute:.2f}, device;dur={device:.2f}, total;dur={total:.2f}"
        response.headers.update({"x-request-id": exchange.id, "Server-Timing": timing})


def as_error(fault: Exception) -> SubstrateError:
    error = fault if isinstance(fault, SubstrateError) else error_for_fault("a request failed", fault)
    # Its frames hold the prompt, in a cycle that an idle server would never collect.
    fault.__traceback__ = fault.__context__ = fault.__cause__ = None
    return error


def error_body(error: SubstrateError) -> object:
    kind = "invalid_request_error" if isinstance(error, RequestError) else "server_error"
    body: dict[str, object] = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, BudgetError) and error.predicted_ms is not None:
        body["predicted_ms"] = error.predicted_ms
    return {"error": body}


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


async def read_json(request: web.Request, shape: type[T]) -> T:
    try:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES)
        body = (await request.read()).removeprefix(codecs.BOM_UTF8)
        if len(body) > _MAX_VALUES / 4 and await _count_values(body) > _MAX_VALUES:
            message = f"the body has over {_MAX_VALUES} values, with each list or object counted as four"
            raise RequestError(message, status=413, code="request_too_large")
        return msgspec.json.decode(body, type=shape)
    except web.HTTPRequestEntityTooLarge:
        message = f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB"
        raise RequestError(message, status=413, code="request_too_large") from None
    except msgspec.ValidationError as error:
        raise invalid(error) from None
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError, web.RequestPayloadError) as error:
        raise RequestError(f"the body is not JSON in UTF-8: {error}") from None


async def _count_values(body: bytes) -> int:
    """In slices, since counting through a photograph would hold up other requests."""
    count = 0
    for at in range(0, len(body), _SLICE_BYTES):
        part = body[at : at + _SLICE_BYTES]
        count += sum(weight * part.count(mark) for mark, weight in ((b",", 1), (b"[", 4), (b"{", 4)) if mark in part)
        await asyncio.sleep(0)
    return count


def invalid(error: msgspec.ValidationError) -> RequestError:
    field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
    return RequestError(str(error).replace("`$.", "`"), param=field[1] if field else None)


def _tenant_of(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise RequestError("send a key, as `Authorization: Bearer KEY`", status=401, code="invalid_api_key")
    if not hmac.compare_digest(key.strip().encode(errors="surrogateescape"), request.app[ADMIN_KEY].encode()):
        raise RequestError("the key is wrong", status=401, code="invalid_api_key")
    return ADMIN_TENANT
