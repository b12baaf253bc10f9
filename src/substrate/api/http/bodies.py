"""Reads an HTTP request's body, within its limits."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any, TypeVar

from aiohttp import web

from substrate.api.calls import CallParameters, attach
from substrate.api.decoding import check_values, decode_json
from substrate.api.http.context import CALL, GATE
from substrate.core.errors import RequestError
from substrate.core.requests import MAX_BODY_BYTES
from substrate.frontend.call import Call

T = TypeVar("T")
C = TypeVar("C", bound=CallParameters)

_READ_BYTES = 2**21


async def read_json(http: web.Request, shape: type[T]) -> T:
    await check_values(body := await read_body(http))
    return decode_json(body, shape)


async def read_call(http: web.Request, call: Call[Any], shape: type[C]) -> C:
    await check_values(text := await read_body(http))
    try:
        body = decode_json(text, shape)
    except RequestError:
        with contextlib.suppress(RequestError):  # its trace and its result can still say whose it was
            _note(call, decode_json(text, CallParameters))
        raise
    _note(call, body)
    return body.with_defaults(defaults_for(http, call))


def defaults_for(http: web.Request, call: Call[Any]) -> Mapping[str, Any]:
    return http.app[GATE].models_for(http[CALL]).defaults(call.model or "", call.kind)


def _note(call: Call[Any], body: CallParameters) -> None:
    call.model = body.model
    attach(call, body.metadata)


async def read_body(http: web.Request) -> bytes:
    body, call, size = io.BytesIO(), http[CALL], http.content_length or 0
    http.content.set_read_chunk_size(_READ_BYTES)
    try:
        while size <= MAX_BODY_BYTES and (chunk := await http.content.readany()):
            size = max(size, body.tell() + body.write(chunk))
            call.hold_bytes(len(chunk))
    except web.RequestPayloadError as error:
        raise RequestError(f"the body cannot be read: {error}") from None
    if size > MAX_BODY_BYTES:
        message = f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB"
        raise RequestError(message, status=413, code="request_too_large")
    return body.getvalue()
