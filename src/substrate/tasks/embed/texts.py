"""Turns texts, or pairs of a query and a document, into an encoder's sequences, and refuses those too long for it."""

from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from substrate.backends.contract import Span
from substrate.compiler.limits import Limits
from substrate.core.embedding import EmbedRequest, RerankRequest
from substrate.core.errors import RequestError
from substrate.models.checkpoint import Checkpoint
from substrate.models.sentences import read_sentences
from substrate.tasks.tokenizer import open_tokenizer

# A text is tokenized whole even if it is then cut, at about a second for each million characters.
MAX_TEXT_CHARACTERS = 1_000_000
MAX_REQUEST_CHARACTERS = 16_000_000
_AT_A_TIME = 16
_TOO_LONG = "context_length_exceeded"


class Frame:
    """The tokens that a tokenizer puts around one text, or around and between two."""

    def __init__(self, tokenizer: Tokenizer, texts: int) -> None:
        sample = tokenizer.encode("a", "a" if texts == 2 else None)
        self._parts: list[list[int]] = [[] for _ in range(texts + 1)]
        part = 0
        for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
            if text is None:
                self._parts[part].append(token)
            else:
                part = text + 1
        self.length = sum(map(len, self._parts))
        self._second_segment_from_end = sample.type_ids.count(1) - sample.sequence_ids.count(1)
        self._has_segments = 1 in sample.type_ids

    def around(self, *texts: list[int]) -> Span:
        tokens = list(self._parts[0])
        for text, after in zip(texts, self._parts[1:], strict=True):
            tokens += text + after
        second = self._second_segment_from_end + len(texts[-1]) if self._has_segments else 0
        return Span(tokens, second_segment=len(tokens) - second)


class TextReader:
    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._tokenizer, self._sentences, self._limits = open_tokenizer(checkpoint), read_sentences(checkpoint), limits
        self._single, self._pair = Frame(self._tokenizer, 1), Frame(self._tokenizer, 2)

    def read_inputs(self, request: EmbedRequest) -> Iterator[Span]:
        room = self._room(request, self._single)
        texts = self._encode([self._sentences.prefix + x for x in request.inputs if isinstance(x, str)], "input")
        for index, given in enumerate(request.inputs):
            if isinstance(given, str):
                text = next(texts)
                self._check_length(request, self._single.length + len(text), f"input {index}", "input")
                span = self._single.around(text[:room])
            else:
                self._check_length(request, len(given), f"input {index}", "input")
                span = Span(given[: room + self._single.length])
            yield self._checked(span, index, "input")

    def read_pairs(self, request: RerankRequest) -> Iterator[Span]:
        room = self._room(request, self._pair)
        (query,) = self._encode([request.query], "query")
        for index, document in enumerate(self._encode(request.documents, "documents")):
            length = self._pair.length + len(query) + len(document)
            self._check_length(request, length, f"the query with document {index}", "documents")
            kept = query[: max(room - len(document), room // 2)]  # the longer of the two is cut first
            yield self._checked(self._pair.around(kept, document[: room - len(kept)]), index, "documents")

    def _room(self, request: EmbedRequest | RerankRequest, frame: Frame) -> int:
        limit = min(request.truncate_to or self._limits.context, self._limits.context)
        if limit <= frame.length:
            raise RequestError(f"{limit} tokens leave no room for text", param="truncate_prompt_tokens")
        return limit - frame.length

    def _encode(self, texts: Sequence[str], param: str) -> Iterator[list[int]]:
        if max(map(len, texts), default=0) > MAX_TEXT_CHARACTERS or sum(map(len, texts)) > MAX_REQUEST_CHARACTERS:
            limits = f"{MAX_TEXT_CHARACTERS:,} characters in a text, and {MAX_REQUEST_CHARACTERS:,} in all"
            raise RequestError(f"{param} is too long; the limits are {limits}", code=_TOO_LONG, param=param)
        for first in range(0, len(texts), _AT_A_TIME):
            some = [text.lower() if self._sentences.lower_case else text for text in texts[first : first + _AT_A_TIME]]
            yield from (text.ids for text in self._tokenizer.encode_batch_fast(some, add_special_tokens=False))

    def _check_length(self, request: EmbedRequest | RerankRequest, length: int, what: str, param: str) -> None:
        if length > self._limits.context and not request.truncate_to:
            message = f"{what} has {length} tokens; {request.model} takes {self._limits.context}"
            raise RequestError(f"{message}. Split it, or set `truncate: true` to cut it", code=_TOO_LONG, param=param)

    def _checked(self, span: Span, index: int, param: str) -> Span:
        if not span.tokens:
            raise RequestError(f"{param} {index} has no tokens", param=param)
        if min(span.tokens) < 0 or max(span.tokens) >= self._limits.tokens:
            message = f"{param} {index} has a token id outside the model's 0 to {self._limits.tokens - 1}"
            advice = "ids must come from this model's own tokenizer, so send text"
            raise RequestError(f"{message}; {advice} (in LangChain: check_embedding_ctx_length=False)", param=param)
        return span
