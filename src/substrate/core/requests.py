"""The kinds of work, and what their requests have in common."""

from dataclasses import dataclass
from typing import ClassVar, Generic, Literal, Self, TypeVar

Kind = Literal["generate", "embed", "rerank", "transcribe"]

ROUTES: dict[Kind, str] = {
    "generate": "/v1/chat/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcribe": "/v1/audio/transcriptions",
}

Event = TypeVar("Event")


@dataclass(frozen=True)
class Request(Generic[Event]):
    """Its answer is a series of `Event`s."""

    kind: ClassVar[Kind]
    model: str

    def lighter(self) -> Self | None:
        """What the caller would take instead, if this cannot be done within its budget."""
        return None


@dataclass(slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
