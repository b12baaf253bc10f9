"""Turns the stored codes of some rows into numbers."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]

_BYTES = np.arange(256, dtype=np.uint8)
# To look a byte up is faster than to convert it with ml_dtypes.
_FP8 = _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_POWERS = _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
_FP4_PAIRS = np.stack([_BYTES & 15, _BYTES >> 4], 1).view(ml_dtypes.float4_e2m1fn).astype(np.float32).view(np.uint64)
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # in a word, of each of the eight rows that share it


def floats(stored: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    """Of codes, scales or zero points that are not packed. An unsigned byte is the exponent of a power of two."""
    if dtype == "BF16":
        stored = stored.view(ml_dtypes.bfloat16)
    elif dtype in ("F8_E4M3", "F8_E8M0", "U8"):
        return np.asarray((_FP8 if dtype == "F8_E4M3" else _POWERS)[stored.view(np.uint8)])
    return stored.astype(np.float32)


def fp4(pairs: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Two codes to a byte, the first in its lower half."""
    return np.asarray(_FP4_PAIRS[:, 0][pairs]).view(np.float32)


def words_for(count: int, bits: int, padded: bool = False) -> int:
    """Codes run on from one 32-bit word into the next, unless each word is `padded` after its last whole code."""
    return -(-count // (32 // bits)) if padded else -(-count * bits // 32)


def unpacked(words: NDArray[Any], count: int, bits: int, padded: bool = False) -> NDArray[np.float32]:
    """[rows, words] to [rows, count]. The first code is in the lowest bits."""
    if 8 % bits:
        return np.ascontiguousarray(picked(words.T, np.arange(count), bits, padded).T)
    stored = np.ascontiguousarray(words).view(np.uint8)
    values = np.empty((len(stored), stored.shape[1] * 8 // bits), np.float32)
    for place in range(8 // bits):
        values[:, place :: 8 // bits] = stored >> place * bits & 2**bits - 1
    return values[:, :count]


def picked(words: NDArray[Any], at: Indices, bits: int, padded: bool = False, add: int = 0) -> NDArray[np.float32]:
    """[words, columns] to [at, columns]: some of the codes that run down each column, with `add` added to each word."""
    starts = at // (32 // bits) * 32 + at % (32 // bits) * bits if padded else at * bits
    words, shifts = words.view(np.uint32), (starts % 32).astype(np.uint32)[:, None]
    needed, repeats = np.unique(starts // 32, return_inverse=True)  # each is fetched once, as it may be strided
    values = np.ascontiguousarray(words[needed] + np.uint32(add))[repeats]
    values >>= shifts
    split = shifts[:, 0] + bits > 32
    values[split] |= words[starts[split] // 32 + 1] << 32 - shifts[split]
    values &= 2**bits - 1
    return values.astype(np.float32)


def awq(words: NDArray[Any], rows: Indices) -> NDArray[np.float32]:
    """[columns, words] to [rows, columns]."""
    return picked(words.T, rows // 8 * 8 + _AWQ_PLACES[rows % 8], 4)


def gptq_zeros(words: NDArray[Any], rows: Indices, bits: int, less_one: bool) -> NDArray[np.float32]:
    """[groups, words] to [rows, groups].

    GPTQModel takes the ones from a whole word at once, so a zero point of 0 borrows from its neighbour, and the
    ones have to be added back in the same way. With three bits it takes one from each code alone."""
    if less_one and bits == 3:
        return (picked(words.T, rows, bits) + 1) % 8
    return picked(words.T, rows, bits, add=less_one * (2**32 - 1) // (2**bits - 1))
