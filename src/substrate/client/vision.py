"""What `detect`, `segment` and `depth` return, and a way to look at it. Only looking needs NumPy or Pillow."""

import colorsys
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from substrate.client.media import Media, image_file
from substrate.core import vision
from substrate.core.vision import Detection


@dataclass(frozen=True, slots=True)
class Mask(vision.Mask):
    """The pixels of one object, as the run lengths in `counts`."""

    @property
    def area(self) -> int:
        return sum(self.counts[1::2])

    @property
    def array(self) -> Any:
        """A NumPy array of booleans, [height, width]."""
        import numpy

        return numpy.frombuffer(_columns(self, b"\1"), bool).reshape(self.size[::-1]).T.copy()


@dataclass(frozen=True, slots=True)
class DepthMap(vision.DepthMap):
    """The model's value for each pixel, as the bytes in `depth`."""

    @property
    def array(self) -> Any:
        """A NumPy array of float32, [height, width]."""
        import numpy

        return numpy.frombuffer(self.depth, "<f4").reshape(self.size).copy()


def draw(image: Media, results: Iterable[Detection | Mask]) -> Any:
    """A Pillow image of `image`, upright, with masks tinted, and boxes outlined and named."""
    from PIL import Image, ImageDraw, ImageFont, ImageOps

    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(image_file(image, "image")))).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown).convert("RGB")
    pen, line = ImageDraw.Draw(picture), max(round(max(picture.size) / 300), 1)
    font = ImageFont.load_default(max(7 * line, 11))
    # Large masks first, so that they hide nothing.
    for index, result in enumerate(sorted(results, key=lambda each: -each.area if isinstance(each, Mask) else 1)):
        colour = tuple(round(255 * level) for level in colorsys.hsv_to_rgb((0.55 + index * 0.618) % 1, 0.8, 1))
        if isinstance(result, Mask):
            if result.size[::-1] != picture.size:
                raise ValueError(f"a mask is for an image of {result.size[::-1]} pixels, and this has {picture.size}")
            cover = Image.frombytes("L", result.size, _columns(result, b"\x90")).transpose(Image.Transpose.TRANSPOSE)
            picture.paste(colour, mask=cover)
        else:
            corner, caption = (result.box[0] + line, result.box[1] + line), f"{result.label} {result.score:.2f}"
            pen.rectangle(result.box, outline=colour, width=line)
            pen.text(corner, caption, "black", font, stroke_width=line, stroke_fill=colour)
    return picture


def _columns(mask: Mask, inside: bytes) -> bytes:
    return b"".join((inside if index % 2 else b"\0") * count for index, count in enumerate(mask.counts))
