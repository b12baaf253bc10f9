"""An estimator of depth in the front end, which brings the model's map to the image's size as transformers does."""

import math
from typing import Any

from numpy.typing import NDArray

from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.core.vision import DepthMap, DepthRequest
from substrate.tasks.media.interpolation import interpolate
from substrate.tasks.media.pictures import Picture
from substrate.tasks.resources import in_background
from substrate.tasks.vision.model import ImageOutputs, OnnxImageModel, misshapen

MAX_PIXELS = 2**24  # whose map takes 64 MiB


class DepthEstimator(OnnxImageModel):
    kind = "depth"
    outputs = ("predicted_depth",)
    answer_bytes = 12  # the map, and its copies on the way out

    async def open(self, request: DepthRequest) -> Picture:
        if math.prod((picture := await super().open(request)).size) > MAX_PIXELS:
            message = "the image has {} × {} pixels; the limit for depth is {:,}".format(*picture.size, MAX_PIXELS)
            raise RequestError(message, code="invalid_image", param="image")
        return picture

    async def read(self, request: DepthRequest, result: ImageOutputs, usage: Usage) -> DepthMap:
        (depth,) = result.outputs
        if depth.ndim < 2 or math.prod(depth.shape[:-2]) != 1 or not depth.size:
            raise misshapen(result, "[1, height, width]")
        return await in_background(_resized, depth.reshape(depth.shape[-2:]), *result.size)


def _resized(depth: NDArray[Any], width: int, height: int) -> DepthMap:
    return DepthMap((height, width), interpolate(depth, width, height, "bicubic").tobytes())
