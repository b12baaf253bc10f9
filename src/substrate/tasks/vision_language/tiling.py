"""Cuts a picture into square tiles as SmolVLM's processor does, and spells out the tokens that stand for them."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from substrate.core.errors import SetupError
from substrate.models.architectures.idefics3 import Config
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.job import ImageTile
from substrate.tasks.media.patches import Patches
from substrate.tasks.media.pictures import Picture
from substrate.tasks.resources import in_background
from substrate.tasks.vision_language.formats import ImageFormat, Size

MARK = "<image>"  # in a rendered conversation, an image; once spelled out, one row of a tile
_BORDER = "<fake_token_around_image>"


class _Edge(msgspec.Struct):
    longest_edge: Annotated[int, msgspec.Meta(ge=1, le=4096)]


class _Settings(msgspec.Struct):
    size: _Edge
    max_image_size: _Edge
    resample: Image.Resampling = Image.Resampling.LANCZOS
    do_image_splitting: bool = True
    do_resize: Literal[True] = True


class Tiling(ImageFormat):
    mark = MARK

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.read_as("config.json", Config)
        self._settings = checkpoint.read_preprocessor("image_processor", _Settings)
        self._patches = patches = Patches(config.vision_config, config.scale_factor)
        self._side, self.places = patches.side, patches.places
        if self._settings.max_image_size.longest_edge != self._side:
            raise SetupError(f"{checkpoint}: the processor's max_image_size is not the encoder's image_size")
        self.token, self.rows = config.image_token_id, patches.blocks
        self.patch, self.square = patches.patch, patches.square

    def grid(self, size: Size, is_detailed: bool) -> Size:
        """The tiles that come before the one of the whole picture; (0, 0) for none."""
        width, height = self._enlarged(size)
        longer = math.ceil(max(width, height) / self._side)
        if not (is_detailed and self._settings.do_image_splitting) or longer == 1:
            return 0, 0
        reach, aspect = longer * self._side, width / height
        shorter = max(math.ceil(int(reach / aspect if width >= height else reach * aspect) / self._side), 1)
        return (longer, shorter) if width >= height else (shorter, longer)

    def spell(self, grid: Size) -> str:
        tile, (columns, rows) = MARK * self.rows, grid
        lines = ["".join(f"{_BORDER}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) for y in range(rows)]
        return "\n".join([*lines, *([""] if lines else []), f"{_BORDER}<global-img>{tile}{_BORDER}"])

    def tiles(self, grid: Size) -> list[tuple[int, int]]:
        return [(self.rows, len(self.places))] * (math.prod(grid) + 1)

    async def fill(self, tiles: Sequence[ImageTile], picture: Picture, grid: Size) -> None:
        for tile, patches in zip(tiles, await self.tiles_of(picture, grid), strict=True):
            tile.patches = patches

    async def tiles_of(self, picture: Picture, grid: Size) -> list[NDArray[np.uint8]]:
        if not picture.bulky:
            return await in_background(lambda: self.cut(picture.decode(), grid))
        pixels = await picture.resized(self._enlarged(picture.size), self._settings.resample)
        return await in_background(lambda: self._cut(Image.fromarray(pixels), grid))

    def cut(self, image: Image.Image, grid: Size) -> list[NDArray[np.uint8]]:
        """Each tile is [patches, bytes of a patch]."""
        return self._cut(image.resize(self._enlarged(image.size), self._settings.resample), grid)

    def _cut(self, image: Image.Image, grid: Size) -> list[NDArray[np.uint8]]:
        side, resample, (columns, rows) = self._side, self._settings.resample, grid
        if rows:
            image = image.resize((columns * side, rows * side), resample)
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        tiles = [*(image.crop((x, y, x + side, y + side)) for x, y in corners), image.resize((side, side), resample)]
        return [self._patches.of(np.asarray(tile)) for tile in tiles]

    def _enlarged(self, size: Size) -> Size:
        """Every picture, large or small, is first brought to one length, with its other side even."""
        longer, aspect = self._settings.size.longest_edge, size[0] / size[1]
        shorter = int(longer / aspect if aspect >= 1 else longer * aspect)
        shorter = max(shorter + shorter % 2, 1)
        return (longer, shorter) if aspect >= 1 else (shorter, longer)
