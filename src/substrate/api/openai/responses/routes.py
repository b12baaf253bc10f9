"""Makes a response, whole or as a stream of events."""

import secrets
import time
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from substrate.api.http.bodies import read_call
from substrate.api.http.replies import json_response
from substrate.api.openai.responses.output import Output, Response, ResponseText
from substrate.api.openai.responses.parameters import Reasoning, ResponseParameters, TextFormat
from substrate.api.outputs import fill_output
from substrate.core.errors import RequestError
from substrate.core.generation import GenerateRequest
from substrate.frontend.call import Call

_OWN_NAMES = {"messages": "input", "response_format": "text"}  # of the fields that a model may find fault with


async def create(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, ResponseParameters)
    output = Output(_head(body, request), call.usage, body.places)
    budget = body.budget_of(call)
    stream = await fill_output(http, call, request, budget, output.add, output.end, output.fail, _OWN_NAMES)
    return json_response(output.response) if stream is None else stream


async def refuse_stored(http: web.Request) -> web.Response:
    message = "this server keeps no response, so none can be fetched, cancelled or deleted"
    raise RequestError(message, status=404, code="response_not_found")


def _head(body: ResponseParameters, request: GenerateRequest) -> Response:
    """A response repeats its request's settings."""
    return Response(
        id=f"resp_{secrets.token_hex(12)}",
        created_at=int(time.time()),
        model=body.model,
        status="in_progress",
        error=None,
        incomplete_details=None,
        output=[],
        usage=None,
        instructions=body.instructions,
        max_output_tokens=request.max_tokens,
        metadata=body.metadata or {},
        parallel_tool_calls=body.parallel_tool_calls is not False,
        previous_response_id=None,
        reasoning=replace(body.reasoning or Reasoning(), effort=body.effort) if body.effort else body.reasoning,
        store=False,
        temperature=request.sampling.temperature,
        text=ResponseText((body.text and body.text.format) or TextFormat("text")),
        tool_choice=body.tool_choice or "auto",
        tools=body.tools or [],
        top_p=request.sampling.top_p,
        truncation="disabled",
    )
