"""Cuts a square of pixels into the rows that SmolVLM's encoder takes: patch by patch within each block of patches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.models.architectures.idefics3 import Config


class Patches:
    def __init__(self, config: Config) -> None:
        self.side, patch, block = config.vision_config.image_size, config.vision_config.patch_size, config.scale_factor
        blocks = self.side // patch // block
        self.blocks = blocks**2  # each of which becomes one row of the language model's
        raster = np.arange((blocks * block) ** 2).reshape(blocks, block, blocks, block)
        self.places: list[int] = raster.transpose(0, 2, 1, 3).ravel().tolist()
        self._shape = blocks, block, patch, blocks, block, patch * 3

    def of(self, square: NDArray[Any]) -> NDArray[Any]:
        """From [side, side, 3] to [patches, values of a patch]."""
        return square.reshape(self._shape).transpose(0, 3, 1, 4, 2, 5).reshape(len(self.places), -1)
