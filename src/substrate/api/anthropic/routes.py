"""/v1/messages, whole or as a stream of events, and /v1/messages/count_tokens."""

import functools
from typing import Any

from aiohttp import web
from msgspec import Struct

from substrate.api.anthropic.output import Output
from substrate.api.anthropic.parameters import CountParameters, MessageParameters
from substrate.api.http.bodies import read_call
from substrate.api.http.context import GATE
from substrate.api.http.replies import anthropic_error_body, json_response
from substrate.api.outputs import fill_output
from substrate.frontend.call import Call

# Of the fields that a model may find fault with.
_OWN_NAMES = {"response_format": "output_config", "continue_final_message": "messages"}


class TokenCount(Struct):
    input_tokens: int


async def create(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, MessageParameters)
    output = Output(request, call.usage, shows_thinking=not (body.thinking and body.thinking.display == "omitted"))
    budget = body.budget_of(call)
    failure = functools.partial(anthropic_error_body, request_id=call.id)
    stream = await fill_output(http, call, request, budget, output.add, output.end, failure, _OWN_NAMES)
    return json_response(output.message) if stream is None else stream


async def count_tokens(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, CountParameters)
    answer = await http.app[GATE].result(call, request, call.read_budget(body.budget_ms))
    return json_response(TokenCount(len(answer.tokens)))
