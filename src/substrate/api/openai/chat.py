"""/v1/chat/completions: the fields of a request, and the reply."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from substrate.api.calls import Refused, check_supported
from substrate.api.http.bodies import read_call
from substrate.api.openai.messages import ChatMessage, with_call_ids
from substrate.api.openai.parameters import (
    MAX_TOOLS,
    Alternatives,
    Function,
    Mode,
    Parameters,
    TypeName,
    check_continuable,
    check_type,
    thinking_limit,
    to_choice,
    to_tools,
    wants_thinking,
)
from substrate.api.openai.replies import CompletionUsage, Generation, finite, reply, token_text
from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, Delta, FinishReason, GenerateRequest
from substrate.core.tools import Tool, ToolChoice
from substrate.frontend.call import Call
from substrate.registry.defaults import Effort, ThinkingBudget


class ChatTool(Struct):
    type: TypeName = "function"
    function: Function | None = None

    def to_function(self, param: str) -> Function:
        check_type(self.type, param)
        if not self.function:
            raise RequestError('a function goes in `function`: {"type": "function", "function": {...}}', param=param)
        return self.function


class AllowedTools(Struct):
    mode: Mode
    tools: Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)]


class ChatToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class TemplateOptions(Struct, forbid_unknown_fields=True):
    enable_thinking: bool | None = None


class ChatParameters(Parameters, kw_only=True):  # type: ignore[call-arg]
    honoured = "add_generation_prompt", "continue_final_message", "thinking_token_budget"

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=10_000)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    echo: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: ThinkingBudget | None = None
    reasoning: Refused = None
    max_output_tokens: Refused = None  # this and the next four are other routes'
    instructions: Refused = None
    text: Refused = None
    previous_response_id: Refused = None
    prompt: Refused = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: TemplateOptions | None = None
    tool_choice: Mode | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    tools: Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)] | None = None

    def to_request(self) -> GenerateRequest:
        check_supported(self, {"reasoning": ({},), "text": ({},), "instructions": ("",), "prompt": ("",)})
        check_supported(self, {"max_output_tokens": (), "previous_response_id": ()})
        if self.echo:
            raise RequestError("echo is for /v1/completions only", code="unsupported_parameter", param="echo")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs `logprobs: true`", param="top_logprobs")
        offered = to_tools([each.to_function("tools") for each in self.tools or ()])
        choice, thinking = _choice_of(self, offered), (self.chat_template_kwargs or TemplateOptions()).enable_thinking
        continued = bool(self.continue_final_message or self.messages[-1].prefix)
        conversation = Conversation(
            with_call_ids((message.to_message() for message in self.messages), "messages"),
            offered if choice.names else (),
            wants_thinking(self.reasoning_effort) if thinking is None else thinking,
            add_generation_prompt=self.add_generation_prompt is not False and not continued,
            continue_final_message=continued,
            effort=self.reasoning_effort,
            thinking_budget=thinking_limit(self.thinking_token_budget),
        )
        request = self.generation(
            (conversation,),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            alternatives=(self.top_logprobs or 0) if self.logprobs else None,
        )
        request = replace(request, tool_choice=choice)
        if continued:
            _check_continuable(self, request)
        return request


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[ScoredToken]
    refusal: None


class CalledFunction(Struct):
    name: str
    arguments: str


class MadeCall(Struct, tag="function"):
    id: str
    function: CalledFunction


class AssistantMessage(Struct, tag_field="role", tag="assistant"):
    content: str | None
    refusal: None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[MadeCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatCompletion(Generation, tag="chat.completion"):
    choices: list[ChatChoice]
    usage: CompletionUsage


class FunctionDelta(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class CallDelta(Struct):
    """Only a call's first has its id, type and name."""

    index: int
    function: FunctionDelta
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET


class ChatDelta(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[CallDelta] | UnsetType = UNSET


class ChatChunkChoice(Struct):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatChunk(Generation, tag="chat.completion.chunk"):
    choices: list[ChatChunkChoice]
    usage: CompletionUsage | UnsetType | None = UNSET


async def create(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, ChatParameters)
    return await reply(http, call, body, request, _ChatShape(bool(body.logprobs)))


def _check_continuable(body: ChatParameters, request: GenerateRequest) -> None:
    if body.add_generation_prompt:
        message = "an answer either continues the last message or opens a turn; leave out add_generation_prompt"
        raise RequestError(message, param="add_generation_prompt")
    check_continuable(request, "continue_final_message")


def _choice_of(body: ChatParameters, offered: tuple[Tool, ...]) -> ToolChoice:
    if not isinstance(given := body.tool_choice or "auto", ChatToolChoice):
        return to_choice(offered, given, None, body.parallel_tool_calls)
    if allowed := given.allowed_tools:
        names = [each.to_function("tool_choice").name for each in allowed.tools]
        return to_choice(offered, allowed.mode, names, body.parallel_tool_calls)
    return to_choice(offered, "required", [given.to_function("tool_choice").name], parallel=False)


@dataclass
class _ChatShape:
    id_prefix, whole_type, chunk_type = "chatcmpl", ChatCompletion, ChatChunk

    _with_logprobs: bool
    _begun: set[int] = field(init=False, default_factory=set)

    def whole(self, choice: Delta) -> ChatChoice:
        calls = [MadeCall(each.id or "", CalledFunction(each.name or "", each.arguments)) for each in choice.calls]
        content = choice.text or (None if calls else "")
        message = AssistantMessage(content, None, choice.reasoning or UNSET, calls or UNSET)
        return ChatChoice(choice.choice, message, self._logprobs(choice), choice.finish_reason or "stop")

    def chunks(self, delta: Delta) -> Iterator[ChatChunkChoice]:
        """As OpenAI sends them: the role, the text and the finish each in a chunk of its own."""
        if (index := delta.choice) not in self._begun:
            self._begun.add(index)
            yield ChatChunkChoice(index, ChatDelta("assistant", ""), None, None)
        if delta.reasoning:
            yield ChatChunkChoice(index, ChatDelta(reasoning_content=delta.reasoning), None, None)
        if delta.text or delta.scores:
            logprobs = self._logprobs(delta) if delta.scores else None
            yield ChatChunkChoice(index, ChatDelta(content=delta.text), logprobs, None)
        for piece in delta.calls:
            call = CallDelta(piece.index, FunctionDelta(piece.arguments))
            if piece.id is not None:
                call.id, call.type, call.function.name = piece.id, "function", piece.name or ""
            yield ChatChunkChoice(index, ChatDelta(tool_calls=[call]), None, None)
        if delta.finish_reason:
            yield ChatChunkChoice(index, ChatDelta(), None, delta.finish_reason)

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        if not self._with_logprobs:
            return None
        scored = [
            ScoredToken(*_spelled(x.token, x.logprob or 0), [Alternative(*_spelled(*top)) for top in x.alternatives])
            for x in delta.scores
        ]
        return ChatLogprobs(scored, None)


def _spelled(token: bytes, logprob: float) -> tuple[str, float, list[int]]:
    return token_text(token), finite(logprob), list(token)
