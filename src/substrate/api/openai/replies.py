"""Sends a generation as one JSON body or as server-sent events. Chat and completions differ only in their Shape."""

import secrets
import time
from collections.abc import Iterable
from typing import Any, Protocol

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from substrate.api.calls import encode_reply
from substrate.api.http.context import GATE
from substrate.api.http.events import send_events
from substrate.api.http.replies import encode_json, send_parts
from substrate.api.openai.parameters import Parameters
from substrate.core.generation import Delta, GenerateRequest, join_deltas
from substrate.core.requests import Usage
from substrate.frontend.call import Call
from substrate.ipc.parcels import remote

_FEW_ENTRIES = 8192  # tokens and their log-probabilities, which the event loop puts into a reply itself


class CachedTokens(Struct):
    cached_tokens: int


class ReasoningTokens(Struct):
    reasoning_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens | UnsetType = UNSET


class Generation(Struct, tag_field="object"):
    id: str
    created: int
    model: str


class Shape(Protocol):
    id_prefix: str
    whole_type: Any  # each is a Generation, whose next fields are `choices` and `usage`
    chunk_type: Any

    def whole(self, choice: Delta) -> object: ...

    def chunks(self, delta: Delta) -> Iterable[object]: ...


async def reply(
    http: web.Request, call: Call[Any], body: Parameters, request: GenerateRequest, shape: Shape
) -> web.StreamResponse:
    head = f"{shape.id_prefix}-{secrets.token_hex(12)}", int(time.time()), request.model
    budget = body.budget_of(call)
    answer = await http.app[GATE].infer(call, request, budget)
    if not body.stream:
        deltas = [delta async for some in answer for delta in some]
        tokens = len(deltas) + request.echo * request.n * answer.usage.input_tokens
        weight = tokens * (1 + (request.alternatives or 0)) / _FEW_ENTRIES
        return await send_parts(http, [await encode_reply(call, weight, _whole, shape, head, deltas, answer.usage)])
    with_usage, reasoning_tokens = bool(body.stream_options and body.stream_options.include_usage), 0

    def chunks(delta: Delta) -> list[object]:
        nonlocal reasoning_tokens
        reasoning_tokens += delta.reasoning is not None
        return [shape.chunk_type(*head, [choice], None if with_usage else UNSET) for choice in shape.chunks(delta)]

    def last() -> list[object]:
        return [shape.chunk_type(*head, [], _usage(answer.usage, reasoning_tokens))] if with_usage else []

    return await send_events(http, answer, chunks, last)


@remote
def _whole(shape: Shape, head: tuple[str, int, str], deltas: list[Delta], usage: Usage) -> memoryview:
    counts = _usage(usage, sum(delta.reasoning is not None for delta in deltas))
    return encode_json(shape.whole_type(*head, list(map(shape.whole, join_deltas(deltas))), counts))


def _usage(usage: Usage, reasoning_tokens: int) -> CompletionUsage:
    counts = usage.input_tokens, usage.output_tokens, usage.input_tokens + usage.output_tokens
    details = ReasoningTokens(reasoning_tokens) if reasoning_tokens else UNSET
    return CompletionUsage(*counts, CachedTokens(usage.cached_tokens), details)


def finite(logprob: float) -> float:
    """JSON has no minus infinity; OpenAI sends this in its place."""
    return max(logprob, -9999.0)


def token_text(token: bytes) -> str:
    """A token may be part of a character. OpenAI spells such bytes with backslashes."""
    return token.decode(errors="backslashreplace")
