"""Requests to label texts, the tokens in them, or an image."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from substrate.core.embedding import check_characters
from substrate.core.requests import Image, Request


@dataclass(frozen=True, slots=True)
class ScoredLabel:
    label: str
    score: float


@dataclass(frozen=True, slots=True)
class Entity:
    label: str
    score: float
    start: int  # this and the next count code points
    end: int
    text: str


@dataclass(frozen=True, slots=True)
class Classification:
    """Of one text or image. A model that labels tokens gives `entities` in the place of the first three."""

    label: str | None
    probs: list[float]
    top: list[ScoredLabel]
    num_classes: int
    entities: list[Entity] | None = None


@dataclass(frozen=True)
class ClassifyRequest(Request[list[Classification]]):
    """It has texts or an image. Each event has the results of the next few."""

    kind = "classify"
    inputs: tuple[str, ...] = ()
    image: Image | None = None
    top_k: int = 5
    truncate_to: int | None = None
    keep_end: bool = False
    camera: str | None = None

    @property
    def camera_or_robot(self) -> str | None:
        return self.camera

    @property
    def images(self) -> list[Image]:
        return [self.image] if self.image else []

    def with_images(self, change: Callable[[Image], Image]) -> Self:
        return replace(self, image=self.image and change(self.image))

    def check_size(self, context: int) -> None:
        check_characters(list(map(len, self.inputs)), "input")
