"""The shape of a reply, and of an error."""

import math
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

import msgspec
from aiohttp import web

from substrate.api.http.context import CALL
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

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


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


class CohereErrorReply(TypedDict):
    id: str
    message: str
    param: str | None
    code: str


class AnthropicErrorReply(msgspec.Struct):
    type: Literal["error"]
    error: Error
    request_id: str


def error_shape(path: str) -> type:
    if path.startswith("/v1/messages"):
        return AnthropicErrorReply
    if path == "/v2/rerank":
        return CohereErrorReply
    return PlainErrorReply if path.startswith("/v2/") or path == "/v2" else ErrorReply


def is_anthropic(http: web.Request) -> bool:
    """Its clients also come to routes that it shares with OpenAI, such as /v1/models."""
    return "anthropic-version" in http.headers or error_shape(http.path) is AnthropicErrorReply


def anthropic_error_body(error: SubstrateError, request_id: str) -> AnthropicErrorReply:
    body = error_body(error)["error"]
    body["type"] = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    if error.code == "context_length_exceeded":  # agents shorten their history when they read these words
        body["message"] = f"prompt is too long: {error.message}"
    return AnthropicErrorReply("error", body, request_id)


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
    shape, headers = error_shape(http.path), _advice(error)
    body: object = error_body(error)
    if is_anthropic(http):
        body = anthropic_error_body(error, http[CALL].id)
    elif shape is CohereErrorReply:
        body = CohereErrorReply(id=http[CALL].id, message=error.message, param=error.param, code=error.code)
    elif shape is PlainErrorReply:
        body, headers["Substrate-Code"] = PlainErrorReply(error=error.message), error.code
    return json_response(body, error.status, headers)


def _advice(error: SubstrateError) -> dict[str, str]:
    """Stock clients try again unless they are told not to, even long after a deadline."""
    if isinstance(error, LimitError) and error.retry_after_s:
        return {"Retry-After": str(math.ceil(error.retry_after_s))}
    if isinstance(error, BudgetError | LimitError) or error.code == SCHEMA_MISMATCH:
        return {"x-should-retry": "false"}
    return {"Retry-After": "1"} if isinstance(error, UnavailableError) else {}
