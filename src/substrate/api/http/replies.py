"""The shape of a reply, and of an error."""

import math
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


def error_response(http: web.Request, error: SubstrateError) -> web.Response:
    if http.path.split("/")[1:2] == ["v2"]:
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
