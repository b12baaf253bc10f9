"""A checkpoint's tokenizer: text to tokens, and each token to its bytes."""

import copy
import re

from substrate.models.checkpoint import Checkpoint
from substrate.tasks.tokenizer import TAG, Escaper, TokenizerSettings, Tokens, encode_up_to, is_tag, open_tokenizer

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
        self._spelled: dict[int, bytes] = {}  # a cached method would be a cycle, and keep the tokenizer after a swap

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
        return bool(self.tokenizer.get_vocab(False) == other.tokenizer.get_vocab(False))

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens))

    def token_for(self, text: str) -> int | None:
        """The one that was added to spell just that."""
        return token if (token := self.tokenizer.token_to_id(text)) in self._added else None

    def text_of(self, token: int) -> bytes | None:
        """For a walk through all of them, so it is not remembered."""
        return None if self.is_control(token) or token in self.ends else self._spell(token)

    def is_control(self, token: int) -> bool:
        return token in self._added and bool(self._added[token].special)

    def output(self, token: int, *, first: bool) -> bytes:
        """What a token adds to an answer. SentencePiece puts a space before a text's `first` word; that is not text."""
        if self.is_control(token):
            return b""
        piece = self.spell(token)
        return self.decode([token]).encode() if first and piece.startswith(b" ") and not self._byte_level else piece

    def spell(self, token: int) -> bytes:
        if token not in self._spelled:
            self._spelled[token] = self._spell(token)
        return self._spelled[token]

    def _spell(self, token: int) -> bytes:
        name: str = self.tokenizer.id_to_token(token) or ""  # a model may have more rows than its tokenizer has tokens
        if self._byte_level and _BYTE_OF.keys() >= set(name) and not self.is_control(token):
            return bytes(_BYTE_OF[character] for character in name)
        if byte := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(byte[1])
        if self.is_control(token):
            return name.encode()
        return self.decode([*self._letter, token]).removeprefix(self.decode(self._letter)).encode()


def listed_ends(checkpoint: Checkpoint) -> set[int]:
    names = "config.json", "generation_config.json"
    listed = [checkpoint.read_json(name, optional=True).get("eos_token_id") for name in names]
    return {end for each in listed for end in (each if isinstance(each, list) else [each]) if isinstance(end, int)}
