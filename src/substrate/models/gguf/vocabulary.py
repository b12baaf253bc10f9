"""A GGUF file's vocabulary as a tokenizer.json. The file has the tokens, and only a name for how text is split."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from substrate.models.gguf.config import keys_under
from substrate.models.gguf.header import GgufError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "▁"  # as SentencePiece spells it
_LONGEST_MERGED = 256  # characters
# A file names one end, and often a model ends its turn with another.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|return|>"}
_ENDS |= {"<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<｜end▁of▁sentence｜>"}

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED[0]}{_CONTRACTIONS}?|{_CASED[1]}{_CONTRACTIONS}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Splitting:
    patterns: Sequence[str]  # that text is cut by, in turn
    whole_words: bool = False  # a word that is a token is taken as that, whatever the merges say
    begins: bool = False  # with BOS, where the file does not tell


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 olmo mpt": _Splitting([_GPT2]),
        "smollm starcoder refact command-r": _Splitting([r"\p{N}", _GPT2]),
        "llama-bpe llama3 llama-v3 falcon3": _Splitting([_LLAMA3], whole_words=True, begins=True),
        "dbrx smaug-bpe": _Splitting([_LLAMA3]),
        "qwen2 deepseek-r1-qwen": _Splitting([_QWEN2]),
        "qwen35": _Splitting([_QWEN35]),
        "tekken pixtral": _Splitting([_TEKKEN], whole_words=True, begins=True),
        "gpt-4o": _Splitting([_GPT4O]),
        "deepseek-coder": _Splitting([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", r"\p{N}"]),
    }.items()
    for name in names.split()
}
_Byte = Annotated[int, Meta(ge=-128, le=255)]


class _Keys(msgspec.Struct, frozen=True, rename=lambda name: name.replace("__", ".")):
    model: str
    tokens: Annotated[list[str], Meta(min_length=1, max_length=2**20)]
    pre: str = ""
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    precompiled_charsmap: list[_Byte] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    cls_token_id: int | None = None
    seperator_token_id: int | None = None  # as the format spells it
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    remove_extra_whitespaces: bool = False
    normalizer__lowercase: bool | None = None
    normalizer__strip_accents: bool | None = None


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._keys = keys = keys_under("tokenizer.ggml.", metadata, _Keys)
        self._types = keys.token_type or [_NORMAL] * len(keys.tokens)
        self._scores = keys.scores or [0.0] * len(keys.tokens)
        if not len(keys.tokens) == len(self._types) == len(self._scores):
            raise GgufError("its vocabulary is damaged: the tokens, their types and their scores differ in number")
        used = max((token for token, kind in enumerate(self._types) if kind != _UNUSED), default=0) + 1
        self._ids = {name: token for token, name in enumerate(keys.tokens[:used])}  # without the rows of padding
        self._is_phi = metadata.get("general.architecture") == "phi3" and keys.model == "llama"
        self._embeds = bool(metadata.get(f"{metadata.get('general.architecture')}.pooling_type"))

    @property
    def ends(self) -> list[int]:
        keys, names = self._keys, _ENDS & self._ids.keys()
        named = (token for token in (keys.eos_token_id, keys.eot_token_id, keys.eom_token_id) if self._name_of(token))
        spelt = (token for name in names if self._types[token := self._ids[name]] != _NORMAL)
        ends = {token for token in (*named, *spelt) if token is not None}
        if names >= {"<|return|>", "<|call|>"}:  # in Harmony, <|end|> closes the thinking, and the answer follows
            ends -= {self._ids.get("<|end|>")}
        return sorted(ends)

    @property
    def named(self) -> dict[str, str]:
        """For templates. Some files give an ordinary word for a token that the model lacks."""
        names = {
            "bos_token": self._name_of(self._keys.bos_token_id),
            "eos_token": self._name_of(self._keys.eos_token_id),
        }
        return {role: name for role, name in names.items() if name and re.fullmatch(r"[<\[].+[>\]]", name)}

    def description(self) -> dict[str, Any]:
        """The contents of its tokenizer.json."""
        makers = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma}
        makers |= {"bert": self._wordpiece, "t5": self._unigram}
        if self._keys.model not in makers:
            raise GgufError(
                f"its tokenizer {self._keys.model[:100]!r} is not supported; these are: {', '.join(makers)}"
            )
        added = [self._added(x, name) for name, x in self._ids.items() if _UNKNOWN <= self._types[x] <= _USER_DEFINED]
        return {"version": "1.0", "added_tokens": added, **makers[self._keys.model]()}

    def _added(self, token: int, name: str) -> dict[str, Any]:
        eats_spaces = self._is_phi and name not in ("<unk>", "<s>", "<|endoftext|>")
        flags = {"single_word": False, "lstrip": False, "rstrip": eats_spaces, "normalized": False}
        return {"id": token, "content": name, "special": self._types[token] != _USER_DEFINED, **flags}

    def _byte_level(self) -> dict[str, Any]:
        if not (splitting := _SPLITTINGS.get(pre := self._keys.pre)):
            fault = f"its pre-tokenizer {pre[:100]!r} is unknown" if pre else "it names no pre-tokenizer"
            advice = f"serve the original checkpoint, or a file with one of {', '.join(_SPLITTINGS)}"
            raise GgufError(f"{fault}, and another would split text wrongly; {advice}")
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitting.patterns
        ]
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "model": {
                "type": "BPE",
                "vocab": self._ids,
                "merges": self._merges(),
                "ignore_merges": splitting.whole_words,
            },
            "post_processor": self._frame(splitting.begins),
            "decoder": to_bytes,
        }

    def _gemma(self) -> dict[str, Any]:
        return self._with_spaces_spelt(self._merges(), has_prefix=False)

    def _sentencepiece(self) -> dict[str, Any]:
        """It joins whichever neighbours make the piece with the best score, so each cut of a piece is a merge."""
        pieces = {name: token for name, token in self._ids.items() if self._types[token] == _NORMAL}
        ranked = sorted(pieces, key=lambda name: (-self._scores[pieces[name]], pieces[name]))
        merges = [
            (name[:cut], name[cut:])
            for name in ranked
            for cut in reversed(range(1, len(name) * (len(name) <= _LONGEST_MERGED)))
            if name[:cut] in pieces and name[cut:] in pieces
        ]
        return self._with_spaces_spelt(merges, self._keys.add_space_prefix)

    def _with_spaces_spelt(self, merges: list[tuple[str, str]], has_prefix: bool) -> dict[str, Any]:
        steps: list[Any] = [{"type": "Prepend", "prepend": _SPACE}] * has_prefix + [_replacing(" ", _SPACE)]
        back = [_replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        back += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
        unknown = self._name_of(self._keys.unknown_token_id)
        return {
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "model": {"type": "BPE", "vocab": self._ids, "merges": merges, "byte_fallback": True, "unk_token": unknown},
            "post_processor": self._frame(True),
            "decoder": {"type": "Sequence", "decoders": back},
        }

    def _wordpiece(self) -> dict[str, Any]:
        """The converter marks a word's first piece with a space, where the original marks the others with ##."""
        keys, vocabulary, is_cased = self._keys, {}, False
        for name, token in self._ids.items():
            is_word = self._types[token] == _NORMAL and not re.fullmatch(rf"{_SPACE}?\[.+\]", name)
            vocabulary[f"##{name}" if is_word and name[:1] != _SPACE else name.removeprefix(_SPACE)] = token
            is_cased |= is_word and bool(re.search("[A-Z]", name))
        lowers = not is_cased if keys.normalizer__lowercase is None else keys.normalizer__lowercase
        cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": keys.normalizer__strip_accents}
        pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        first, last = (
            self._first_of(keys.cls_token_id, vocabulary.get("[CLS]")),
            self._first_of(keys.seperator_token_id, vocabulary.get("[SEP]")),
        )
        return {
            "normalizer": {"type": "BertNormalizer", "lowercase": lowers, **cleaning},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {"type": "WordPiece", "vocab": vocabulary, **pieces},
            "post_processor": {"type": "BertProcessing", "cls": first, "sep": last},
        }

    def _unigram(self) -> dict[str, Any]:
        keys, table = self._keys, bytes(byte % 256 for byte in self._keys.precompiled_charsmap)
        trie_bytes = int.from_bytes(table[:4], "little")
        if table and trie_bytes + 4 > len(table):
            raise GgufError("its vocabulary is damaged: precompiled_charsmap is cut short")
        if table and (not trie_bytes or trie_bytes % 1024):
            raise GgufError("its vocabulary is damaged: the trie in precompiled_charsmap is not in whole blocks")
        spaces = {
            "type": "Metaspace",
            "replacement": _SPACE,
            "prepend_scheme": "always" if keys.add_space_prefix else "never",
        }
        splits = [{"type": "WhitespaceSplit"}] * keys.remove_extra_whitespaces + [spaces]
        frame = {"cls": self._first_of(keys.bos_token_id), "sep": self._first_of(keys.eos_token_id)}
        pieces = list(zip(keys.tokens, self._scores, strict=True))[: max(self._ids.values()) + 1]
        marked = self._types.index(_UNKNOWN) if _UNKNOWN in self._types else None  # xlm-roberta-base names none
        return {
            "normalizer": {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
            if table
            else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
            "model": {"type": "Unigram", "vocab": pieces, "unk_id": self._first_of(keys.unknown_token_id, marked)[1]},
            "post_processor": {"type": "RobertaProcessing", "trim_offsets": False, "add_prefix_space": False, **frame},
        }

    def _merges(self) -> list[tuple[str, str]]:
        """A merge whose pieces are no tokens could never apply, and the library would refuse it."""
        pairs = ((merge[:cut], merge[cut + 1 :]) for merge in self._keys.merges if (cut := merge.find(" ", 1)) > 0)
        return [(left, right) for left, right in pairs if self._ids.keys() >= {left, right, left + right}]

    def _frame(self, begins_by_default: bool) -> dict[str, Any] | None:
        """Only an embedder's text is closed, since that token is the one that is pooled."""
        keys = self._keys
        begins = begins_by_default if keys.add_bos_token is None else keys.add_bos_token
        opening = [self._first_of(keys.bos_token_id)] if begins else []
        closing = [self._first_of(keys.eos_token_id)] if keys.add_eos_token and self._embeds else []
        if not opening + closing:
            return None
        before, after = ([{"SpecialToken": {"id": name, "type_id": 0}} for name, _ in x] for x in (opening, closing))
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        tokens = {name: {"id": name, "ids": [token], "tokens": [name]} for name, token in opening + closing}
        single, pair = [*before, first, *after], [*before, first, second, *after]
        return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}

    def _first_of(self, *tokens: int | None) -> tuple[str, int]:
        for token in tokens:
            if token is not None and (name := self._name_of(token)):
                return name, token
        raise GgufError("its vocabulary does not name the tokens that open and close a text, or the unknown one")

    def _name_of(self, token: int | None) -> str | None:
        return self._keys.tokens[token] if token is not None and 0 <= token < len(self._keys.tokens) else None


def _replacing(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
