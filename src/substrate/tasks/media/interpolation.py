"""Resizes floats as PyTorch's `interpolate` does: with no antialiasing, and with the corners not aligned."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Mode = Literal["bilinear", "bicubic"]

_CUBIC = -0.75  # Keys' parameter, which is -0.5 in Pillow
_BAND_VALUES = 2**16  # that are worked out at a time, so that they stay in the processor's cache


def interpolate(array: NDArray[Any], width: int, height: int, mode: Mode) -> NDArray[np.float32]:
    """Along its first two axes. The one that shrinks most goes first, so nothing between is larger than both ends."""
    if height * array.shape[1] < width * len(array):
        return _along_rows(_along_rows(array, height, mode).swapaxes(0, 1), width, mode).swapaxes(0, 1)
    return _along_rows(_along_rows(array.swapaxes(0, 1), width, mode).swapaxes(0, 1), height, mode)


def _along_rows(array: NDArray[Any], count: int, mode: Mode) -> NDArray[np.float32]:
    array, result = np.ascontiguousarray(array), np.zeros((count, *array.shape[1:]), np.float32)
    taps, band = np.arange(-1, 3) if mode == "bicubic" else np.arange(2), max(_BAND_VALUES // array[0].size, 1)
    for start in range(0, count, band):
        places = (np.arange(start, min(start + band, count)) + 0.5) * len(array) / count - 0.5
        for rows in np.floor(places).astype(int) + taps[:, None]:
            weights = _weights(abs(places - rows), mode).astype(np.float32).reshape(-1, *[1] * (array.ndim - 1))
            result[start : start + band] += array.take(rows, axis=0, mode="clip") * weights
    return result


def _weights(x: NDArray[np.float64], mode: Mode) -> NDArray[np.float64]:
    """By the distance from each place."""
    if mode == "bilinear":
        return 1 - x
    return np.where(x <= 1, ((_CUBIC + 2) * x - _CUBIC - 3) * x * x + 1, _CUBIC * (((x - 5) * x + 8) * x - 4))
