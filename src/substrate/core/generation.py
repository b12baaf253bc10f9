"""A request for text and the pieces of its answer, as every protocol translates them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]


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
class GenerateRequest:
    """Asks for `n` choices for each prompt. Choices are numbered prompt by prompt."""

    model: str
    prompts: tuple[Prompt, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    alternatives: int | None = None  # report log-probabilities, and this many of the likeliest tokens
    echo: bool = False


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


@dataclass(slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
