"""From a decoded image of any depth, colour space and transparency to 8 bits of sRGB, on white."""

import contextlib
import io
import struct

import numpy as np
from PIL import Image, ImageCms, TiffImagePlugin

_SWATCHES = Image.fromarray(np.mgrid[:256:51, :256:51, :256:51].reshape(3, 1, -1).transpose(1, 2, 0).astype(np.uint8))
# By their code points in ITU-T H.273. Red, green and blue of BT.2020 and of Display P3, as XYZ under D50:
_PRIMARIES = {
    9: ((0.6735, 0.2790, -0.0019), (0.1657, 0.6753, 0.0300), (0.1250, 0.0456, 0.7969)),
    12: ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)),
}
_PQ, _HLG = 16, 18


class UnsupportedImageError(Exception):
    """A whole file that cannot be shown. The message follows the image's name in a sentence, and quotes nothing."""


def in_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    mode, alpha = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB", None
    if image.has_transparency_data:
        alpha = (image := image.convert("RGBA")).getchannel("A")
    image = image if image.mode == mode else image.convert(mode)
    transform = _transform(profile, mode) if isinstance(profile, bytes) else None
    shown = transform.apply(image) if transform else image.convert("RGB")
    return Image.composite(shown, Image.new("RGB", shown.size, "white"), alpha) if alpha else shown


def with_code_points(image: Image.Image, primaries: int, curve: int) -> Image.Image:
    """An RGB image whose colours are named as a video's are, with an ICC profile that says the same."""
    if curve in (_PQ, _HLG):
        image = image.point(_levels_of_hdr(curve) * 3)
    if primaries in _PRIMARIES:
        profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
        for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _PRIMARIES[primaries], strict=True):
            (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
            struct.pack_into(">3i", profile, start + 8, *(round(each * 2**16) for each in xyz))
        image.info["icc_profile"] = bytes(profile)
    return image


def _levels_of_hdr(curve: int) -> list[int]:
    """The sRGB level for each of BT.2100's. BT.2408's reference white becomes white, and so do highlights."""
    signal = np.arange(256) / 255
    if curve == _PQ:
        root = signal ** (32 / 2523)
        light = 10_000 / 203 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.559911) / 0.178833) + 0.284669) / 12)
        light = (scene / scene[191]) ** 1.2
    levels = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return [round(255 * level) for level in levels.clip(0, 1)]


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep grey, and not scale it."""
    levels, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        grey = (levels >> (tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0] - 8)).astype(np.uint8)
    elif image.mode == "F" and 0 <= levels.min() <= levels.max() <= 1:
        grey = (levels * 255 + 0.5).astype(np.uint8)
    else:
        raise UnsupportedImageError("has levels with no agreed white; send 8 or 16 unsigned bits, or floats up to 1")
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white
        grey = 255 - grey
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that a viewer could not use, or that is sRGB in all but name, as most are."""
    with contextlib.suppress(ImageCms.PyCMSError):
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
        swatches = _SWATCHES.convert(mode)
        if np.abs(np.asarray(transform.apply(swatches), int) - np.asarray(swatches.convert("RGB"))).max() > 1:
            return transform
    return None
