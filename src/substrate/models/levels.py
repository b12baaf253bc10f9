"""How a checkpoint's image processor turns bytes into its encoder's input."""

from typing import Annotated, Literal

import msgspec

from substrate.graph.layers import pixels
from substrate.graph.ops import Tensor
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Positive

Level = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class Levels(msgspec.Struct, frozen=True):
    image_mean: tuple[Level, Level, Level] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    rescale_factor: Positive = 1 / 255
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True


def standard_pixels(checkpoint: Checkpoint, count: int) -> Tensor:
    """Rows of so many."""
    levels = checkpoint.read_preprocessor("image_processor", Levels)
    means, deviations = ([x / levels.rescale_factor for x in each] for each in (levels.image_mean, levels.image_std))
    return pixels(count, means, deviations)
