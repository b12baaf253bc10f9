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

UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # headers that ask a proxy not to hold a stream
DONE = b"data: [DONE]\n\n"


async def send_events(
    http: web.Request,
    answer: Call[Event],
    bodies: Callable[[Event], Iterable[object]],
    last_bodies: Callable[[], Iterable[object]] = tuple,
    failure_body: Callable[[SubstrateError], object] = error_body,
    named: bool = False,
) -> web.StreamResponse:
    """If they are `named`, each goes by the `type` in its body, and no [DONE] follows them."""
    encode, done = (_encode_named, b"") if named else (encode_events, DONE)
    events: list[Event] | None = await anext(answer)  # until then, an error can still be a status
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"} | UNBUFFERED)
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


def encode_events(bodies: Iterable[Any]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(body) for body in bodies)


def _encode_named(bodies: Iterable[Any]) -> bytes:
    return b"".join(b"event: %b\n%b" % (body.type.encode(), encode_events([body])) for body in bodies)
