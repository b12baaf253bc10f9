"""Reads an image file as a viewer shows it: upright, in sRGB, and on white."""

import contextlib
import ctypes
import io
import itertools
import logging
import math
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import av
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError, _imaging
from PIL import TiffImagePlugin as Tiff

from substrate.core.errors import RequestError, SubstrateError
from substrate.core.requests import from_base64
from substrate.ipc.parcels import remote
from substrate.tasks.media.colours import UnsupportedImageError, in_srgb
from substrate.tasks.media.heif import Heic, is_heic
from substrate.tasks.resources import in_background, in_worker

MAX_PIXELS = 80_000_000
_BULKY_PIXELS = 13_000_000  # more than a phone's photograph. Decoding takes 8 bytes for each, so a worker does it
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "TIFF")  # that Pillow reads
_FAX_CODINGS = ("tiff_ccitt", "group3", "group4")
_JPEG_END, _JPEG_SCAN = b"\xff\xd9", b"\xff\xda"
_MAX_SCANS = 1000
_RGB = 2  # as TIFF numbers it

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

# Pillow and libtiff report what is wrong with a file, and may quote it. Pillow turns off only libtiff's warnings.
warnings.filterwarnings("ignore", module=r"PIL\.")
logging.getLogger("PIL").setLevel(logging.CRITICAL)
ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


@dataclass(repr=False)
class Picture:
    """Making one reads the file's header alone. `_name` is what an error calls it."""

    _source: str | bytes
    _name: str
    _param: str

    def __post_init__(self) -> None:
        try:
            self.file = self._source = self._source if isinstance(self._source, bytes) else from_base64(self._source)
        except ValueError as error:
            raise self._refusal(str(error)) from None
        with self._reading():
            width, height = (image := _opened(self.file)).size
            if width * height > MAX_PIXELS:
                raise self._refusal(f"has {width} × {height} pixels; the limit is {MAX_PIXELS:,}")
            if (coded := max(_coded_pixels(image), width * height)) > MAX_PIXELS:
                raise self._refusal(f"has tiles of {coded:,} pixels in all; the limit is {MAX_PIXELS:,}")
            self._orientation = _orientation(image)
        self.size = (height, width) if self._orientation >= 5 else (width, height)
        self.bulky = coded > _BULKY_PIXELS

    def decode(self) -> Image.Image:
        with self._reading():
            shown = in_srgb(_decoded(self.file))
        return shown if self._orientation == 1 else shown.transpose(_UPRIGHTING[self._orientation])

    async def resized(self, size: tuple[int, int], resample: Image.Resampling) -> NDArray[np.uint8]:
        return await (in_worker if self.bulky else in_background)(_resized, self, size, int(resample))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Image.DecompressionBombError:
            raise self._refusal(f"has far more than the limit of {MAX_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            raise self._refusal(f"is not an image in one of these formats: {', '.join(_FORMATS)}, HEIC") from None
        except UnsupportedImageError as error:
            raise self._refusal(str(error)) from None
        except SubstrateError:
            raise
        except Exception:  # each decoder fails in ways of its own
            raise self._refusal("is damaged or cut short") from None

    def _refusal(self, reason: str) -> RequestError:
        return RequestError(f"{self._name} {reason}", code="invalid_image", param=self._param)


def file_of_pixels(shape: Sequence[int], data: bytes) -> bytes:
    """RGB bytes behind the header of an uncompressed TIFF, so that they travel and are read as any file is."""
    if len(shape) != 3 or 3 not in (shape[0], shape[2]) or min(shape) < 1:
        message = f"the image has the shape {list(shape)}; it must be RGB, as [height, width, 3] or [3, height, width]"
        raise RequestError(message, code="invalid_image", param="image")
    if len(data) != (needed := math.prod(shape)):
        message = f"the image has {len(data):,} bytes, and uint8 of the shape {list(shape)} needs {needed:,}"
        raise RequestError(message, code="invalid_image", param="image")
    (height, width), planes = (shape[:2], 1) if shape[2] == 3 else (shape[1:], 3)
    tags = Tiff.ImageFileDirectory_v2()
    tags[Tiff.IMAGEWIDTH], tags[Tiff.IMAGELENGTH], tags[Tiff.ROWSPERSTRIP] = width, height, height
    tags[Tiff.SAMPLESPERPIXEL], tags[Tiff.BITSPERSAMPLE], tags[Tiff.PHOTOMETRIC_INTERPRETATION] = 3, (8, 8, 8), _RGB
    tags[Tiff.PLANAR_CONFIGURATION] = 1 if planes == 1 else 2
    tags[Tiff.STRIPOFFSETS] = tuple(range(0, needed, needed // planes))  # Pillow adds the header's length to each
    tags[Tiff.STRIPBYTECOUNTS] = (needed // planes,) * planes
    tags.save(header := io.BytesIO())
    return header.getvalue() + data


@remote
def _resized(picture: Picture, size: tuple[int, int], resample: int) -> NDArray[np.uint8]:
    return np.asarray(picture.decode().resize(size, resample))


def _opened(file: bytes) -> Image.Image | Heic:
    """Of several pages, frames or views, the first."""
    if is_heic(file):
        return Heic(file)
    image = Image.open(io.BytesIO(file), formats=_FORMATS)
    if isinstance(image, Tiff.TiffImageFile) and image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1:
        raise UnsupportedImageError("begins with a thumbnail, as a camera's raw file does; send the developed picture")
    return image


def _coded_pixels(image: Image.Image | Heic) -> int:
    """Tiles may reach far past the edges of their image."""
    if isinstance(image, Heic):
        return image.coded_pixels
    if isinstance(image, Tiff.TiffImageFile) and Tiff.TILEWIDTH in (tags := image.tag_v2):
        sides = (Tiff.IMAGEWIDTH, Tiff.TILEWIDTH), (Tiff.IMAGELENGTH, Tiff.TILELENGTH)
        width, height = (-(-int(tags[whole]) // int(tags[tile])) * int(tags[tile]) for whole, tile in sides)
        return width * height
    return 0


def _orientation(image: Image.Image | Heic) -> int:
    """As in a browser, EXIF data is ignored if it is damaged, or if it follows a PNG's pixels."""
    if isinstance(image, Heic | Tiff.TiffImageFile):  # their readers turn them
        return 1
    with contextlib.suppress(Exception):
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _UPRIGHTING:
            return int(orientation)
    return 1


def _decoded(file: bytes) -> Image.Image:
    if isinstance(image := _opened(file), Heic):
        return image.decode()
    if image.format in ("JPEG", "MPO"):
        return _decoded_jpeg(file)
    if isinstance(image, Tiff.TiffImageFile):
        _check_strips(image, file)
        image.decodermaxblock = len(file)  # or Pillow copies a long row again for each 64 KiB of it
    image.load()
    return image


def _check_strips(image: Tiff.TiffImageFile, file: bytes) -> None:
    """Pillow leaves rows black that have no strip, and libtiff leaves those unwritten that a fax's strip lacks."""
    width, height = image.size
    boxes = (tile.extents for tile in image.tile if tile.extents)
    if sum((right - left) * (bottom - top) for left, top, right, bottom in boxes) < width * height:
        raise ValueError
    if image.info["compression"] in _FAX_CODINGS and Tiff.TILEWIDTH not in image.tag_v2:  # FFmpeg reads no tiles
        decoder = av.CodecContext.create("tiff", "r")
        decoder.options, decoder.thread_count = {"err_detect": "explode", "max_pixels": str(2 * MAX_PIXELS)}, 1
        decoder.decode(av.Packet(file))


def _decoded_jpeg(file: bytes) -> Image.Image:
    """A file may lack its end marker, but no pixels.

    libjpeg fails without the marker, and with it fills in what is missing as mid-grey. So a file that fails or ends in
    that grey is read twice more, with different bytes after its data. Those change the pixels only if some are missing.
    """
    image, end = Image.open(stream := io.BytesIO(file), formats=["JPEG"]), len(file)
    first_scan, components = file.rfind(_JPEG_SCAN, 0, stream.tell()), len(image.getbands())
    with contextlib.suppress(OSError):
        if set(image.crop((image.width - 1, image.height - 1, *image.size)).tobytes()) - {127, 128}:
            return image
        end = file.find(_JPEG_END, first_scan) % (len(file) + 1)
    data = file[:end].rstrip(b"\xff")
    if end == len(file) and _coefficients(data, first_scan) < 64 * components:
        raise ValueError
    # If the data ends where a restart marker is due, bytes are read only after that marker.
    places = [data.rfind(bytes([0xFF, 0xD0 + number]), first_scan) for number in range(8)]
    restart = bytes([0xFF, 0xD0 + (places.index(max(places)) + 1) % 8 * (max(places) > 0)])
    image, other = (
        Image.open(io.BytesIO(data + filler + restart + filler + _JPEG_END), formats=["JPEG"])
        for filler in (b"\0" * 64, b"\xb6\x6d\xdb\x9a" * 16)
    )
    if image.tobytes() != other.tobytes():
        raise ValueError
    return image


def _coefficients(jpeg: bytes, first_scan: int) -> int:
    """How many of a block's coefficients, in all components, the scans bring to their last bit."""
    count = 0
    for scan in itertools.islice(re.compile(_JPEG_SCAN).finditer(jpeg, first_scan), _MAX_SCANS):
        components = jpeg[scan.end() + 2]
        first, last, bits = struct.unpack_from("3B", jpeg, scan.end() + 3 + 2 * components)
        count += 0 if bits & 15 else components * (last - first + 1)
    return count
