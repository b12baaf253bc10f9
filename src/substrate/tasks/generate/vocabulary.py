"""A checkpoint's tokenizer: text to tokens, and each token to its bytes."""

import re
from typing import Any

from substrate.models.checkpoint import Checkpoint
from substrate.tasks.tokenizer import open_tokenizer

# Byte-level tokenizers spell a printable byte as itself, and each of the others as a character from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = open_tokenizer(checkpoint)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        self._letter = self.encode("a", framed=False)[-1:]
        size = self._tokenizer.get_vocab_size()
        self.longest_token = max(len(self._tokenizer.id_to_token(token) or "") for token in range(size)) or 1
        self._spelled: dict[int, bytes] = {}  # a cached method would be a cycle, and keep the tokenizer after a swap

        self.settings = checkpoint.read_json("tokenizer_config.json", optional=True)
        named = checkpoint.read_json("special_tokens_map.json", optional=True) | self.settings
        self.special_tokens = {
            name: text for name, value in named.items() if name.endswith("_token") and (text := _text_of(value))
        }
        self._start = self._tokenizer.token_to_id(self.special_tokens.get("bos_token", ""))
        named_end = self._tokenizer.token_to_id(self.special_tokens.get("eos_token", ""))
        self.ends = set[int]() if named_end is None else {named_end}
        for name in ("config.json", "generation_config.json"):
            listed = checkpoint.read_json(name, optional=True).get("eos_token_id")
            self.ends |= {end for end in (listed if isinstance(listed, list) else [listed]) if isinstance(end, int)}

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """`framed` adds what the tokenizer puts around a text, such as BOS, unless the text has its own."""
        # Of the library's calls, only those for a batch let go of the GIL.
        tokens: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        if framed and tokens[:2] == [self._start] * 2 and self.encode(text, framed=False)[:2] != tokens[:2]:
            return tokens[1:]
        return tokens

    def spells_like(self, other: "Vocabulary") -> bool:
        """But for control tokens, which relatives often add to."""
        return bool(self._tokenizer.get_vocab(False) == other._tokenizer.get_vocab(False))

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def token_for(self, text: str) -> int | None:
        """The one that was added to spell just that."""
        return token if (token := self._tokenizer.token_to_id(text)) in self._added else None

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
        if first and piece.startswith(b" ") and not self.decode([token]).startswith(" "):
            return piece[1:]
        return piece

    def spell(self, token: int) -> bytes:
        if token not in self._spelled:
            self._spelled[token] = self._spell(token)
        return self._spelled[token]

    def _spell(self, token: int) -> bytes:
        name: str = self._tokenizer.id_to_token(token) or ""  # a model may have more rows than its tokenizer has tokens
        if token in self._added and not _FALLBACK_BYTE.fullmatch(name):
            return name.encode()
        if self._byte_level and _BYTE_OF.keys() >= set(name):
            return bytes(_BYTE_OF[character] for character in name)
        if byte := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(byte[1])
        return self.decode([*self._letter, token]).removeprefix(self.decode(self._letter)).encode()


def _text_of(value: Any) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None
