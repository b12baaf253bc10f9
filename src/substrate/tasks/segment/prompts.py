"""A request's clicks and boxes, as the mask decoder takes them: points on its square, each with a label."""

import itertools
from dataclasses import dataclass

import numpy as np

from substrate.backends.arrays import as_tensor
from substrate.core.errors import RequestError
from substrate.core.tensors import Tensor
from substrate.core.vision import SegmentRequest

PROMPTS_PER_STEP = 4  # more are no faster, and each takes tens of megabytes
_TOP_LEFT, _BOTTOM_RIGHT = 2, 3

_Point = tuple[float, float, int]


@dataclass(frozen=True, slots=True)
class PromptBatch:
    """Those of one step, which all have the same number of points."""

    inputs: list[Tensor]
    count: int
    ambiguous: bool


def read_prompts(request: SegmentRequest, width: int, height: int, side: int) -> list[PromptBatch]:
    steps = []
    for _, alike in itertools.groupby(_points_of(request, width, height), len):
        prompts = np.array(list(alike))
        for first in range(0, len(prompts), PROMPTS_PER_STEP):
            some = prompts[first : first + PROMPTS_PER_STEP]
            points = (some[..., :2] * [side / width, side / height]).astype(np.float32)
            inputs = [as_tensor("points", points), as_tensor("labels", some[..., 2].astype(np.int32))]
            steps.append(PromptBatch(inputs, len(some), ambiguous=some.shape[1] == 1))
    return steps


def _points_of(request: SegmentRequest, width: int, height: int) -> list[list[_Point]]:
    shown = f"the image, which is {width} wide and {height} high as a viewer shows it"
    prompts: list[list[_Point]] = []
    for clicks in request.clicks:
        for click in clicks:
            if not (0 <= click.x <= width and 0 <= click.y <= height):
                raise RequestError(f"the point [{click.x:g}, {click.y:g}] is outside {shown}", param="points")
        prompts.append([(click.x, click.y, click.inside) for click in clicks])
    for index, (left, top, right, bottom) in enumerate(request.boxes):
        if not (left < right and top < bottom):
            raise RequestError(f"box {index} is empty; give it as [left, top, right, bottom]", param="boxes")
        if left >= width or top >= height or right <= 0 or bottom <= 0:
            raise RequestError(f"box {index} is outside {shown}", param="boxes")
        prompts.append(
            [(max(left, 0), max(top, 0), _TOP_LEFT), (min(right, width), min(bottom, height), _BOTTOM_RIGHT)]
        )
    shares = [(index + 0.5) / request.points_per_side for index in range(request.points_per_side)]
    return prompts or [[(x * width, y * height, 1)] for y in shares for x in shares]
