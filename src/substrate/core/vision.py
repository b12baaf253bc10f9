"""Requests for an image's boxes, masks and depth. Coordinates are pixels of the image as a viewer shows it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from substrate.core.requests import Event, Image, Request

Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True, slots=True)
class Detection:
    label: str
    score: float
    box: Box


@dataclass(frozen=True, slots=True)
class Mask:
    """`counts` are COCO's run lengths: down each column in turn, starting with a run outside the mask."""

    score: float
    box: Box
    size: tuple[int, int]  # height and width
    counts: list[int] = field(repr=False)


@dataclass(frozen=True, slots=True)
class DepthMap:
    size: tuple[int, int]  # height and width
    depth: bytes = field(repr=False)  # little-endian float32, row by row


@dataclass(frozen=True, slots=True)
class Click:
    x: float
    y: float
    inside: bool = True


@dataclass(frozen=True)
class _ImageRequest(Request[Event]):
    image: Image
    camera: str | None = field(default=None, kw_only=True)

    @property
    def camera_or_robot(self) -> str | None:
        return self.camera

    @property
    def images(self) -> list[Image]:
        return [self.image]

    def with_images(self, change: Callable[[Image], Image]) -> Self:
        return replace(self, image=change(self.image))


@dataclass(frozen=True)
class DetectRequest(_ImageRequest[list[Detection]]):
    kind = "detect"
    threshold: float


@dataclass(frozen=True)
class DepthRequest(_ImageRequest[DepthMap]):
    kind = "depth"


@dataclass(frozen=True)
class SegmentRequest(_ImageRequest[list[Mask]]):
    """Asks for one mask for each group of clicks, or for each box; or for all that a grid of clicks finds."""

    kind = "segment"
    clicks: tuple[tuple[Click, ...], ...]  # for each object
    boxes: tuple[Box, ...]
    points_per_side: int  # of that grid; 0 for none
