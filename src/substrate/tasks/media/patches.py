"""Cuts pixels into the rows that an encoder of images takes: patch by patch within each square of patches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.models.architectures.idefics3 import VisionConfig


def in_squares(pixels: NDArray[Any], patch: int, square: int) -> NDArray[Any]:
    """From [height, width, 3] to [patches, values of a patch]."""
    cut = pixels.reshape(len(pixels) // (square * patch), square, patch, -1, square, patch * 3)
    return cut.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 3 * patch**2)


def places_in_squares(columns: int, rows: int, square: int) -> list[int]:
    """Each patch's place in raster order, in an image of so many squares."""
    raster = np.arange(columns * rows * square**2).reshape(rows, square, columns, square)
    return list(map(int, raster.transpose(0, 2, 1, 3).flat))


class Patches:
    """Of SigLIP's square images. A `square` of patches becomes one row."""

    def __init__(self, config: VisionConfig, square: int) -> None:
        self.side, self.patch = config.image_size, config.patch_size
        self.square, squares = square, self.side // self.patch // square
        self.blocks = squares**2  # each of which becomes one row of the language model's
        self.places = places_in_squares(squares, squares, self.square)

    def of(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return in_squares(pixels, self.patch, self.square)
