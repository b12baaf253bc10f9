"""An image in a request's body: a file, or a camera's pixels as they are."""

from typing import Annotated

import msgspec
from msgspec import Meta

from substrate.core.requests import Image
from substrate.tasks.media.pictures import file_of_pixels

CameraName = Annotated[str, Meta(max_length=200)]


class RawImage(msgspec.Struct):
    shape: Annotated[tuple[int, ...], Meta(max_length=8)]
    data: bytes  # uint8, or with no shape a file; in JSON, as base64


def image_of(given: str | RawImage) -> Image:
    if isinstance(given, str):
        return Image(given)
    return Image(file_of_pixels(given.shape, given.data) if given.shape else given.data)
