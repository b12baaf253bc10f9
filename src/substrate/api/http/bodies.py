"""Reads an HTTP request's body, within its limits. A large one goes into shared memory, and a worker decodes it."""

import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar

from aiohttp import web

from substrate.api.calls import CallParameters, attach, checked_metadata, read_request
from substrate.api.decoding import LIGHT_BYTES, check_values, decode_json, is_heavy
from substrate.api.http.context import CALL, models_for
from substrate.core.errors import RequestError
from substrate.core.requests import MAX_BODY_BYTES, Image, Request
from substrate.frontend.call import Call
from substrate.frontend.promises import in_time
from substrate.ipc.parcels import remote
from substrate.ipc.pieces import SpillBuffer
from substrate.ipc.turns import PIECE_BYTES, take_turn
from substrate.tasks.resources import in_worker

T = TypeVar("T")
C = TypeVar("C", bound=CallParameters)


async def read_json(http: web.Request, shape: type[T]) -> T:
    if await is_heavy(text := await read_body(http)):
        decoded: T = await in_worker(_decode, text, shape if hasattr(shape, "__struct_fields__") else None)
        return decoded
    return decode_json(bytes(text), shape)


async def read_call(http: web.Request, call: Call[Any], shape: type[C]) -> tuple[C, Any]:
    """The parameters, and the request that they make. From then on, only the request is sure to have the content."""
    if await is_heavy(text := await read_body(http)):
        with contextlib.suppress(RequestError):  # a wrong one is refused later, with its model in its trace
            call.budget = call.read_budget() if "substrate-budget-ms" in call.headers else call.budget
        async with in_time(call, "reading the body"):  # by its headers' budget, so a late one is never decoded
            return await read_request(call, models_for(http), _skim_json, _read_json, text, shape, heavy=True)
    try:
        body = decode_json(bytes(text), shape)
    except RequestError:
        with contextlib.suppress(RequestError):  # its trace and its result can still say whose it was
            _note(call, decode_json(bytes(text), CallParameters))
        raise
    _note(call, body)
    return (body := body.with_defaults(defaults_for(http, call))), body.to_request()


def defaults_for(http: web.Request, call: Call[Any]) -> Mapping[str, Any]:
    return models_for(http).defaults(call.model or "", call.kind)


def _note(call: Call[Any], body: CallParameters) -> None:
    call.model = body.model
    attach(call, body.metadata)


@remote
def _decode(text: bytes | memoryview, shape: type | None) -> Any:
    check_values(text := bytes(text))
    return decode_json(text, shape or dict[str, Any])


@remote
def _skim_json(text: bytes | memoryview) -> tuple[str | None, dict[str, Any]]:
    """Its model and its metadata. What is wrong with them is found again when all of it is read."""
    check_values(text := bytes(text))
    model, metadata = None, {}
    with contextlib.suppress(RequestError):
        model = (head := decode_json(text, CallParameters)).model
        metadata = checked_metadata(head.metadata)
    return model, metadata


@remote
def _read_json(
    text: bytes | memoryview, shape: type[C], defaults: dict[str, Any], context: int
) -> tuple[C, Request[Any]]:
    checked_metadata((body := decode_json(bytes(text), shape)).metadata)
    (request := (body := body.with_defaults(defaults)).to_request()).check_size(context)
    return body.without_content(), request.with_images(Image.as_file) if len(text) > LIGHT_BYTES else request


async def read_body(http: web.Request) -> bytes | memoryview:
    content, call, size = http.content, http[CALL], http.content_length or 0
    try:
        if content.is_eof() and content.total_bytes == size <= PIECE_BYTES:  # all of it came with its head
            call.hold_bytes(size)
            return content.read_nowait()
        body = SpillBuffer(LIGHT_BYTES if size <= LIGHT_BYTES else 0)
        while size <= MAX_BODY_BYTES and (chunk := await content.readany()):
            call.hold_bytes(len(chunk))
            body.write(chunk)
            size = max(size, body.size)
            if not content.at_eof():
                await take_turn()
    except web.RequestPayloadError as error:
        raise RequestError(f"the body cannot be read: {error}") from None
    if size > MAX_BODY_BYTES:
        message = f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB"
        raise RequestError(message, status=413, code="request_too_large")
    return body.content()
