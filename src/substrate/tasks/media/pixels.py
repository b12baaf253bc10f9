"""The inputs of a vision model: a picture at the model's size, as standardised floats or as bytes."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from substrate.backends.arrays import as_tensor
from substrate.core.errors import RequestError
from substrate.core.tensors import Tensor, TensorSpec
from substrate.ipc.parcels import remote
from substrate.models.processors import MAX_SIDE, Framing, ImageProcessor
from substrate.tasks.media.interpolation import interpolate
from substrate.tasks.media.pictures import Picture
from substrate.tasks.resources import in_background, in_worker

Deviation = Annotated[float, msgspec.Meta(gt=0)]


class PixelSettings(msgspec.Struct, kw_only=True):
    """Of a segmenter, whose graph sets the size."""

    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: tuple[Deviation, Deviation, Deviation] = (0.229, 0.224, 0.225)
    do_normalize: bool = True
    resample: Image.Resampling = Image.Resampling.BILINEAR

    async def inputs(self, picture: Picture, size: tuple[int, int]) -> list[Tensor]:
        means, deviations = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        return byte_inputs(await picture.resized(size, self.resample), means, deviations)


def byte_inputs(pixels: NDArray[np.uint8], means: Sequence[float], deviations: Sequence[float]) -> list[Tensor]:
    """For a graph that standardises its own input, on a scale from 0 to 1."""
    return [
        as_tensor("pixels", pixels[None]),
        as_tensor("means", np.array(means, np.float32)),
        as_tensor("deviations", np.array(deviations, np.float32)),
    ]


def pixel_specs(width: int, height: int) -> list[TensorSpec]:
    statistics = [TensorSpec(name, "FP32", (3,)) for name in ("means", "deviations")]
    return [TensorSpec("pixels", "UINT8", (1, height, width, 3)), *statistics]


def framing_of(picture: Picture, processor: ImageProcessor) -> Framing:
    if max((framing := processor.framing(*picture.size)).size) > MAX_SIDE:
        width, height = framing.size
        message = f"the image is too narrow: the model would see it at {width} × {height}, and its limit is {MAX_SIDE}"
        raise RequestError(message, code="invalid_image", param="image")
    return framing


async def pixel_values(picture: Picture, processor: ImageProcessor, framing: Framing) -> NDArray[np.float32]:
    """[3, height, width]"""
    arguments = picture, framing, processor.resample, processor.antialias, *processor.levels
    return await (in_worker if picture.bulky else in_background)(_pixel_values, *arguments)


@remote
def _pixel_values(
    picture: Picture, framing: Framing, resample: int, antialias: bool, means: list[float], deviations: list[float]
) -> NDArray[np.float32]:
    """Padding is 0 after the standardising."""
    image, values = picture.decode(), np.zeros((3, *framing.size[::-1]), np.float32)
    (left, top), (width, height) = framing.corner, np.minimum(framing.resized, framing.size).tolist()
    pixels: NDArray[Any]
    x, y = max(-left, 0), max(-top, 0)
    if not antialias:
        pixels = interpolate(np.asarray(image), width, height, "bilinear")
    elif max(framing.resized) <= MAX_SIDE:
        pixels = np.asarray(image.resize(framing.resized, resample))[y : y + height, x : x + width]
    else:  # a sliver, of which only the crop is enlarged; that rounds a little differently
        scales = np.divide(image.size, framing.resized).tolist() * 2
        box = np.minimum(np.multiply([x, y, x + width, y + height], scales), image.size * 2).tolist()
        pixels = np.asarray(image.resize((width, height), resample, tuple(box)))
    for channel, plane in enumerate(values[:, max(top, 0) :, max(left, 0) :][:, :height, :width]):
        np.subtract(pixels[..., channel], means[channel], out=plane, dtype=np.float32)
        plane *= 1 / deviations[channel]
    return values
