"""llguidance, through its C interface.

Its Python classes keep the GIL while they index a vocabulary. That takes from 0.3 s to over one, in which every
deadline on the node would be missed. ctypes lets go of it.
"""

import ctypes
import functools
from collections.abc import Collection, Sequence
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import RequestError

Mask = NDArray[np.uint32]

_CONTROL = b"\xff<>"  # a token with this mark matches no text
_MAX_SYMBOLS = 60_000  # it cannot run more than 65,535, and would find that out only after it had made them
# Tokens that are plain string text, by length. A string with room for a whole class takes it without a look at each.
_SLICES = [rb'[^"\\\x00-\x1F\x7F]%b' % count for count in (b"{1,4}", b"{1,7}", b"{1,10}", b"{1,16}", b"{1,30}", b"+")]
_NO_TOKEN = 2**32 - 1
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # what each returns, and takes
    "new_tokenizer_v2": (c_void_p, c_void_p, c_char_p, c_size_t),
    "free_tokenizer": (None, c_void_p),
    "tokenize_bytes": (c_size_t, c_void_p, c_char_p, c_size_t, c_void_p, c_size_t),
    "constraint_init_set_defaults": (None, c_void_p, c_void_p),
    "new_matcher": (c_void_p, c_void_p, c_char_p, c_char_p),
    "clone_matcher": (c_void_p, c_void_p),
    "free_matcher": (None, c_void_p),
    "matcher_get_error": (c_char_p, c_void_p),
    "matcher_is_stopped": (c_bool, c_void_p),
    "matcher_validate_tokens": (c_int32, c_void_p, c_void_p, c_size_t),
    "matcher_consume_tokens": (c_int32, c_void_p, c_void_p, c_size_t),
    "matcher_compute_mask_into": (c_int32, c_void_p, c_void_p, c_size_t),
}


class _TokenizerInit(ctypes.Structure):
    _fields_ = (
        *(("struct_size", c_size_t), ("vocab_size", c_uint32), ("tok_eos", c_uint32)),
        *(("token_lens", c_void_p), ("token_bytes", c_char_p), ("tokenizer_json", c_char_p)),
        *(("tokenize_assumes_string", c_bool), ("tokenize_fn", c_void_p), ("use_greedy_tokenize_fn", c_bool)),
        *(("tokenize_user_data", c_void_p), ("slices", c_void_p)),
        *(("tok_eos_extra", c_void_p), ("tok_eos_extra_count", c_uint32)),
    )


class _ConstraintInit(ctypes.Structure):
    _fields_ = (
        *(("tokenizer", c_void_p), ("log_buffer_level", c_uint32), ("log_stderr_level", c_uint32)),
        *(("ff_tokens_ok", c_bool), ("backtrack_ok", c_bool), ("other_limits", c_uint64 * 5)),
        ("max_grammar_size", c_size_t),
        *(("precompute_large_lexemes", c_bool), ("verbose_errors", c_bool)),
    )


@functools.cache
def _library() -> Any:
    library = ctypes.CDLL(str(files("llguidance") / "_lib.abi3.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"llg_{name}")
        function.restype, function.argtypes = result, arguments
    return library


class Lexicon:
    """A vocabulary, indexed. A token whose piece is None is never text."""

    handle = None

    def __init__(self, pieces: Sequence[bytes | None], ends: Collection[int]) -> None:
        self.library, self.words = _library(), -(-len(pieces) // 32)
        spelled = [piece if piece and piece[0] != _CONTROL[0] else _CONTROL for piece in pieces]
        self.closers: dict[bytes, list[int]] = {}  # the tokens with a quotation mark, by what comes before it
        for token, piece in enumerate(spelled):
            if b'"' in piece:
                self.closers.setdefault(piece.partition(b'"')[0], []).append(token)
        lengths, stops = np.array(list(map(len, spelled)), np.uint32), np.array(sorted(ends) or [_NO_TOKEN], np.uint32)
        init = _TokenizerInit(ctypes.sizeof(_TokenizerInit), len(pieces), stops[0], lengths.ctypes.data)
        init.token_bytes, init.use_greedy_tokenize_fn = b"".join(spelled), True
        slices = (c_char_p * (len(_SLICES) + 1))(*_SLICES)
        init.slices = ctypes.addressof(slices)
        init.tok_eos_extra, init.tok_eos_extra_count = stops[1:].ctypes.data, len(stops) - 1
        error = ctypes.create_string_buffer(1000)
        self.handle = self.library.llg_new_tokenizer_v2(ctypes.byref(init), error, len(error))
        if not self.handle:
            raise RequestError(f"this model's tokenizer cannot follow a grammar: {error.value.decode()}", param="model")

    def __del__(self) -> None:
        if self.handle:
            self.library.llg_free_tokenizer(self.handle)

    def tokenize(self, text: bytes) -> list[int]:
        tokens = (c_uint32 * len(text))()
        return tokens[: self.library.llg_tokenize_bytes(self.handle, text, len(text), tokens, len(tokens))]

    def compile(self, grammar: str) -> "Matcher":
        """A fault in it shows as the matcher's `error`."""
        self.library.llg_constraint_init_set_defaults(ctypes.byref(init := _ConstraintInit()), self.handle)
        init.log_stderr_level, init.verbose_errors = 0, False  # either would quote the answer
        init.max_grammar_size = _MAX_SYMBOLS
        return Matcher(self, self.library.llg_new_matcher(ctypes.byref(init), b"llguidance", grammar.encode()))


class Matcher:
    """A place in a grammar. One thread may use it at a time."""

    def __init__(self, lexicon: Lexicon, handle: int) -> None:
        self.lexicon, self._library, self._handle = lexicon, lexicon.library, handle

    def __del__(self) -> None:
        self._library.llg_free_matcher(self._handle)

    @property
    def error(self) -> str | None:
        text: bytes | None = self._library.llg_matcher_get_error(self._handle)
        return text.decode(errors="replace").partition("\n<")[0] if text else None

    @property
    def fault(self) -> str | None:
        """Of a grammar that has just been compiled."""
        self.mask()  # some show only now
        return (error := self.error) and error.partition("\n")[0][:300]  # the rest quotes our own rules

    @property
    def has_ended(self) -> bool:
        return bool(self._library.llg_matcher_is_stopped(self._handle))

    def copy(self) -> "Matcher":
        return Matcher(self.lexicon, self._library.llg_clone_matcher(self._handle))

    def allows(self, *tokens: int) -> bool:
        array = (c_uint32 * len(tokens))(*tokens)
        return bool(self._library.llg_matcher_validate_tokens(self._handle, array, len(tokens)) == len(tokens))

    def take(self, *tokens: int) -> None:
        self._library.llg_matcher_consume_tokens(self._handle, (c_uint32 * len(tokens))(*tokens), len(tokens))

    def mask(self) -> Mask:
        mask = np.zeros(self.lexicon.words, np.uint32)
        self._library.llg_matcher_compute_mask_into(self._handle, mask.ctypes.data, mask.nbytes)
        return mask
