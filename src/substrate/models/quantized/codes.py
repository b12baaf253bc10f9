"""Turns the stored codes of some rows into numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.models.stored import as_floats, byte_values

Indices = NDArray[np.intp]

_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # in a word, of each of the eight rows that share it


def floats(stored: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    """Of codes, scales or zero points that are not packed. An unsigned byte is the exponent of a power of two."""
    return as_floats(stored, "F8_E8M0" if dtype == "U8" else dtype)


def fp4(pairs: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Two codes to a byte, the first in its lower half."""
    both = byte_values("float4_e2m1fn")[np.stack([np.arange(256) & 15, np.arange(256) >> 4], 1)].view(np.uint64)
    return np.asarray(both[:, 0][pairs]).view(np.float32)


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
