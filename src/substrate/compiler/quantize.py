"""Rounds a matrix into the blocks that kernels/formats.h describes.

Each group of weights is first multiplied by a Hadamard matrix, as each group of activations will be. That leaves their
product as it was, and makes both sides nearly Gaussian, so that no outlier sets a scale.

AVX2 has *narrow sums*: it adds each half of a block (16 products) in 16 bits. If neither side's half is longer than
181, Cauchy-Schwarz keeps that sum within 181² = 32,761, for any input. So there a scale is chosen by length.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from substrate.compiler.formats import BLOCK, CACHE_LINE, PANEL

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

MAX_HALF_NORM = 181
_HALF_NORM = MAX_HALF_NORM - 2  # rounding 16 values adds at most 2
_HALVES = np.array([[k // 2 % 2 == half for half in (0, 1)] for k in range(BLOCK)], np.float32)

# The 16 levels of least squared error for a Gaussian, so small that any 16 of them are within MAX_HALF_NORM.
INT4_LEVELS = np.array([-43, -32, -25, -20, -15, -10, -6, -2, 2, 6, 10, 15, 20, 25, 32, 43], np.float32)
_NEAREST_LEVEL = np.abs(np.arange(-128, 128)[:, None] / 2 + 0.25 - INT4_LEVELS).argmin(axis=1).astype(np.uint8)
_LEVEL_OF = INT4_LEVELS[_NEAREST_LEVEL]
_INT4_DEVIATIONS = 13.6, 14.7, 15.8, 17  # that a group is scaled to, in turn


def pack_matrix(rows: Floats, bits: int, group: int, narrow_sums: bool) -> tuple[Bytes, Bytes]:
    """The cache lines of its blocks, and its scales. Both sides are padded to whole blocks."""
    rows = np.pad(rows, [(0, -size % BLOCK) for size in rows.shape])
    strips = len(rows) // BLOCK
    if bits == 16:
        words = _bf16_words(rows.reshape(strips, BLOCK, -1).swapaxes(1, 2))
        return words.reshape(-1, CACHE_LINE), np.zeros(0, np.uint8)
    groups = rotate(rows, group)
    codes, scales = round_to_int4(groups) if bits == 4 else round_evenly(groups, bits, narrow_sums)
    fours = codes.view(np.uint32).reshape(strips, BLOCK, -1).swapaxes(1, 2)
    if bits == 4:
        fours = fours[..., : BLOCK // 2] | fours[..., BLOCK // 2 :] << np.uint32(4)
    elif bits < 8:
        fours = _spread(fours.reshape(-1, BLOCK // 4, BLOCK), bits)
    lines = np.ascontiguousarray(fours).view(np.uint8).reshape(-1, CACHE_LINE)
    return lines, _bf16_words(scales.reshape(strips, BLOCK, -1).swapaxes(1, 2)).ravel()


def pack_ranks(rows: Floats, bits: int) -> Bytes:
    """An adapter's A, as kernels/adapter.h has it: [blocks, bytes]. It suits every instruction set."""
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK)])
    panels, depth = len(rows) // PANEL, rows.shape[1] // BLOCK
    if bits == 16:
        return pack_panels(rows, bits).reshape(panels * depth, -1)
    codes, scales = round_evenly(rotate(rows, BLOCK), 8, narrow_sums=True)
    parts = codes.reshape(panels, PANEL, -1, 4).swapaxes(1, 2), _bf16_words(scales.reshape(panels, PANEL, -1).mT)
    return np.hstack([part.reshape(panels * depth, -1) for part in parts])


def pack_panels(rows: Floats, bits: int) -> Bytes:
    """[panels, bytes], for a matrix of few inputs that multiplies floats: no groups, and one scale for each output."""
    panels = np.pad(rows, [(0, -len(rows) % PANEL), (0, 0)]).reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2)
    if bits == 16:
        return _bf16_words(panels).reshape(len(panels), -1)
    scales = _bf16_at_least(np.abs(panels).max(axis=1) / 127)
    codes = np.rint(panels / scales[:, None]).astype(np.int8).reshape(len(panels), -1)
    return np.concatenate([codes.view(np.uint8), _bf16_words(scales)], axis=1)


def rotate(rows: Floats, group: int) -> Floats:
    """[groups, group], divided by `group`, since rotating both sides multiplies their product by that."""
    return rows.reshape(-1, group) @ _hadamard(group)


def round_evenly(groups: Floats, bits: int, narrow_sums: bool) -> tuple[Bytes, Floats]:
    """Codes, which are the values plus half of their range; and scales.

    That range has one more level below 0 than above. Under 8 bits, a scale's sign gives it to the group's peak.
    """
    half, highest, lowest = 2 ** (bits - 1), groups.max(axis=1), groups.min(axis=1)
    scales = np.maximum(highest, -lowest) / min(half, 127)
    if narrow_sums:
        squares = (np.square(groups).reshape(-1, BLOCK) @ _HALVES).reshape(len(groups), -1)
        scales = np.maximum(scales, np.sqrt(squares.max(axis=1)) / _HALF_NORM)
    scales = _bf16_at_least(scales)
    scales[(highest > -lowest) & (bits < 8)] *= -1
    return (np.minimum(np.rint(groups / scales[:, None]), half - 1) + half).astype(np.uint8), scales


def _spread(blocks: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    """Of a block's eight sets of four inputs, the last are stored in the bits that the first `bits` leave spare."""
    lines, spare = blocks[:, :bits].copy(), 8 - bits
    for bit in range(bits * spare):
        lines[:, bit // spare] |= (blocks[:, bits + bit // bits] >> bit % bits & 0x01010101) << bits + bit % spare
    return lines


def round_to_int4(groups: Floats) -> tuple[Bytes, Floats]:
    """Places in INT4_LEVELS; and, of several scales, the one that leaves the least error."""
    deviations = np.sqrt(np.einsum("ij,ij->i", groups, groups) / groups.shape[1])
    units = groups * (2 / np.maximum(deviations, np.float32(1e-30)))[:, None]

    def half_steps(deviation: float | Floats) -> NDArray[np.intp]:
        return np.asarray(units * deviation + 128, np.intp)

    def fit(deviation: float) -> tuple[Floats, Floats]:
        """The scales of least squares, and how much of each group's squares they explain."""
        levels = _LEVEL_OF.take(half_steps(deviation), mode="clip")
        overlap = np.einsum("ij,ij->i", groups, levels)
        scales = overlap / np.einsum("ij,ij->i", levels, levels)
        return scales, overlap * scales

    scales, gains = map(np.array, zip(*map(fit, _INT4_DEVIATIONS), strict=True))
    best = scales[gains.argmax(axis=0), np.arange(len(groups))]
    best = _bf16_at_least(best * np.float32(1 - 2**-8))  # to about the nearest
    return _NEAREST_LEVEL.take(half_steps((deviations / best)[:, None]), mode="clip"), best


def as_bf16(x: Floats) -> Bytes:
    """Finite values, rounded to the nearest bfloat16 and from a tie to the even one."""
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)


@functools.cache
def _hadamard(size: int) -> Floats:
    return functools.reduce(np.kron, [np.array([[0.5, 0.5], [0.5, -0.5]], np.float32)] * (size.bit_length() - 1))


def _bf16_at_least(x: Floats) -> Floats:
    """Rounded up, so that the bound holds under the scale that is stored; and never zero."""
    return ((np.maximum(x, np.float32(1e-20)).view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)


def _bf16_words(x: Floats) -> Bytes:
    """The last axis as bfloat16, with each value of its first half beside the same one of its second."""
    pairs = x.reshape(*x.shape[:-1], 2, -1).swapaxes(-1, -2)
    return as_bf16(pairs.reshape(x.shape))
