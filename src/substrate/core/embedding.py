"""Requests to a text encoder, and the pieces of its answers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from substrate.core.errors import RequestError
from substrate.core.requests import Request

# White space gives no tokens, so all of a text may have to be read: a second for each million characters.
MAX_TEXT_CHARACTERS = 1_000_000
MAX_REQUEST_CHARACTERS = 16_000_000
MANY_TEXTS = 256  # more are read in a worker, and their vectors are spelled there, so many at a time


@dataclass(frozen=True, slots=True)
class Vectors:
    """The results of the next few texts, in order: `width` little-endian float32 values for each."""

    values: bytes
    width: int

    def rows(self) -> list[memoryview]:
        size = 4 * self.width
        return [memoryview(self.values)[start : start + size] for start in range(0, len(self.values), size)]


@dataclass(frozen=True)
class EmbedRequest(Request[Vectors]):
    kind = "embed"
    inputs: tuple[str | tuple[int, ...], ...]
    truncate_to: int | None = None  # cut longer texts to this or to the model's length, instead of refusing them
    dimensions: int | None = None
    keep_end: bool = False  # a text that is cut loses its beginning
    normalized: bool | None = None  # what the caller expects of the vectors
    prompt_name: str | None = None  # of one of the checkpoint's prompts, in place of its default

    def check_size(self, context: int) -> None:
        check_characters([len(each) for each in self.inputs if isinstance(each, str)], "input")


@dataclass(frozen=True)
class RerankRequest(Request[Vectors]):
    """Each document's result is one logit."""

    kind = "rerank"
    query: str
    documents: tuple[str, ...]
    truncate_to: int | None = None
    keep_end: bool = False
    query_tokens: int | None = None  # a longer query is cut to so many, whatever `truncate_to` says
    document_tokens: int | None = None
    instruction: str | None = None  # for a model whose template takes one

    def check_size(self, context: int) -> None:
        check_characters([len(self.query)], "query")
        check_characters(list(map(len, self.documents)), "documents")


def check_characters(lengths: list[int], param: str) -> None:
    if max(lengths, default=0) > MAX_TEXT_CHARACTERS or sum(lengths) > MAX_REQUEST_CHARACTERS:
        limits = f"{MAX_TEXT_CHARACTERS:,} characters in a text, and {MAX_REQUEST_CHARACTERS:,} in all"
        raise RequestError(f"{param} is too long; the limits are {limits}", code="context_length_exceeded", param=param)


def rank(parts: Iterable[Vectors], raw: bool = False) -> list[dict[str, Any]]:
    """A reranker's documents, the most relevant first. A `raw` score is the logit itself."""
    logits = [logit for part in parts for logit in memoryview(part.values).cast("f")]
    return [
        {"index": index, "relevance_score": logits[index] if raw else 1 / (1 + math.exp(min(-logits[index], 700)))}
        for index in sorted(range(len(logits)), key=lambda index: -logits[index])
    ]
