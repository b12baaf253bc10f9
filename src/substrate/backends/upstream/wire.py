"""A request as an upstream takes it, and the pieces of its answer. There is no I/O here.

Every request is sent as a stream. That shows its first token and its pace, and a hang long before the end.
"""

import base64
import dataclasses
from typing import Annotated, Any

import msgspec

from substrate.core.errors import RequestError, SubstrateError, UnavailableError
from substrate.core.generation import Conversation, Delta, FinishReason, GenerateRequest, Message, Sampling, TokenScore
from substrate.core.requests import IMAGE_TYPES, Image
from substrate.core.tools import CallPiece, Tool, new_call_id

_FINISHES: dict[str, FinishReason] = {"length": "length", "tool_calls": "tool_calls"}


class _Likely(msgspec.Struct):
    token: str
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[_Likely] | None" = None


class _Logprobs(msgspec.Struct):
    content: list[_Likely] | None = None
    tokens: list[str] | None = None  # this and the rest, from /completions
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    index: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    id: str | None = None
    function: _Function | None = None


class _Content(msgspec.Struct):
    tool_calls: list[_Call] | None = None
    content: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: _Content | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM's: the stop string, or a token


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Counts(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Counts | None = None
    error: Any = None
    system_fingerprint: Any = None


class _Refusal(msgspec.Struct):
    message: str | None = None
    code: Any = None
    param: Any = None
    type: Any = None
    error: "_Refusal | str | None" = None


def encode(request: GenerateRequest, model: str) -> tuple[str, dict[str, Any]]:
    """The route, and the body as vLLM spells it. Sampling that nobody chose is left to the upstream's own defaults."""
    sampling, unset = dataclasses.asdict(request.sampling), dataclasses.asdict(Sampling())
    body: dict[str, Any] = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    body |= {name: value for name, value in sampling.items() if name in request.chosen or value != unset[name]}
    body |= {"top_k": -1} if body.get("top_k") == 0 else {}  # which every server that has top_k takes for "off"
    wishes = {"stop": request.stop, "logit_bias": request.sampling.logit_bias, "ignore_eos": request.ignore_eos}
    wishes |= {"min_tokens": request.min_tokens, "stop_token_ids": request.stop_tokens}
    body |= {name: value or None for name, value in (wishes | {"echo": request.echo}).items()}
    body |= {"max_tokens": request.max_tokens, "n": request.n if request.n > 1 else None}
    if request.schema:
        wanted = {"name": "answer", "schema": msgspec.Raw(request.schema.encode())}
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    if constraint := request.constraint:
        body["structured_outputs"] = {"regex": constraint.regex} if constraint.regex else {"choice": constraint.choices}
    if isinstance(first := request.prompts[0], Conversation):
        route, body["messages"] = "chat/completions", list(map(_message, first.messages))
        if (choice := request.tool_choice).names:  # not every server takes a name, so it gets just those tools
            body["tools"] = [_tool(tool) for tool in first.tools if tool.name in choice.names]
            body |= {"tool_choice": "required" if choice.required else "auto", "parallel_tool_calls": choice.parallel}
        if not first.add_generation_prompt:
            body |= {"add_generation_prompt": False, "continue_final_message": first.continue_final_message}
        if first.thinking is not None:
            body["chat_template_kwargs"] = {"enable_thinking": first.thinking}
            body["reasoning_effort"] = request.effort if first.thinking else None
        body["thinking_token_budget"] = first.thinking_budget
        if request.alternatives is not None:
            body |= {"logprobs": True, "top_logprobs": request.alternatives}
    else:
        route = "completions"
        body |= {"prompt": request.prompts if request.prompts[1:] else first, "logprobs": request.alternatives}
    return route, {name: value for name, value in body.items() if value is not None}


def estimate_tokens(request: GenerateRequest) -> int:
    """Of its prompts, with no tokenizer: 4 bytes to a token, and 4 more for a message and 256 for an image."""
    count = 256 * len(request.images)
    for prompt in request.prompts:
        if isinstance(prompt, Conversation):
            parts = (
                part for m in prompt.messages for part in ((m.content,) if isinstance(m.content, str) else m.content)
            )
            count += 4 * len(prompt.messages) + sum(_tokens_in(part) for part in parts if isinstance(part, str))
            count += sum(_tokens_in(f"{tool.name}{tool.description}{tool.parameters}") for tool in prompt.tools)
            count += sum(_tokens_in(call.name + call.arguments) for m in prompt.messages for call in m.calls)
        else:
            count += _tokens_in(prompt) if isinstance(prompt, str) else len(prompt)
    return count


def decode(data: bytes) -> tuple[list[Delta], Counts | None, object]:
    """One event of its stream, and the fingerprint of the server that it bears."""
    try:
        chunk = msgspec.json.decode(data, type=_Chunk)
        deltas = [delta for choice in chunk.choices or () if (delta := _delta(choice))]
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise failure("sent a piece that is not in the form of OpenAI's API") from None
    if chunk.error or any(choice.finish_reason in ("error", "abort") for choice in chunk.choices or ()):
        raise failure("reported an error in the middle of its answer")
    return deltas, chunk.usage, chunk.system_fingerprint


def error_of(status: int, body: bytes) -> SubstrateError:
    """Only a mistake of the caller's is passed on in the upstream's words, which may quote the prompt."""
    if status in (400, 413, 422):
        try:
            said = msgspec.json.decode(body, type=_Refusal)
        except (msgspec.DecodeError, ValueError, RecursionError):
            said = _Refusal()
        said = _Refusal(said.error) if isinstance(said.error, str) else said.error or said
        code, param = (each if isinstance(each, str) else None for each in (said.code, said.param))
        code = "context_length_exceeded" if said.type == "exceed_context_size_error" else code  # llama-server's
        known = code if code in ("context_length_exceeded", "unsupported_parameter") else None
        return RequestError(f"the upstream refused this: {said.message or status}", code=known, param=param)
    if status in (429, 503):
        return UnavailableError(f"the upstream is busy or starting ({status}); try again shortly", code="overloaded")
    hints = {401: "; see upstream_key", 403: "; see upstream_key", 404: "; see its URL and upstream_model"}
    return failure(f"answered {status}{hints.get(status, '')}")


def failure(what: str) -> UnavailableError:
    return UnavailableError(f"the upstream {what}", code="upstream_failed")


def _tokens_in(text: str) -> int:
    return -(-len(text.encode()) // 4)


def _message(message: Message) -> object:
    content = message.content if isinstance(message.content, str) else list(map(_part, message.content))
    calls = [{"id": x.id, "type": "function", "function": _Function(x.name, x.arguments)} for x in message.calls]
    more = {"name": message.name, "tool_calls": calls, "tool_call_id": message.call_id}
    more |= {"reasoning_content": message.reasoning}
    return {"role": message.role, "content": content} | {name: value for name, value in more.items() if value}


def _tool(tool: Tool) -> object:
    parameters = msgspec.Raw((tool.parameters or '{"type": "object", "properties": {}}').encode())
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _part(part: str | Image) -> object:
    """An image always goes as a data: URL, so a caller cannot make the upstream fetch anything."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = part.source.strip() if isinstance(part.source, str) else base64.b64encode(part.source).decode()
    if url[:5].lower() != "data:":
        url = f"data:image/{IMAGE_TYPES.get(url[:4], 'jpeg')};base64,{url}"
    return {"type": "image_url", "image_url": {"url": url} | ({} if part.detail == "auto" else {"detail": part.detail})}


def _delta(choice: _Choice) -> Delta | None:
    content = choice.delta or _Content()
    delta = Delta(
        choice.index,
        choice.text or content.content or "",
        _scores(choice.logprobs) if choice.logprobs else (),
        _FINISHES.get(choice.finish_reason, "stop") if choice.finish_reason else None,
        reasoning=next((x for x in (content.reasoning_content, content.reasoning) if x and isinstance(x, str)), None),
        calls=tuple(_piece(call, call.function) for call in content.tool_calls or () if call.function),
        stop=choice.stop_reason if isinstance(choice.stop_reason, str) else None,
    )
    return None if delta.is_empty else delta


def _piece(call: _Call, function: _Function) -> CallPiece:
    head = (call.id or new_call_id(), function.name) if function.name else (None, None)
    return CallPiece(call.index, function.arguments or "", *head)


def _scores(given: _Logprobs) -> tuple[TokenScore, ...]:
    def spelled(each: _Likely) -> bytes:
        return each.token.encode() if each.bytes is None else bytes(each.bytes)

    tokens = given.tokens or []
    listed = zip(tokens, given.token_logprobs or [], given.top_logprobs or [None] * len(tokens), strict=False)
    content = given.content or [
        _Likely(token, logprob, None, [_Likely(*pair) for pair in (top or {}).items()])
        for token, logprob, top in listed
    ]
    return tuple(
        TokenScore(spelled(x), x.logprob, tuple((spelled(y), y.logprob or 0.0) for y in x.top_logprobs or ()))
        for x in content
    )
