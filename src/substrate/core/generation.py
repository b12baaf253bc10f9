"""A request for text and the pieces of its answer, as every protocol translates them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from substrate.core.errors import RequestError
from substrate.core.requests import MAX_TOKEN_CHARACTERS, Image, Request
from substrate.core.tools import CallPiece, Tool, ToolCall, ToolChoice

FinishReason = Literal["stop", "length", "tool_calls"]
Content = str | tuple[str | Image, ...]  # in parts only if one of them is an image


def join_content(*contents: Content | Image) -> Content:
    """Texts go on lines of their own, and empty ones are left out."""
    parts = [part for each in contents for part in (each if isinstance(each, tuple) else (each,)) if part]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else tuple(parts)


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: Content
    name: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # that a tool's message answers
    reasoning: str | None = None


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    thinking: bool | None = None  # None leaves it to the template
    add_generation_prompt: bool = True  # the template opens a turn for the answer
    continue_final_message: bool = False  # the answer goes on from the last message's text, and no turn is opened
    effort: str | None = None  # of thinking, for a template that takes one
    thinking_budget: int | None = None  # tokens, after which the thinking is closed

    @property
    def characters(self) -> int:
        texts: list[object] = [text for x in self.tools for text in (x.description, x.parameters)]
        for message in self.messages:
            texts += message.content if isinstance(message.content, tuple) else [message.content]
            texts += message.name, message.reasoning, message.call_id
            texts += (text for call in message.calls for text in (call.id, call.name, call.arguments))
        return sum(len(text) for text in texts if isinstance(text, str))

    @property
    def images(self) -> list[Image]:
        contents = (message.content for message in self.messages if isinstance(message.content, tuple))
        return [part for parts in contents for part in parts if isinstance(part, Image)]

    def with_images(self, change: Callable[[Image], Image]) -> "Conversation":
        def changed(message: Message) -> Message:
            if isinstance(message.content, str):
                return message
            return replace(message, content=tuple(x if isinstance(x, str) else change(x) for x in message.content))

        return replace(self, messages=tuple(map(changed, self.messages)))


Prompt = Conversation | str | tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True, slots=True)
class Constraint:
    """All of the answer's text must match the regex, or else be one of the choices."""

    param: str  # the field that gave it
    regex: str | None = None
    choices: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class TokenScore:
    token: bytes
    logprob: float | None  # nothing predicts a prompt's first token
    alternatives: tuple[tuple[bytes, float], ...] = ()
    in_text: bool = True  # a control token, such as BOS, adds nothing to the text


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step added to one choice. The text may be empty: part of a character, or of a stop string."""

    choice: int
    text: str
    scores: tuple[TokenScore, ...] = ()
    finish_reason: FinishReason | None = None
    held_back: int = 0  # the choice's tokens that no delta has spelled whole yet
    token: int | None = None  # that the step drew, by which another node can go on
    reasoning: str | None = None  # None if the token was no part of the thinking
    calls: tuple[CallPiece, ...] = ()
    is_cut: bool = False  # the deadline ended the choice here
    stop: str | None = None  # the stop string that ended it, if that is known

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.scores or self.finish_reason or self.reasoning or self.calls)


def join_deltas(deltas: Iterable[Delta]) -> list[Delta]:
    """One for each choice, in their order."""
    by_choice = defaultdict[int, list[Delta]](list)
    for delta in deltas:
        by_choice[delta.choice].append(delta)
    return [_joined(own) for _, own in sorted(by_choice.items())]


def _joined(deltas: list[Delta]) -> Delta:
    by_call = defaultdict[int, list[CallPiece]](list)
    for piece in (piece for delta in deltas for piece in delta.calls):
        by_call[piece.index].append(piece)
    return Delta(
        deltas[0].choice,
        "".join(delta.text for delta in deltas),
        tuple(score for delta in deltas for score in delta.scores),
        deltas[-1].finish_reason,
        reasoning="".join(delta.reasoning or "" for delta in deltas) or None,
        calls=tuple(replace(own[0], arguments="".join(x.arguments for x in own)) for own in by_call.values()),
    )


def too_long(size: str, model: str, context: int, param: str) -> RequestError:
    message = f"the prompt has {size}; {model} takes {context} tokens, its answer included"
    return RequestError(message, code="context_length_exceeded", param=param)


@dataclass(frozen=True)
class GenerateRequest(Request[Delta]):
    """Asks for `n` choices for each prompt. Choices are numbered prompt by prompt."""

    kind = "generate"
    images_param = "messages"

    prompts: tuple[Prompt, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    alternatives: int | None = None  # report log-probabilities, and this many of the likeliest tokens
    echo: bool = False
    resumed: tuple[tuple[int, ...], ...] = ()  # for each choice, the tokens that its caller has had already
    schema: str | None = None  # of JSON, which the answer must fit
    tool_choice: ToolChoice = ToolChoice()  # noqa: RUF009  (it is frozen)
    # Only an upstream needs this. It has defaults of its own for the fields of `sampling` that nobody chose.
    chosen: tuple[str, ...] = ()
    cache_salt: str = ""  # it shares cached prefixes only with its tenant's requests that have the same
    min_tokens: int = 0  # until it has so many, no end token is drawn and no stop string counts
    stop_tokens: tuple[int, ...] = ()
    constraint: Constraint | None = None
    yields_to_context: bool = False  # where the prompt leaves less room than `max_tokens`, the answer gets what is left

    def __post_init__(self) -> None:
        """Refuses fields that contradict each other."""
        if self.min_tokens and self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is more than max_tokens, which is {self.max_tokens}", param="min_tokens")
        if self.min_tokens and self.is_shaped:
            message = "a schema, a regex, a choice or a forced call decides where an answer ends; leave out min_tokens"
            raise RequestError(message, code="unsupported_parameter", param="min_tokens")
        if self.constraint and (self.schema or self.tool_choice.names):
            message = f"{self.constraint.param} shapes the whole answer, so it goes with neither a schema nor tools"
            raise RequestError(message, code="unsupported_parameter", param=self.constraint.param)

    @property
    def is_shaped(self) -> bool:
        """Whether a grammar holds from the answer's start."""
        return bool(self.schema or self.constraint or self.tool_choice.required)

    @property
    def effort(self) -> str | None:
        return first.effort if isinstance(first := self.prompts[0], Conversation) else None

    @property
    def forecast_key(self) -> int | None:
        first = self.prompts[0]
        thinking = (first.thinking, first.effort, first.thinking_budget) if isinstance(first, Conversation) else None
        form = self.schema, self.constraint, self.tool_choice, self.stop, self.stop_tokens, self.min_tokens, thinking
        return hash(form) if self.max_tokens is None else None

    @property
    def must_be_whole(self) -> bool:
        return bool(self.max_tokens is not None or self.is_shaped or self.tool_choice.names)

    @property
    def prefix_salt(self) -> str:
        return self.cache_salt

    @property
    def images(self) -> list[Image]:
        return [image for prompt in self.prompts if isinstance(prompt, Conversation) for image in prompt.images]

    def with_images(self, change: Callable[[Image], Image]) -> Self:
        prompts = (
            prompt.with_images(change) if isinstance(prompt, Conversation) else prompt for prompt in self.prompts
        )
        return replace(self, prompts=tuple(prompts))

    def output_tokens(self, forecast: int) -> int:
        return self.n * (forecast if self.max_tokens is None else self.max_tokens)

    def check_size(self, context: int) -> None:
        for prompt in self.prompts if context else ():
            size = prompt.characters if isinstance(prompt, Conversation) else len(prompt)
            param = "messages" if isinstance(prompt, Conversation) else "prompt"
            if isinstance(prompt, tuple) and size > context:
                raise too_long(f"{size} tokens", self.model, context, param)
            if (at_least := size // MAX_TOKEN_CHARACTERS) > context:
                raise too_long(f"at least {at_least} tokens", self.model, context, param)

    def without_soft_limit(self, defaults: Mapping[str, Any]) -> Self | None:
        """A model's default `max_tokens` refuses no prompt. If it does not fit, the answer gets the room left."""
        is_soft = self.yields_to_context or self.max_tokens == defaults.get("max_tokens")
        return replace(self, max_tokens=None) if is_soft and self.max_tokens and len(self.prompts) == 1 else None

    def lighter(self) -> Self | None:
        if self.resumed or all(image.detail != "auto" for image in self.images):
            return None
        return self.with_images(lambda image: replace(image, detail="low") if image.detail == "auto" else image)
