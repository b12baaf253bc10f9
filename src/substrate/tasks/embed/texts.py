"""Turns texts, or pairs of a query and a document, into an encoder's sequences, and refuses those too long for it."""

from collections.abc import Iterator, Sequence

from substrate.backends.contract import Span
from substrate.compiler.limits import Limits
from substrate.core.embedding import EmbedRequest, RerankRequest
from substrate.core.errors import RequestError, SetupError
from substrate.core.tokenizing import MAX_TOKENS, Tokenized, TokenizeRequest
from substrate.models.checkpoint import Checkpoint, Remembered
from substrate.models.sentences import read_sentences
from substrate.tasks.embed.frames import TemplateFrame, TokenFrame
from substrate.tasks.generate.template import find_templates
from substrate.tasks.tokenizer import (
    Escaper,
    TokenizerSettings,
    Tokens,
    detokenized,
    encode_up_to,
    is_tag,
    open_tokenizer,
    tokenized,
    unescaped_offsets,
)

_TOO_LONG = "context_length_exceeded"
_OWN_IDS = (
    "ids must come from this model's own tokenizer, so send text (in LangChain: check_embedding_ctx_length=False)"
)


class TextReader:
    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        checkpoint = Remembered.of(checkpoint)
        self.sentences, self._limits = read_sentences(checkpoint), limits
        is_asked = self.sentences.answers is not None
        self.tokenizer = open_tokenizer(checkpoint, tags_are_structure=is_asked)
        self._template = find_templates(checkpoint).get("default", "") if is_asked else None
        added = (token.content for token in self.tokenizer.get_added_tokens_decoder().values())
        self._escaper = Escaper(self.tokenizer, [*filter(is_tag, added)] * is_asked)
        self._single, self._pair = TokenFrame.of(self.tokenizer, 1), TokenFrame.of(self.tokenizer, 2)
        self._special_tokens = TokenizerSettings(checkpoint).named
        self.for_workers = checkpoint.packed(), limits
        try:
            self._frame_for(RerankRequest("", "", ()))
        except RequestError as error:
            raise SetupError(f"{checkpoint}: {error.message}") from error

    def tokenize(self, request: TokenizeRequest) -> Tokenized:
        if (given := request.prompt) is None:
            return Tokenized(special_tokens=self._special_tokens)
        if isinstance(given, tuple):
            return detokenized(self.tokenizer, given)
        if not isinstance(given, str):
            raise RequestError(f"{request.model} reads no messages", code="wrong_kind_of_model", param="model")
        (tokens,) = encode_up_to(self.tokenizer, [self._escaped(given)], MAX_TOKENS, framed=request.framed)
        return tokenized(self.tokenizer, tokens.ids, request)

    def offsets(self, request: EmbedRequest, text: str) -> list[tuple[int, int]]:
        """The characters of each token that `read` gives for this text. Those of the frame have none."""
        room, escaped = self._room(request, self._single), self._escaped(text)
        (tokens,) = encode_up_to(self.tokenizer, [escaped], room, with_offsets=True)
        opening, closing = ([(0, 0)] * len(part) for part in self._single.parts)
        return [*opening, *unescaped_offsets(escaped, tokens.offsets[:room]), *closing]

    def read(self, request: EmbedRequest | RerankRequest) -> Iterator[Span]:
        request.check_size(self._limits.context)
        return self._read_inputs(request) if isinstance(request, EmbedRequest) else self._read_pairs(request)

    def _read_inputs(self, request: EmbedRequest) -> Iterator[Span]:
        room, strings = self._room(request, self._single), [x for x in request.inputs if isinstance(x, str)]
        texts = self._encode(strings, room, request.keep_end, prefix=self._prefix(request))
        for index, given in enumerate(request.inputs):
            text = next(texts) if isinstance(given, str) else self._given_ids(given, index)
            self._check_length(request, self._single, [text], f"input {index}", "input")
            yield self._checked(self._single.around(_cut(text.ids, room, request.keep_end)), index, "input")

    def _read_pairs(self, request: RerankRequest) -> Iterator[Span]:
        frame = self._frame_for(request)
        room, keep_end = self._room(request, frame), request.keep_end
        (query,) = self._encode([request.query], room, keep_end, most=request.query_tokens)
        documents = self._encode(request.documents, room, keep_end, most=request.document_tokens)
        for index, document in enumerate(documents):
            self._check_length(request, frame, [query, document], f"the query with document {index}", "documents")
            kept = _cut(query.ids, max(room - len(document.ids), room // 2), keep_end)  # the longer is cut first
            span = frame.around(kept, _cut(document.ids, room - len(kept), keep_end))
            yield self._checked(span, index, "documents")

    def _frame_for(self, request: RerankRequest) -> TokenFrame:
        if self._template is not None:
            instruction = request.instruction or self.sentences.prefix
            return TemplateFrame(self.tokenizer, self._escaper, self._template, instruction, self._limit(request))
        if request.instruction:
            message = f"{request.model} takes no instruction; leave it out"
            raise RequestError(message, code="unsupported_parameter", param="instruction")
        return self._pair

    def _prefix(self, request: EmbedRequest) -> str:
        if request.prompt_name is None:
            return self.sentences.prefix
        if request.prompt_name not in (prompts := self.sentences.prompts):
            known = ", ".join(prompts) or "none"
            message = f"{request.model} has no such prompt for prompt_name or input_type; it takes {known}"
            raise RequestError(message, param="prompt_name")
        if prompts[request.prompt_name] and not all(isinstance(each, str) for each in request.inputs):
            raise RequestError("a prompt goes before texts, not before token ids", param="prompt_name")
        return prompts[request.prompt_name]

    def _limit(self, request: EmbedRequest | RerankRequest) -> int:
        return min(request.truncate_to or self._limits.context, self._limits.context)

    def _escaped(self, text: str) -> str:
        return self._escaper.text(text.lower() if self.sentences.lower_case else text)

    def _room(self, request: EmbedRequest | RerankRequest, frame: TokenFrame) -> int:
        if (limit := self._limit(request)) <= frame.length:
            raise RequestError(f"{limit} tokens leave no room for text", param="truncate_prompt_tokens")
        return limit - frame.length

    def _encode(
        self, texts: Sequence[str], room: int, keep_end: bool, prefix: str = "", most: int | None = None
    ) -> Iterator[Tokens]:
        """A text counts as only `most` of its tokens, if that is given."""
        prefix = prefix.lower() if self.sentences.lower_case else prefix
        escaped = (prefix + self._escaped(text) for text in texts)
        for text in encode_up_to(self.tokenizer, escaped, min(most or room, room), from_end=keep_end):
            yield Tokens(_cut(text.ids, most, keep_end), whole=True) if most and len(text.ids) >= most else text

    def _given_ids(self, ids: Sequence[int], index: int) -> Tokens:
        if not ids:
            raise RequestError(f"input {index} has no tokens", param="input")
        if min(ids) < 0 or max(ids) >= self._limits.tokens:
            message = f"input {index} has a token id outside the model's 0 to {self._limits.tokens - 1}"
            raise RequestError(f"{message}; {_OWN_IDS}", param="input")
        if (text := self._single.inside(ids)) is None:
            frame = self._single.around([]).tokens
            message = f"input {index} lacks the model's opening and closing tokens, {list(frame)}"
            raise RequestError(f"{message}; {_OWN_IDS}", param="input")
        return Tokens(text, whole=True)

    def _check_length(
        self, request: EmbedRequest | RerankRequest, frame: TokenFrame, texts: list[Tokens], what: str, param: str
    ) -> None:
        length = frame.length + sum(len(text.ids) for text in texts)
        if length > self._limits.context and not request.truncate_to:
            count = f"{length}" if all(text.whole for text in texts) else f"at least {length}"
            message = f"{what} has {count} tokens; {request.model} takes {self._limits.context}"
            raise RequestError(f"{message}. Split it, or set `truncate: true` to cut it", code=_TOO_LONG, param=param)

    def _checked(self, span: Span, index: int, param: str) -> Span:
        if not span.tokens:
            raise RequestError(f"{param} {index} has no tokens", param=param)
        if max(span.tokens) >= self._limits.tokens:
            raise RequestError(
                f"{param} {index} has a word that the tokenizer knows and the model does not", param=param
            )
        return span


def _cut(tokens: list[int], count: int, keep_end: bool) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :] if keep_end else tokens[:count]
