"""A checkpoint's tokenizer: text to tokens, and each token to its bytes."""

import copy
import itertools
import re
from collections.abc import Iterable, Iterator

from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.spelling import Spelling
from substrate.tasks.tokenizer import (
    TAG,
    Escaper,
    TokenizerSettings,
    Tokens,
    encode_up_to,
    is_tag,
    open_tokenizer,
    pieces_of,
)

# Byte-level tokenizers spell a printable byte as itself, and each of the others as a character from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = open_tokenizer(checkpoint, tags_are_structure=True)
        self._added = self.tokenizer.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(self.tokenizer.decoder)
        self._letter = self.encode("a", framed=False)[-1:]
        size = self.tokenizer.get_vocab_size()
        self.longest_token = max(len(self.tokenizer.id_to_token(token) or "") for token in range(size)) or 1

        self.special_tokens = TokenizerSettings(checkpoint).named
        self._start = self.tokenizer.token_to_id(self.special_tokens.get("bos_token", ""))
        self.ends = listed_ends(checkpoint) | self._named_end()

    def with_names(self, special_tokens: dict[str, str], ends: set[int]) -> "Vocabulary":
        """The same tokenizer, with other names for its special tokens and more tokens that end an answer."""
        other = copy.copy(self)
        other.special_tokens = self.special_tokens | special_tokens
        other.ends = self.ends | ends | other._named_end()
        return other

    def _named_end(self) -> set[int]:
        end = self.tokenizer.token_to_id(self.special_tokens.get("eos_token", ""))
        return set() if end is None else {end}

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """Of a short text. The control tokens that it spells are found, unless it has been through an `escaper`."""
        return self.encode_up_to(text, 2**31, framed=framed).ids

    def encode_up_to(self, text: str, most: int, *, framed: bool) -> Tokens:
        """`framed` adds what the tokenizer puts around a text, such as BOS, unless the text has its own."""
        (tokens,) = encode_up_to(self.tokenizer, [text], most, framed=framed)
        if framed and tokens.ids[:2] == [self._start] * 2 and self._begins_with_one_start(text):
            del tokens.ids[0]
        return tokens

    def _begins_with_one_start(self, text: str) -> bool:
        return self.encode_up_to(text, 2, framed=False).ids[:2] != [self._start] * 2

    def escaper(self, written: str = "") -> Escaper:
        """A tag that is not flagged as special is still a control token if it has <|bars|> or is in `written`, if it
        ends an answer or has a name in the settings, or if it closes a special one, as Phi-3's </s> does."""
        closing = (f"</{token.content[1:]}" for token in self._added.values() if token.special)
        ending = (token.content for number, token in self._added.items() if number in self.ends)
        known = {*TAG.findall(written), *self.special_tokens.values(), *closing, *ending}
        tags = (token.content for token in self._added.values() if is_tag(token.content))
        return Escaper(self.tokenizer, {tag for tag in tags if tag[1] in "|｜" or tag in known})

    def spells_like(self, other: "Vocabulary") -> bool:
        """But for control tokens, which relatives often add to."""
        return pieces_of(self.tokenizer) == pieces_of(other.tokenizer)

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens))

    def token_for(self, text: str) -> int | None:
        """The one that was added to spell just that."""
        return token if (token := self.tokenizer.token_to_id(text)) in self._added else None

    def spelling(self, size: int) -> Spelling:
        """Of a model with so many rows, which may be more than its tokenizer has tokens."""
        controls = {number for number, token in self._added.items() if token.special}
        pieces = [self._plain_piece(token, token in controls) for token in range(size)]
        letter = self.decode(self._letter)
        unknown = [token for token, piece in enumerate(pieces) if piece is None]
        spelled = dict(zip(unknown, self._decode_each([*self._letter, token] for token in unknown), strict=True))
        whole = [spelled[x].removeprefix(letter).encode() if piece is None else piece for x, piece in enumerate(pieces)]
        if self._byte_level:
            return Spelling.of(whole, (), controls)
        spaced = [token for token, piece in enumerate(whole) if piece.startswith(b" ")]
        firsts = dict(zip(spaced, map(str.encode, self._decode_each([token] for token in spaced)), strict=True))
        return Spelling.of(whole, [firsts.get(token, piece) for token, piece in enumerate(whole)], controls)

    def _plain_piece(self, token: int, is_control: bool) -> bytes | None:
        """None if only the tokenizer's decoder can tell."""
        name: str = self.tokenizer.id_to_token(token) or ""
        if self._byte_level and _BYTE_OF.keys() >= set(name) and not is_control:
            return bytes(_BYTE_OF[character] for character in name)
        if byte := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.encode() if is_control else None

    def _decode_each(self, sequences: Iterable[list[int]]) -> Iterator[str]:
        """A few at a time, so that the event loop gets the GIL between them."""
        left = iter(sequences)
        while some := list(itertools.islice(left, 500)):
            yield from self.tokenizer.decode_batch(some)


def listed_ends(checkpoint: Checkpoint) -> set[int]:
    """A model that also sees may list them only in its text model's config."""
    configs = [checkpoint.read_json(name, optional=True) for name in ("config.json", "generation_config.json")]
    listed = [config.get("eos_token_id") for config in configs]
    if listed == [None, None] and isinstance(text := configs[0].get("text_config"), dict):
        listed = [text.get("eos_token_id")]
    return {end for each in listed for end in (each if isinstance(each, list) else [each]) if isinstance(end, int)}
