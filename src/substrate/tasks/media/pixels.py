"""The inputs of a converted vision model: a picture's bytes at the model's size, and how to standardise them."""

from typing import Annotated

import msgspec
import numpy as np
from PIL import Image

from substrate.backends.arrays import as_tensor
from substrate.core.tensors import Tensor, TensorSpec
from substrate.tasks.media.pictures import Picture

Side = Annotated[int, msgspec.Meta(ge=32, le=4096)]
Deviation = Annotated[float, msgspec.Meta(gt=0)]


class PixelSettings(msgspec.Struct, kw_only=True):
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: tuple[Deviation, Deviation, Deviation] = (0.229, 0.224, 0.225)
    do_normalize: bool = True
    resample: Image.Resampling = Image.Resampling.BILINEAR

    async def inputs(self, picture: Picture, size: tuple[int, int]) -> list[Tensor]:
        means, deviations = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        return [
            as_tensor("pixels", (await picture.resized(size, self.resample))[None]),
            as_tensor("means", np.array(means, np.float32)),
            as_tensor("deviations", np.array(deviations, np.float32)),
        ]


def pixel_specs(width: int, height: int) -> list[TensorSpec]:
    statistics = [TensorSpec(name, "FP32", (3,)) for name in ("means", "deviations")]
    return [TensorSpec("pixels", "UINT8", (1, height, width, 3)), *statistics]
