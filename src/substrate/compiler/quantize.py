"""Rounds a matrix into the blocks that kernels/formats.h describes.

Each group of 32 weights is first multiplied by a Hadamard matrix, as each group of activations will be. That leaves
their product as it was, and makes both sides nearly Gaussian, so that no outlier sets a scale.

A scale is then chosen by length, not by the largest value. The kernels add each half of a group (16 products) in 16
bits. If neither side's half is longer than 181, Cauchy-Schwarz keeps that sum within 181² = 32,761, for any input.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from substrate.compiler.formats import GROUP, PANEL

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

MAX_HALF_NORM = 181
_HALF_NORM = MAX_HALF_NORM - 2  # rounding 16 values adds at most 2

# The 16 levels of least squared error for a Gaussian whose deviation is 32.
INT4_LEVELS = np.array([-87, -66, -52, -40, -30, -21, -12, -4, 4, 12, 21, 30, 40, 52, 66, 87], np.float32)
_NEAREST_LEVEL = np.abs(np.arange(-256, 256)[:, None] / 2 + 0.25 - INT4_LEVELS).argmin(axis=1).astype(np.uint8)
# The lengths tried for a group's longer half. The first can never round to more than MAX_HALF_NORM.
_INT4_HALF_NORMS = (120, 128, 136, 144, 152, 161)

_HADAMARD: Floats = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 5)
_HALVES = np.array([[k // 2 % 2 == half for half in (0, 1)] for k in range(GROUP)], np.float32)


def pack_matrix(rows: Floats, bits: int) -> Bytes:
    """[panels, groups, bytes of a block], with both sides padded to whole groups."""
    rows = np.pad(rows, [(0, -size % GROUP) for size in rows.shape])
    panels, groups = rows.shape[0] // PANEL, rows.shape[1] // GROUP
    if bits == 16:
        return _bf16_words(rows.reshape(panels, PANEL, groups, GROUP).transpose(0, 2, 3, 1)).reshape(panels, groups, -1)

    rotated = rows.reshape(-1, GROUP) @ (_HADAMARD / np.float32(GROUP))
    codes, scales = round_to_int8(rotated) if bits == 8 else round_to_int4(rotated)
    codes = codes.reshape(panels, PANEL, groups, GROUP // 4, 4).transpose(0, 2, 3, 1, 4)
    if bits == 4:
        codes = codes[..., : PANEL // 2, :] | codes[..., PANEL // 2 :, :] << np.uint8(4)
    scale_words = _bf16_words(scales.reshape(panels, PANEL, groups).transpose(0, 2, 1))
    return np.concatenate([codes.reshape(panels, groups, -1), scale_words], axis=2)


def pack_panels(rows: Floats, bits: int) -> Bytes:
    """[panels, bytes], for a matrix of few inputs that multiplies floats: no groups, and one scale for each output."""
    panels = np.pad(rows, [(0, -len(rows) % PANEL), (0, 0)]).reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2)
    if bits == 16:
        return _bf16_words(panels).reshape(len(panels), -1)
    scales = _bf16_at_least(np.abs(panels).max(axis=1) / 127)
    codes = np.rint(panels / scales[:, None]).astype(np.int8).reshape(len(panels), -1)
    return np.concatenate([codes.view(np.uint8), _bf16_words(scales)], axis=1)


def round_to_int8(groups: Floats) -> tuple[Bytes, Floats]:
    """Codes, [groups, 32], which are the values plus 128; and scales."""
    scales = _bf16_at_least(np.maximum(_half_norm(groups) / _HALF_NORM, np.abs(groups).max(axis=1) / 127))
    return (np.rint(groups / scales[:, None]) + 128).astype(np.uint8), scales


def round_to_int4(groups: Floats) -> tuple[Bytes, Floats]:
    """Places in INT4_LEVELS, [groups, 32]; and, of several scales, the one that leaves the least error."""
    norm = _half_norm(groups)
    best_codes, best_scales = np.zeros(groups.shape, np.uint8), np.zeros(len(groups), np.float32)
    best_gain = np.full(len(groups), -1, np.float32)
    for target in _INT4_HALF_NORMS:
        half_steps = groups * (2 * target / np.maximum(norm, 1e-30))[:, None] + 256
        codes = _NEAREST_LEVEL.take(half_steps.astype(np.int16), mode="clip")
        levels = INT4_LEVELS.take(codes)
        overlap = np.einsum("ij,ij->i", groups, levels)
        scales = overlap / np.einsum("ij,ij->i", levels, levels)  # least squares
        gain = overlap * scales
        better = (gain > best_gain) & (_half_norm(levels) <= MAX_HALF_NORM)
        best_codes[better], best_scales[better], best_gain[better] = codes[better], scales[better], gain[better]
    return best_codes, best_scales


def as_bf16(x: Floats) -> Bytes:
    """Finite values, rounded to the nearest bfloat16 and from a tie to the even one."""
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)


def _half_norm(groups: Floats) -> Floats:
    squares = np.square(groups) @ _HALVES
    norm: Floats = np.sqrt(np.maximum(squares[:, 0], squares[:, 1]))
    return norm


def _bf16_at_least(x: Floats) -> Floats:
    """Rounded up, so that the bound holds under the scale that is stored; and never zero."""
    return ((np.maximum(x, np.float32(1e-20)).view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)


def _bf16_words(x: Floats) -> Bytes:
    """The last axis, of 16 values, as bfloat16 with values j and j + 8 side by side."""
    pairs = x.reshape(*x.shape[:-1], 2, PANEL // 2).swapaxes(-1, -2)
    return as_bf16(pairs.reshape(x.shape))
