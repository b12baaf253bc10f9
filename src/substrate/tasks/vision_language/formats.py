"""How each family of models is shown an image: at what size, in which rows, and with which tokens around them.

All but SmolVLM's, which is in tiling.py, take an image whole.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Tokenizer

from substrate.core.errors import SetupError
from substrate.graph.ops import AXES, HEIGHT, WIDTH
from substrate.models.architectures import gemma3, gemma4, qwen3_vl
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Token
from substrate.tasks.generate.job import ImageTile
from substrate.tasks.media.patches import in_squares, places_in_squares
from substrate.tasks.media.pictures import Picture
from substrate.tasks.resources import in_background

Size = tuple[int, int]  # width and height; or columns and rows
Coordinates = NDArray[np.int32]  # as a span has them
Pixels = Annotated[int, Meta(ge=1)]


class ImageFormat:
    """By default an image is one tile. Its grid counts the squares of patches, which each become one of its rows."""

    mark: str  # in a rendered conversation, an image
    token: int  # of each of its rows, once it is spelt out
    patch: int
    square: int
    resample = Image.Resampling.BICUBIC
    frames = 1
    stand_in: int | None = None  # for that token, in what the model reads
    places: Sequence[int] = ()  # the encoder's tokens, if it takes one size. Otherwise it takes coordinates.

    def grid(self, size: Size, is_detailed: bool) -> Size:
        raise NotImplementedError

    def spell(self, grid: Size) -> str:
        raise NotImplementedError

    def tiles(self, grid: Size) -> list[tuple[int, int]]:
        """The rows and the patches of each."""
        return [(math.prod(grid), math.prod(grid) * self.square**2)]

    def bytes_of(self, patches: int) -> int:
        return 3 * self.frames * self.patch**2 * patches

    async def fill(self, tiles: Sequence[ImageTile], picture: Picture, grid: Size) -> None:
        """Gives them their patches."""
        side, (tile,) = self.square * self.patch, tiles
        pixels = await picture.resized((grid[0] * side, grid[1] * side), self.resample)
        tile.patches = await in_background(lambda: np.tile(in_squares(pixels, self.patch, self.square), self.frames))
        if not self.places:
            places = np.array(places_in_squares(*grid, self.square))
            tile.coordinates = np.zeros((len(places), len(AXES) + 1), np.int32)
            tile.coordinates[:, [HEIGHT, WIDTH]] = (np.divmod(places, grid[0] * self.square) - np.arange(len(places))).T

    def coordinates(self, length: int, images: Sequence[tuple[int, Size]]) -> Coordinates | None:
        """Of a prompt's rows, from where each image begins and its grid."""
        return None


class _Edges(msgspec.Struct):
    shortest_edge: Pixels = 56 * 56  # which are areas, for all their names
    longest_edge: Pixels = 28 * 28 * 1280


class _QwenSettings(msgspec.Struct):
    size: _Edges | None = None
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_resize: Literal[True] = True


class _QwenConfig(msgspec.Struct):
    vision_config: qwen3_vl.VisionConfig
    image_token_id: Token


class QwenFormat(ImageFormat):
    """An image keeps about its own size, within limits."""

    _LOW_ROWS = 128

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        config = checkpoint.read_as("config.json", _QwenConfig)
        settings, vision = checkpoint.read_preprocessor("image_processor", _QwenSettings), config.vision_config
        self.patch, self.square, self.frames = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
        self.token, self.resample, edges = config.image_token_id, settings.resample, settings.size or _Edges()
        self.mark, area = _spelling(checkpoint, tokenizer, self.token), (self.patch * self.square) ** 2
        self._most = min(max((settings.max_pixels or edges.longest_edge) / area, 1), qwen3_vl.MOST_ROWS)
        self._least = (settings.min_pixels or edges.shortest_edge) / area

    def grid(self, size: Size, is_detailed: bool) -> Size:
        most = self._most if is_detailed else min(self._most, self._LOW_ROWS)
        sides = np.array(size) / (self.patch * self.square)
        if (grid := np.rint(sides)).prod() > most:
            grid = np.floor(sides / math.sqrt(sides.prod() / most))
        elif grid.prod() < (least := min(self._least, most)):
            grid = np.ceil(sides * math.sqrt(least / sides.prod()))
        return _within(grid, qwen3_vl.MOST_ROWS)

    def spell(self, grid: Size) -> str:
        return self.mark * math.prod(grid)

    def coordinates(self, length: int, images: Sequence[tuple[int, Size]]) -> Coordinates:
        """An image takes as many positions as its longer side has rows."""
        offsets = np.zeros((length, len(AXES) + 1), np.int32)
        for start, (columns, rows) in images:
            index, own = np.arange(count := columns * rows), offsets[start : start + columns * rows]
            own[:, : len(AXES)] -= index[:, None]
            own[:, [HEIGHT, WIDTH]] += np.stack(np.divmod(index, columns), axis=1)
            offsets[start + count :, : len(AXES)] -= count - max(columns, rows)
        return offsets


class _GemmaFormat(ImageFormat):
    _edges: tuple[str, str]

    def spell(self, grid: Size) -> str:
        return self._edges[0] + self._row * math.prod(grid) + self._edges[1]

    def coordinates(self, length: int, images: Sequence[tuple[int, Size]]) -> Coordinates | None:
        if not self._sees_ahead:
            return None
        offsets = np.zeros((length, len(AXES) + 1), np.int32)
        for start, grid in images:
            offsets[start : start + math.prod(grid), -1] = np.arange(math.prod(grid))[::-1]
        return offsets

    def _spelt_with(self, spellings: Sequence[str], around: str, sees_ahead: bool) -> None:
        opening, self._row, closing = spellings
        self._edges, self._sees_ahead = (around + opening, closing + around), sees_ahead


class _Gemma3Settings(msgspec.Struct):
    resample: Image.Resampling = Image.Resampling.BILINEAR
    do_resize: Literal[True] = True
    do_pan_and_scan: Literal[False] | None = None


class Gemma3Format(_GemmaFormat):
    """Every image is squeezed into one square."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        config = checkpoint.read_as("config.json", gemma3.Config)
        self.resample = checkpoint.read_preprocessor("image_processor", _Gemma3Settings).resample
        self.token, self.patch, self.square = config.image_token_index, config.vision_config.patch_size, config.square
        spellings = [
            _spelling(checkpoint, tokenizer, x) for x in (config.boi_token_index, self.token, config.eoi_token_index)
        ]
        self._spelt_with(spellings, "\n\n", sees_ahead=True)
        self.mark, self._side = spellings[0], math.isqrt(config.mm_tokens_per_image)
        self.places = places_in_squares(self._side, self._side, self.square)

    def grid(self, size: Size, is_detailed: bool) -> Size:
        return self._side, self._side


class Gemma4Format(_GemmaFormat):
    """Every image keeps its shape, and is brought to about the same number of rows."""

    _LOW_ROWS = 70

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        config = checkpoint.read_as("config.json", gemma4.Config)
        assert config.vision_config
        self._most = checkpoint.read_preprocessor("image_processor", gemma4.Processing).max_soft_tokens
        self.patch, self.square = config.vision_config.patch_size, config.vision_config.pooling_kernel_size
        self.token, self.stand_in = config.image_token_id, config.text_config.pad_token_id or 0
        spellings = [
            _spelling(checkpoint, tokenizer, x) for x in (config.boi_token_id, self.token, config.eoi_token_id)
        ]
        self._spelt_with(spellings, "", bool(config.text_config.use_bidirectional_attention))
        self.mark = spellings[1]

    def grid(self, size: Size, is_detailed: bool) -> Size:
        most, side = self._most if is_detailed else self._LOW_ROWS, self.patch * self.square
        return _within(np.floor(math.sqrt(most * side**2 / math.prod(size)) * np.array(size) / side), most)


def _within(grid: NDArray[np.float64], most: int) -> Size:
    """A sliver still gets one row or column."""
    columns, rows = (max(int(side), 1) for side in grid)
    return (min(columns, most // rows), rows) if columns > rows else (columns, min(rows, most // columns))


def _spelling(checkpoint: Checkpoint, tokenizer: Tokenizer, token: int) -> str:
    if not (added := tokenizer.get_added_tokens_decoder().get(token)):
        raise SetupError(
            f"{checkpoint}: config.json names {token} for images, and the tokenizer has no such added token"
        )
    return str(added.content)
