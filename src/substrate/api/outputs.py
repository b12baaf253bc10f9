"""What Responses and Messages share: an output that is built up from deltas, and sent whole or as named events."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from aiohttp import web

from substrate.api.http.context import GATE
from substrate.api.http.events import send_events
from substrate.core.budget import Budget
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.generation import Delta, GenerateRequest
from substrate.frontend.call import Call


async def fill_output(
    http: web.Request,
    call: Call[Any],
    request: GenerateRequest,
    budget: Budget,
    add: Callable[[Delta], Iterable[Any]],
    end: Callable[[], Iterable[Any]],
    fail: Callable[[SubstrateError], Any],
    own_names: Mapping[str, str],
) -> web.StreamResponse | None:
    """Returns the stream, if it is one. `own_names` are the protocol's for the fields that an error may name."""
    try:
        answer = await http.app[GATE].infer(call, request, budget)
        if budget.streamed:
            return await send_events(http, answer, add, end, fail, named=True)
        async for deltas in answer:
            for delta in deltas:
                list(add(delta))
    except RequestError as error:
        error.param = own_names.get(error.param or "", error.param)
        raise
    return None
