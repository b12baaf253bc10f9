"""Sends a generation as one JSON body or as server-sent events. Chat and completions differ only in their Shape."""

import secrets
import time
from typing import Any, Protocol

from aiohttp import web

from substrate.api.http.context import GATE
from substrate.api.http.events import send_events
from substrate.api.http.replies import json_response
from substrate.api.openai.parameters import Parameters
from substrate.core.generation import Delta, GenerateRequest, join_deltas
from substrate.core.requests import Usage
from substrate.frontend.call import Call


class Shape(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, choice: Delta) -> object: ...

    def chunks(self, delta: Delta) -> list[object]: ...


async def reply(
    http: web.Request, call: Call[Any], parameters: Parameters, request: GenerateRequest, shape: Shape
) -> web.StreamResponse:
    head = {
        "id": f"{shape.id_prefix}-{secrets.token_hex(12)}",
        "object": shape.chunk_object if parameters.stream else shape.whole_object,
        "created": int(time.time()),
        "model": request.model,
    }
    budget = call.read_budget(
        parameters.budget_ms, token_budget_ms=parameters.token_budget_ms, streamed=bool(parameters.stream)
    )
    answer = await http.app[GATE].infer(call, request, budget)
    if parameters.stream:
        with_usage = bool(parameters.stream_options and parameters.stream_options.include_usage)
        return await _stream(http, answer, head, shape, with_usage)
    deltas = [delta async for some in answer for delta in some]
    usage = _usage(answer.usage, sum(delta.reasoning is not None for delta in deltas))
    return json_response(head | {"choices": list(map(shape.whole, join_deltas(deltas))), "usage": usage})


async def _stream(
    http: web.Request, answer: Call[Delta], head: dict[str, object], shape: Shape, with_usage: bool
) -> web.StreamResponse:
    thought, head = 0, head | {"usage": None} if with_usage else head

    def chunks(delta: Delta) -> list[object]:
        nonlocal thought
        thought += delta.reasoning is not None
        return [head | {"choices": [chunk]} for chunk in shape.chunks(delta)]

    def last() -> list[object]:
        return [head | {"choices": [], "usage": _usage(answer.usage, thought)}] if with_usage else []

    return await send_events(http, answer, chunks, last)


def _usage(usage: Usage, reasoning_tokens: int) -> object:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    } | ({"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}} if reasoning_tokens else {})


def finite(logprob: float) -> float:
    """JSON has no minus infinity; OpenAI sends this in its place."""
    return max(logprob, -9999.0)


def token_text(token: bytes) -> str:
    """A token may be part of a character. OpenAI spells such bytes with backslashes."""
    return token.decode(errors="backslashreplace")
