"""Reads an image file as a viewer shows it: upright, in RGB, and on white."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from substrate.core.errors import RequestError, SubstrateError

MAX_PIXELS = 80_000_000
_BULKY_PIXELS = 9_000_000  # more than a 4K frame; decoding takes 8 bytes for each
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")  # not TIFF, whose library prints what it reads of a bad file
_SLICE = 2**16  # of base64; decoding holds the interpreter's lock, and the event loop gets it between two slices

# By EXIF orientation. From 5 on, the picture is stored on its side.
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns of what is wrong with a file, and may quote it.
warnings.filterwarnings("ignore", module=r"PIL\.")


class Picture:
    """Making one reads the file's header alone. `name` is what an error calls it."""

    def __init__(self, source: str | bytes, name: str, param: str) -> None:
        self._name, self._param = name, param
        self.file = source if isinstance(source, bytes) else self._from_base64(source)
        with self._opened() as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise self._refusal(f"has {width} × {height} pixels; the limit is {MAX_PIXELS:,}")
            self._orientation = _orientation(image)
        self.size = (height, width) if self._orientation >= 5 else (width, height)
        self.bulky = width * height > _BULKY_PIXELS

    def decode(self) -> Image.Image:
        with self._opened() as image:
            shown = _in_rgb(image)
            image.close()
        return shown if self._orientation == 1 else shown.transpose(_UPRIGHTING[self._orientation])

    def _from_base64(self, text: str) -> bytes:
        start = text.find(",") + 1 if text[:5].lower() == "data:" else None
        if start is not None and not text[:start].lower().endswith(";base64,"):
            raise self._refusal("is a data: URL that is not in base64")
        file, rest = io.BytesIO(), ""
        try:
            for at in range(start or 0, len(text), _SLICE):
                rest += "".join(text[at : at + _SLICE].split())
                whole = len(rest) // 4 * 4
                file.write(base64.urlsafe_b64decode(rest[:whole]))
                rest = rest[whole:]
            file.write(base64.urlsafe_b64decode(rest + "=="))
        except ValueError:
            raise self._refusal("is neither a data: URL nor base64") from None
        return file.getvalue()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            yield Image.open(io.BytesIO(self.file), formats=_FORMATS)
        except Image.DecompressionBombError:
            raise self._refusal(f"has far more than the limit of {MAX_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            raise self._refusal(f"is not an image in one of these formats: {', '.join(_FORMATS)}") from None
        except SubstrateError:
            raise
        except Exception:  # each decoder fails in ways of its own
            raise self._refusal("is damaged or cut short") from None

    def _refusal(self, reason: str) -> RequestError:
        return RequestError(f"{self._name} {reason}", code="invalid_image", param=self._param)


def _orientation(image: Image.Image) -> int:
    """As in a browser, EXIF data is ignored if it is damaged, or if it follows a PNG's pixels."""
    with contextlib.suppress(Exception):
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _UPRIGHTING:
            return int(orientation)
    return 1


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, not scale them
        return Image.fromarray((np.clip(np.asarray(image), 0, 65535) >> 8).astype(np.uint8)).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # a viewer ignores a profile that it cannot use
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
