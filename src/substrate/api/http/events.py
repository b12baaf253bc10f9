"""Sends an answer as server-sent events."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from aiohttp import web

from substrate.api.http.context import has_hung_up
from substrate.api.http.replies import error_body
from substrate.core.errors import SubstrateError
from substrate.core.faults import as_error
from substrate.core.requests import Event
from substrate.frontend.call import Call

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def send_events(
    http: web.Request,
    answer: Call[Event],
    bodies: Callable[[Event], Iterable[object]],
    last_bodies: Callable[[], Iterable[object]] = tuple,
    failure_body: Callable[[SubstrateError], object] = error_body,
    named: bool = False,
) -> web.StreamResponse:
    """If they are `named`, each goes by the `type` in its body, and no [DONE] follows them."""
    encode, done = (_encode_named, b"") if named else (_encode, b"data: [DONE]\n\n")
    events: list[Event] | None = await anext(answer)  # until then, an error can still be a status
    response = web.StreamResponse(headers=_HEADERS)
    await response.prepare(http)
    try:
        while events:
            data = encode(body for event in events for body in bodies(event))
            if has_hung_up(http):
                raise ConnectionError
            answer.note_sent()
            if data:
                await response.write(data)
            events = await anext(answer, None)
        ending = encode(last_bodies()) + done
    except ConnectionError:  # nobody is left to be told
        raise
    except Exception as fault:
        answer.error = as_error(fault)
        ending = encode([failure_body(answer.error)])
    await response.write_eof(ending)
    return response


def _encode(bodies: Iterable[Any]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(body) for body in bodies)


def _encode_named(bodies: Iterable[Any]) -> bytes:
    return b"".join(b"event: %b\n%b" % (body.type.encode(), _encode([body])) for body in bodies)
