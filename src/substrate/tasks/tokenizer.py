"""Opens a checkpoint's tokenizer, keeps callers' text from becoming control tokens, and tokenizes only what can fit."""

import bisect
import contextlib
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from tokenizers import AddedToken, Encoding, Regex, Tokenizer, normalizers, pre_tokenizers

from substrate.core.errors import RequestError, SetupError, SubstrateError
from substrate.core.tokenizing import MAX_TOKENS, Tokenized, TokenizeRequest
from substrate.models.checkpoint import Checkpoint
from substrate.models.vocabularies import description_of
from substrate.tasks.resources import stop_if_abandoned

# The library finds added tokens first, and normalises what is between them. So this mark, which our normaliser deletes,
# keeps a spelling from being found and leaves no trace. It has no case and needs no quoting, so templates pass it on.
BREAK = "^~`"
TAG = re.compile(r"[<\[][^<>\[\]]{1,80}[>\]]")

# Cutting a text changes at most so many tokens before the cut: WordPiece reads a word of up to 100 characters as one.
_UNSETTLED_TOKENS = 128
# Tokenizing takes about 300 bytes for each character while it runs, so longer texts go through it one at a time.
_CHARACTERS_AT_A_TIME = 2**15
_ONE_LONG_TEXT = threading.Lock()


class _Added(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def to_token(self, special: bool) -> AddedToken:
        normalized = not special if self.normalized is None else self.normalized
        return _like(self, normalized=normalized, special=special)


def _like(token: _Added | AddedToken, *, normalized: bool, special: bool) -> AddedToken:
    edges: dict[str, Any] = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
    return AddedToken(token.content, normalized=normalized, special=special, **edges)


class _Listed(msgspec.Struct):
    added_tokens_decoder: dict[int, _Added] = {}
    additional_special_tokens: list[str | _Added] | None = None
    extra_special_tokens: list[str | _Added] | dict[str, str | _Added] | None = None


class TokenizerSettings:
    """The tokens that tokenizer_config.json and special_tokens_map.json name, read as transformers reads them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        fields = checkpoint.read_json("tokenizer_config.json", optional=True)
        if "added_tokens_decoder" not in fields:
            fields |= checkpoint.read_json("special_tokens_map.json", optional=True)
        try:
            listed = msgspec.convert(fields, _Listed, str_keys=True)
            given = {name: x for name, x in fields.items() if name.endswith("_token") and isinstance(x, str | dict)}
            named = msgspec.convert(given, dict[str, str | _Added])
        except msgspec.ValidationError as error:
            raise SetupError(f"{checkpoint}: the tokenizer's settings are damaged: {error}") from error
        extra = listed.extra_special_tokens or listed.additional_special_tokens or []
        if isinstance(extra, dict):
            named, extra = named | extra, []
        self._added = [token for _, token in sorted(listed.added_tokens_decoder.items())]
        # A token that has no id yet gets the next, so the order matters.
        order = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token", *named]
        special = [*(named[name] for name in order if name in named), *extra]
        self._special = [_Added(x) if isinstance(x, str) else x for x in special]
        self.named = {name: text for name, x in named.items() if (text := x if isinstance(x, str) else x.content)}

    def add_to(self, tokenizer: Tokenizer) -> None:
        present = {repr(token) for token in tokenizer.get_added_tokens_decoder().values()}
        listed = [x for x in self._added if repr(x.to_token(x.special)) not in present]
        tokenizer.add_tokens([x.to_token(x.special or x.content in self.named.values()) for x in listed])
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_tokens([x.to_token(special=True) for x in self._special if x.content not in known])


def open_tokenizer(checkpoint: Checkpoint, tags_are_structure: bool = False) -> Tokenizer:
    """Without the truncation and the padding that it may have been saved with, and ready for an `Escaper`'s text.

    In a chat model, added tokens such as <think> may be structure though they are not flagged as special.
    """
    description, settings = description_of(checkpoint), TokenizerSettings(checkpoint)
    with _on_failure(lambda error: SetupError(f"{checkpoint}: tokenizer.json is damaged: {error}")):
        tokenizer: Tokenizer = Tokenizer.from_str(description)
        if not tokenizer.get_vocab_size():
            raise ValueError("it has no tokens")
        settings.add_to(tokenizer)
        added = tokenizer.get_added_tokens_decoder().values()
        _match_only_verbatim(tokenizer, [x for x in added if x.special or (tags_are_structure and is_tag(x.content))])
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.decode_batch([tokenizer.encode("a").ids, []])  # the library checks its parts only when it uses them
    return tokenizer


def framed_sample(tokenizer: Tokenizer, is_pair: bool) -> Encoding:
    """Shows what is put around one text, or a pair."""
    with _on_failure(lambda error: SetupError(f"tokenizer.json's post_processor is damaged: {error}")):
        sample: Encoding = tokenizer.encode("a", "a" if is_pair else None)
    return sample


@contextlib.contextmanager
def _on_failure(instead: Callable[[BaseException], SubstrateError]) -> Iterator[None]:
    """The library raises a bare Exception, or panics. A panic is no Exception, and its class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise instead(error) from None
        raise


def _damaged(_: BaseException) -> SubstrateError:
    """What the library said may quote the text."""
    return SubstrateError("the model's tokenizer cannot spell this text, or its file is damaged")


def pieces_of(tokenizer: Tokenizer) -> dict[str, int]:
    """Without its added tokens, which one file of a vocabulary may have among its pieces and another apart."""
    added = tokenizer.get_added_tokens_decoder()
    return {piece: token for piece, token in tokenizer.get_vocab(False).items() if token not in added}


def check_ids(tokens: Collection[int], vocabulary_size: int, param: str) -> None:
    if min(tokens, default=0) < 0 or max(tokens, default=0) >= vocabulary_size:
        raise RequestError(f"{param} has a token id outside the model's 0 to {vocabulary_size - 1}", param=param)


def tokenized(tokenizer: Tokenizer, tokens: Sequence[int], request: TokenizeRequest) -> Tokenized:
    if len(tokens) > MAX_TOKENS:
        raise request.too_long(f"the prompt has over {MAX_TOKENS:,} tokens, and no more are given")
    pieces = tuple(tokenizer.id_to_token(token) or "" for token in tokens) if request.with_pieces else None
    return Tokenized(tuple(tokens), pieces)


def detokenized(tokenizer: Tokenizer, tokens: Sequence[int]) -> Tokenized:
    check_ids(tokens, tokenizer.get_vocab_size(), "tokens")
    return Tokenized(text=tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[0])


def is_tag(spelling: str) -> bool:
    return bool(TAG.fullmatch(spelling))


def _match_only_verbatim(tokenizer: Tokenizer, tokens: list[AddedToken]) -> None:
    """Closes the other two ways to these tokens: a match after normalising, and a piece of the model's own."""
    tokenizer.add_tokens([_like(x, normalized=False, special=x.special) for x in tokens if x.normalized])
    bare = Tokenizer(tokenizer.model)
    bare.normalizer, bare.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    known = (x.content for x in tokens if len(x.content) > 1 and bare.token_to_id(x.content) is not None)
    # XLM-RoBERTa's pieces include </s>. A word that is split after the first character cannot become that piece.
    if pieces := [piece for piece in known if bare.token_to_id(piece) in bare.encode(piece).ids]:
        firsts = Regex("|".join(f"{re.escape(piece[0])}(?={re.escape(piece[1:])})" for piece in pieces))
        splits = [tokenizer.pre_tokenizer, pre_tokenizers.Split(firsts, "merged_with_previous")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split for split in splits if split is not None])
    steps = [normalizers.Replace(BREAK, ""), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])


def verbatim(text: str) -> str:
    """For a text whose control tokens are meant. If it holds `BREAK` by chance, that is kept."""
    return text.replace(BREAK, BREAK[0] + BREAK + BREAK[1:])


def unescaped_offsets(escaped: str, offsets: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """From characters of an escaped text to those of the caller's own."""
    marks = [
        found.start()
        for found in re.finditer(re.escape(BREAK), escaped[: offsets[-1][1] + len(BREAK) if offsets else 0])
    ]

    def moved(index: int) -> int:
        before = bisect.bisect_left(marks, index)
        return index - len(BREAK) * (before - 1) - min(index - marks[before - 1], len(BREAK)) if before else index

    return [(moved(start), moved(end)) for start, end in offsets]


class Escaper:
    """Marks a caller's text so that it tokenizes as text, whatever a template then trims from it or joins to it."""

    def __init__(self, tokenizer: Tokenizer, structure: Collection[str] = ()) -> None:
        """`structure` has the added tokens that are control tokens without being flagged as special."""
        added = tokenizer.get_added_tokens_decoder().values()
        self.controls = {token.content for token in added if token.special or token.content in structure}
        self._starts = sorted({x[0] if x[0] in "<[" else x for x in self.controls})
        self._insides = {x[1:-1] for x in self.controls if is_tag(x)}
        # Other added tokens are ordinary words, as Gemma's <table> is, and must still be found.
        words = {token.content for token in added} - self.controls
        self._words = {broken: word for word in words if (broken := self._broken(word)) != word}
        shapes = [TAG.pattern, *(re.escape(broken) for broken in self._words if not is_tag(broken))]
        self._may_be_word = re.compile("|".join(shapes))

    def text(self, text: str) -> str:
        text = self._broken(verbatim(text))
        return self._may_be_word.sub(lambda x: self._words.get(x[0], x[0]), text) if self._words else text

    def name(self, name: str) -> str:
        """For a text that a template may put in angle brackets of its own, as some do with a schema's keys."""
        inside, bracket, rest = self.text(name).partition(">")
        return inside + BREAK * (inside in self._insides) + bracket + rest

    def _broken(self, text: str) -> str:
        for start in self._starts:
            text = text.replace(start, start[0] + BREAK + start[1:])
        return text


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: list[int]
    whole: bool  # or else the text has more than these, which are more than were asked for
    offsets: Sequence[tuple[int, int]] = ()  # if they were asked for: each token's characters, in the escaped text


def encode_whole(tokenizer: Tokenizer, text: str, *, framed: bool) -> list[int]:
    """For a text whose length has been checked."""
    with _on_failure(_damaged):
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids)


def encode_up_to(
    tokenizer: Tokenizer,
    texts: Iterable[str],
    most: int,
    *,
    from_end: bool = False,
    framed: bool = False,
    with_offsets: bool = False,
) -> Iterator[Tokens]:
    """Each text's tokens. Of a text with far more than `most`, only its beginning or its end is read."""
    enough = most + _UNSETTLED_TOKENS
    step = min(6 * enough, _CHARACTERS_AT_A_TIME)  # prose has four or five characters to a token

    def part(text: str, start: int, end: int) -> str:
        return text[max(len(text) - end, 0) : len(text) - start] if from_end else text[start:end]

    def encode(*parts: str) -> list[Encoding]:
        with _ONE_LONG_TEXT if max(map(len, parts)) > _CHARACTERS_AT_A_TIME else contextlib.nullcontext():
            stop_if_abandoned()
            # Of the library's calls, only those for a batch let go of the GIL.
            encode_batch = tokenizer.encode_batch if with_offsets else tokenizer.encode_batch_fast
            with _on_failure(_damaged):
                return list(encode_batch(parts, add_special_tokens=framed))

    def read_on(text: str, read: Encoding) -> Tokens:
        """Tokens counted part by part tell how far to read. Only those of one unbroken reading are exact."""
        end, target = step, enough
        while end < len(text) and len(read) <= enough:
            count = len(read)
            while end < len(text) and count <= target:
                count, end = count + len(encode(part(text, end, end + step))[0]), end + step
            read, target = encode(part(text, 0, end))[0], 2 * target
        settled = slice(_UNSETTLED_TOKENS, None) if from_end else slice(-_UNSETTLED_TOKENS)
        kept = slice(None) if end >= len(text) else settled
        return Tokens(read.ids[kept], end >= len(text), read.offsets[kept] if with_offsets else ())

    for batch in _batches(texts, step):
        yield from map(read_on, batch, encode(*(part(text, 0, step) for text in batch)))


def _batches(texts: Iterable[str], step: int) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for text in texts:
        batch.append(text)
        if (size := size + min(len(text), step)) >= _CHARACTERS_AT_A_TIME:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
