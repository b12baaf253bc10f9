"""A question to a model's tokenizer. No engine takes part in its answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, Prompt
from substrate.core.requests import Image, Request

MAX_CHARACTERS = 1_000_000  # reading takes about 300 bytes for each
MAX_TOKENS = 500_000  # about as many as a body can bring back
_SHORT = 2**16  # characters or tokens. The list of more would hold the GIL for long


@dataclass(frozen=True, slots=True)
class Tokenized:
    """Only what was asked for is filled in."""

    tokens: tuple[int, ...] = ()
    pieces: tuple[str, ...] | None = None  # each token as the vocabulary spells it
    text: str = ""
    special_tokens: Mapping[str, str] | None = None  # by their names, such as eos_token
    template: str | None = None


@dataclass(frozen=True)
class TokenizeRequest(Request[Tokenized]):
    """A text or a conversation gets its tokens, and tokens their text. No prompt gets the tokenizer's settings."""

    kind = "tokenize"
    images_param = "messages"

    prompt: Prompt | None = None
    framed: bool = False  # adds what the tokenizer puts around a text, such as BOS
    with_pieces: bool = False

    @property
    def size(self) -> int:
        if isinstance(self.prompt, Conversation):
            return self.prompt.characters + 10 * (len(self.prompt.messages) + len(self.prompt.tools))
        return len(self.prompt or ())

    @property
    def is_long(self) -> bool:
        return self.size > _SHORT

    @property
    def images(self) -> list[Image]:
        return self.prompt.images if isinstance(self.prompt, Conversation) else []

    def with_images(self, change: Callable[[Image], Image]) -> Self:
        return replace(self, prompt=self.prompt.with_images(change)) if isinstance(self.prompt, Conversation) else self

    def bytes_of(self, event: Tokenized) -> int:
        return 40 * len(event.tokens) + len(event.text)

    def check_size(self, context: int) -> None:
        """A prompt need not fit the context, since callers count its tokens to learn whether it does."""
        if self.size > MAX_CHARACTERS:
            message = f"the prompt has {self.size:,} characters; up to {MAX_CHARACTERS:,} are tokenized"
            raise self.too_long(message)

    def too_long(self, message: str) -> RequestError:
        param = "messages" if isinstance(self.prompt, Conversation) else "prompt"
        return RequestError(message, code="context_length_exceeded", param=param)
