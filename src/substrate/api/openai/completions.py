"""/v1/completions"""

import codecs
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from substrate.api.calls import Refused, check_supported
from substrate.api.http.bodies import read_call
from substrate.api.openai.parameters import Alternatives, Parameters, TextsOrTokens, texts_or_tokens
from substrate.api.openai.replies import CompletionUsage, Generation, finite, reply, token_text
from substrate.core.errors import RequestError
from substrate.core.generation import Delta, FinishReason, GenerateRequest, TokenScore
from substrate.frontend.call import Call

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, on this route alone
# Other routes' fields, with the values at which they would change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    "chat_template_kwargs": ({},),
    **dict.fromkeys(("reasoning_effort", "messages", "max_output_tokens"), ()),
}


class CompletionParameters(Parameters, kw_only=True):  # type: ignore[call-arg]
    prompt: TextsOrTokens
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Any] | None = None
    tool_choice: Refused = None
    top_logprobs: Refused = None
    chat_template_kwargs: Refused = None
    reasoning_effort: Refused = None
    messages: Refused = None
    max_output_tokens: Refused = None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A raw prompt has no template that thinking could be steered by."""
        body: Self = Parameters.with_defaults(
            self, {**defaults, "reasoning_effort": None, "thinking_token_budget": None}
        )
        return body

    def to_request(self) -> GenerateRequest:
        check_supported(self, _UNSUPPORTED)
        if self.tools:
            raise RequestError(
                "tools need a conversation; use /v1/chat/completions", code="unsupported_parameter", param="tools"
            )
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens must be at least 1, unless echo is set", param="max_tokens")
        max_tokens = self.max_completion_tokens or (_DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens)
        return self.generation(texts_or_tokens(self.prompt, "prompt"), max_tokens, self.logprobs, bool(self.echo))


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


class Completion(Generation, tag="text_completion"):
    """Also one chunk of a stream."""

    choices: list[CompletionChoice]
    usage: CompletionUsage | UnsetType | None = UNSET


async def create(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, CompletionParameters)
    return await reply(http, call, body, request, _CompletionShape(body.logprobs is not None))


@dataclass
class _CompletionShape:
    id_prefix, whole_type, chunk_type = "cmpl", Completion, Completion

    _with_logprobs: bool

    def __post_init__(self) -> None:
        self._characters: Counter[int] = Counter()
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def whole(self, choice: Delta) -> CompletionChoice:
        logprobs = self._logprobs(choice) if self._with_logprobs else None
        return CompletionChoice(choice.choice, choice.text, logprobs, choice.finish_reason)

    def chunks(self, delta: Delta) -> list[CompletionChoice]:
        return [self.whole(delta)] if delta.text or delta.scores or delta.finish_reason else []

    def _logprobs(self, delta: Delta) -> CompletionLogprobs:
        offsets = []
        for score in delta.scores:
            offsets.append(self._characters[delta.choice])
            if score.in_text:
                self._characters[delta.choice] += len(self._decoders[delta.choice].decode(score.token))
        tokens = [token_text(score.token) for score in delta.scores]
        logprobs = [None if score.logprob is None else finite(score.logprob) for score in delta.scores]
        return CompletionLogprobs(tokens, logprobs, list(map(_likeliest, delta.scores)), offsets)


def _likeliest(score: TokenScore) -> dict[str, float] | None:
    """On this route the chosen token is always among them."""
    if score.logprob is None:
        return None
    return {
        token_text(token): finite(logprob) for token, logprob in (*score.alternatives, (score.token, score.logprob))
    }
