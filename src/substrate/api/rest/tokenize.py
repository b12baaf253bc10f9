"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from substrate.api.calls import CallParameters, Refused, check_supported, encode_reply
from substrate.api.http.bodies import read_call
from substrate.api.http.context import GATE, models_for
from substrate.api.http.replies import encode_json, json_response, send_parts
from substrate.api.openai.chat import ChatParameters, ChatTool, TemplateOptions
from substrate.api.openai.messages import ChatMessage
from substrate.api.openai.parameters import MAX_TOOLS
from substrate.core.errors import RequestError
from substrate.core.tokenizing import Tokenized, TokenizeRequest
from substrate.frontend.call import Call
from substrate.registry.defaults import Effort

_FEW_TOKENS = 2**16  # which the event loop puts into a reply itself
_OF_A_CHAT = "tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs", "reasoning_effort"


class _OfAnyModel(CallParameters, kw_only=True):
    model: Annotated[str, Meta(max_length=4096, description="By default, the key's only language model.")] = ""


class TokenizeParameters(_OfAnyModel, kw_only=True):
    prompt: str | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=10_000)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    tools: Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: TemplateOptions | None = None
    reasoning_effort: Effort | None = None
    chat_template: Refused = None
    mm_processor_kwargs: Refused = None

    def to_request(self) -> TokenizeRequest:
        check_supported(self, {"chat_template": (), "mm_processor_kwargs": ({},)})
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("send either `prompt` or `messages`", param="prompt")
        with_pieces = bool(self.return_token_strs)
        if self.messages is None:
            check_supported(self, {"tools": ([],)})
            return TokenizeRequest(self.model, self.prompt, self.add_special_tokens is not False, with_pieces)
        fields = {name: getattr(self, name) for name in _OF_A_CHAT}
        chat = ChatParameters(model=self.model, messages=self.messages, **fields).to_request()
        return TokenizeRequest(self.model, chat.prompts[0], bool(self.add_special_tokens), with_pieces)


class DetokenizeParameters(_OfAnyModel, kw_only=True):
    tokens: list[Annotated[int, Meta(ge=0, lt=2**31)]]

    def to_request(self) -> TokenizeRequest:
        return TokenizeRequest(self.model, tuple(self.tokens))


class TokenizeReply(Struct):
    count: int
    max_model_len: int
    tokens: tuple[int, ...]
    token_strs: tuple[str, ...] | None


class DetokenizeReply(Struct):
    prompt: str


class TokenizerInfo(Struct):
    chat_template: str | None
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None


async def tokenize(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, TokenizeParameters)
    answer = await _ask(http, call, request, body.budget_ms)
    reply = TokenizeReply(
        len(answer.tokens), models_for(http).find(call.model or "").context, answer.tokens, answer.pieces
    )
    return await send_parts(http, [await encode_reply(call, reply.count / _FEW_TOKENS, encode_json, reply)])


async def detokenize(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, DetokenizeParameters)
    return await send_parts(
        http, [encode_json(DetokenizeReply((await _ask(http, call, request, body.budget_ms)).text))]
    )


async def describe(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    answer = await _ask(http, call, TokenizeRequest(http.query.get("model", "")), None)
    fields = {**(answer.special_tokens or {}), "chat_template": answer.template}
    return json_response(msgspec.convert(fields, TokenizerInfo))


async def _ask(http: web.Request, call: Call[Any], request: TokenizeRequest, budget_ms: float | None) -> Tokenized:
    """A vLLM server has one model, so its clients may name none. A guess among several would give wrong tokens."""
    if not request.model:
        names = [name for name, card in models_for(http).served.items() if card.kind == "generate"]
        if len(names) != 1:
            message = f"name the model, or use a key that is limited to it; this one has {len(names)} language models"
            raise RequestError(message, param="model")
        request = replace(request, model=names[0])
    return await http.app[GATE].result(call, request, call.read_budget(budget_ms))
