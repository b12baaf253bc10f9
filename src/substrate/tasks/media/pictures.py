"""Reads an image file as a viewer shows it: upright, in RGB, and on white."""

import base64
import binascii
import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from substrate.core.errors import RequestError, SubstrateError
from substrate.tasks.media.resources import Lease

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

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
            lease = Lease(8 * width * height if image.format == "PNG" else 0)  # its EXIF data may follow its pixels
            on_its_side = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            self.size = (height, width) if on_its_side else (width, height)  # Pillow has already turned a TIFF's
            del lease

    def decode(self) -> Image.Image:
        lease = Lease(8 * self.size[0] * self.size[1])
        with self._opened() as image:
            ImageOps.exif_transpose(image, in_place=True)
            shown = _in_rgb(image)
        del lease
        return shown

    def _from_base64(self, text: str) -> bytes:
        if text[:5].lower() == "data:":
            header, _, text = text.partition(",")
            if not header.lower().endswith(";base64"):
                raise self._refusal("is a data: URL that is not in base64")
        try:
            return base64.b64decode("".join(text.split()) + "==", altchars=b"-_")
        except (binascii.Error, ValueError):
            raise self._refusal("is neither a data: URL nor base64") from None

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


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, not scale them
        return Image.fromarray((np.clip(np.asarray(image), 0, 65535) >> 8).astype(np.uint8)).convert("RGB")
    if image.mode == "F":
        return image.point(lambda level: level * 255).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # a viewer ignores a profile that it cannot use
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
