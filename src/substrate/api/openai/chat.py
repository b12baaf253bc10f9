"""/v1/chat/completions"""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.calls import Refused, check_supported
from substrate.api.http.bodies import read_call
from substrate.api.openai import tools as shared
from substrate.api.openai.messages import ChatMessage, with_call_ids
from substrate.api.openai.parameters import Alternatives, Parameters
from substrate.api.openai.replies import finite, reply, token_text
from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, Delta, GenerateRequest
from substrate.core.tools import CallPiece, Tool, ToolChoice
from substrate.frontend.call import Call
from substrate.registry.defaults import Effort


class ChatTool(msgspec.Struct):
    type: shared.Kind = "function"
    function: shared.Function | None = None

    def to_function(self, param: str) -> shared.Function:
        shared.check_type(self.type, param)
        if not self.function:
            raise RequestError('a function goes in `function`: {"type": "function", "function": {...}}', param=param)
        return self.function


class AllowedTools(msgspec.Struct):
    mode: shared.Mode
    tools: Annotated[list[ChatTool], Meta(max_length=shared.MAX_TOOLS)]


class ChatToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class TemplateOptions(msgspec.Struct, forbid_unknown_fields=True):
    enable_thinking: bool | None = None


class ChatParameters(Parameters, kw_only=True):  # type: ignore[call-arg]
    honoured = "add_generation_prompt", "continue_final_message"

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=10_000)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    echo: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    reasoning_effort: Effort | None = None
    reasoning: Refused = None
    max_output_tokens: Refused = None  # this and the next four are other routes'
    instructions: Refused = None
    text: Refused = None
    previous_response_id: Refused = None
    prompt: Refused = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: TemplateOptions | None = None
    tool_choice: shared.Mode | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    tools: Annotated[list[ChatTool], Meta(max_length=shared.MAX_TOOLS)] | None = None


async def create(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body = await read_call(http, call, ChatParameters)
    check_supported(body, {"reasoning": ({},), "text": ({},), "instructions": ("",), "prompt": ("",)})
    check_supported(body, {"max_output_tokens": (), "previous_response_id": ()})
    if body.echo:
        raise RequestError("echo is for /v1/completions only", code="unsupported_parameter", param="echo")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs `logprobs: true`", param="top_logprobs")
    offered = shared.to_tools([each.to_function("tools") for each in body.tools or ()])
    choice, thinking = _choice_of(body, offered), (body.chat_template_kwargs or TemplateOptions()).enable_thinking
    continued = bool(body.continue_final_message or body.messages[-1].prefix)
    conversation = Conversation(
        with_call_ids((message.to_message() for message in body.messages), "messages"),
        offered if choice.names else (),
        shared.wants_thinking(body.reasoning_effort) if thinking is None else thinking,
        add_generation_prompt=body.add_generation_prompt is not False and not continued,
        continue_final_message=continued,
    )
    request = body.to_request(
        (conversation,),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        alternatives=(body.top_logprobs or 0) if body.logprobs else None,
    )
    request = replace(request, tool_choice=choice)
    if continued:
        _check_continuable(body, request)
    return await reply(http, call, body, request, _ChatShape(bool(body.logprobs)))


def _check_continuable(body: ChatParameters, request: GenerateRequest) -> None:
    if body.add_generation_prompt:
        message = "an answer either continues the last message or opens a turn; leave out add_generation_prompt"
        raise RequestError(message, param="add_generation_prompt")
    if request.schema or request.tool_choice.required:
        message = "a schema or a forced call shapes an answer from its start, so it cannot continue a message"
        raise RequestError(message, code="unsupported_parameter", param="continue_final_message")


def _choice_of(body: ChatParameters, offered: tuple[Tool, ...]) -> ToolChoice:
    if not isinstance(given := body.tool_choice or "auto", ChatToolChoice):
        return shared.to_choice(offered, given, None, body.parallel_tool_calls)
    if allowed := given.allowed_tools:
        names = [each.to_function("tool_choice").name for each in allowed.tools]
        return shared.to_choice(offered, allowed.mode, names, body.parallel_tool_calls)
    return shared.to_choice(offered, "required", [given.to_function("tool_choice").name], parallel=False)


class _ChatShape:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, with_logprobs: bool) -> None:
        self._with_logprobs = with_logprobs
        self._begun: set[int] = set()

    def whole(self, choice: Delta) -> object:
        message: dict[str, object] = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.calls:
            message |= {"content": choice.text or None, "tool_calls": list(map(_call, choice.calls))}
        return self._choice(choice, message=message)

    def chunks(self, delta: Delta) -> list[object]:
        """As OpenAI sends them: the role, the text and the finish each in a chunk of its own."""
        chunks = []
        if delta.choice not in self._begun:
            self._begun.add(delta.choice)
            chunks.append(self._choice(Delta(delta.choice, ""), delta={"role": "assistant", "content": ""}))
        if delta.reasoning:
            chunks.append(self._choice(Delta(delta.choice, ""), delta={"reasoning_content": delta.reasoning}))
        if delta.text or delta.scores:
            chunks.append(self._choice(Delta(delta.choice, "", delta.scores), delta={"content": delta.text}))
        for piece in delta.calls:
            calls = [{"index": piece.index} | _call(piece)]
            chunks.append(self._choice(Delta(delta.choice, ""), delta={"tool_calls": calls}))
        if delta.finish_reason:
            chunks.append(self._choice(Delta(delta.choice, "", (), delta.finish_reason), delta={}))
        return chunks

    def _choice(self, source: Delta, **content: object) -> object:
        logprobs = None
        if self._with_logprobs and (source.scores or "message" in content):
            scores = [
                _entry(score.token, score.logprob or 0) | {"top_logprobs": [_entry(*top) for top in score.alternatives]}
                for score in source.scores
            ]
            logprobs = {"content": scores, "refusal": None}
        return {"index": source.choice, **content, "logprobs": logprobs, "finish_reason": source.finish_reason}


def _call(piece: CallPiece) -> dict[str, object]:
    if piece.id is None:
        return {"function": {"arguments": piece.arguments}}
    return {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.arguments}}


def _entry(token: bytes, logprob: float) -> dict[str, object]:
    return {"token": token_text(token), "logprob": finite(logprob), "bytes": list(token)}
