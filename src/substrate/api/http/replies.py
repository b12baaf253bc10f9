"""The shape of a reply, and of an error."""

import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import msgspec
from aiohttp import web

from substrate.core.errors import (
    SCHEMA_MISMATCH,
    BudgetError,
    LimitError,
    RequestError,
    SubstrateError,
    UnavailableError,
)
from substrate.ipc.parcels import remote
from substrate.ipc.turns import PIECE_BYTES, take_turn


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


def error_body(error: SubstrateError) -> ErrorReply:
    kind = "invalid_request_error" if isinstance(error, RequestError) else "server_error"
    kind = error.code if isinstance(error, LimitError) else kind
    body = Error(message=error.message, type=kind, param=error.param, code=error.code)
    if isinstance(error, BudgetError) and error.predicted_ms is not None:
        body["predicted_ms"] = error.predicted_ms
    return {"error": body}


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


@remote
def encode_json(body: object) -> memoryview:
    return memoryview(msgspec.json.encode(body))


async def send_parts(
    http: web.Request, parts: Sequence[bytes | memoryview], headers: dict[str, str] | None = None
) -> web.StreamResponse:
    """A large body is written a piece at a time, as fast as its caller reads it."""
    headers = headers or {"Content-Type": "application/json"}
    if (size := sum(map(len, parts))) <= PIECE_BYTES:
        return web.Response(body=b"".join(parts), headers=headers)
    await (response := web.StreamResponse(headers=headers | {"Content-Length": str(size)})).prepare(http)
    piece = bytearray()
    for part in parts:
        for at in range(0, len(part), PIECE_BYTES):
            piece += part[at : at + PIECE_BYTES]
            if len(piece) >= PIECE_BYTES:
                await response.write(piece)
                await take_turn()
                piece = bytearray()
    await response.write_eof(bytes(piece))
    return response


def error_response(http: web.Request, error: SubstrateError) -> web.Response:
    if http.path.startswith("/v2/") or http.path == "/v2":
        headers = _advice(error) | {"Substrate-Code": error.code}
        return json_response(PlainErrorReply(error=error.message), error.status, headers)
    return json_response(error_body(error), error.status, _advice(error))


def _advice(error: SubstrateError) -> dict[str, str]:
    """Stock clients try again unless they are told not to, even long after a deadline."""
    if isinstance(error, LimitError) and error.retry_after_s:
        return {"Retry-After": str(math.ceil(error.retry_after_s))}
    if isinstance(error, BudgetError | LimitError) or error.code == SCHEMA_MISMATCH:
        return {"x-should-retry": "false"}
    return {"Retry-After": "1"} if isinstance(error, UnavailableError) else {}
