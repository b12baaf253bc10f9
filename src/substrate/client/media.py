"""Turns a path, bytes or an array into a file to send. It needs no NumPy: an array is anything with a buffer."""

import array
import base64
import copy
import math
import os
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from substrate.core.errors import RequestError

Media = Any  # a path, the bytes of a file, an open binary file, or an array

_PNG_COLOURS = {1: 0, 3: 2, 4: 6}  # by the number of channels
_FLOATS = 3  # WAV's code for them
_WAV_CODES = {("h", 2): 1, ("i", 4): 1, ("l", 4): 1, ("f", 4): 3, ("d", 8): 3}  # by an element's type and bytes
_MOST_CHANNELS = 64


def image_url(image: Media, param: str) -> str:
    if isinstance(image, str) and image.startswith(("data:", "http://", "https://")):
        return image
    return "data:image/*;base64," + base64.b64encode(image_file(image, param)).decode()


def image_file(image: Media, param: str) -> bytes:
    file = _file(image, param)
    return _png(_view(image, param), param) if file is None else file


def camera_image(image: Media, param: str) -> object:
    """An array of RGB goes as it is, in either order of its axes."""
    if not (isinstance(image, str | bytes | bytearray | os.PathLike) or hasattr(image, "read")):
        pixels = _view(image, param)
        if pixels.format == "B" and len(shape := pixels.shape or ()) == 3 and 3 in (shape[0], shape[2]):
            return {"shape": shape, "data": base64.b64encode(pixels.tobytes()).decode()}
    return image_url(image, param)


def snapshot(image: Media) -> Media:
    if isinstance(image, memoryview):
        return memoryview(image.tobytes()).cast("B", image.shape or ())
    return image.read() if hasattr(image, "read") else copy.copy(image)


def audio_file(audio: Media, sample_rate: int | None) -> bytes:
    file = _file(audio, "audio")
    return _wav(_view(audio, "audio"), sample_rate) if file is None else file


def pcm_chunks(audio: Iterable[Media]) -> Iterator[bytes]:
    """Bytes or an array by itself is one chunk."""
    if isinstance(audio, str | os.PathLike) or hasattr(audio, "readline"):
        raise TypeError("listen takes chunks of samples; transcribe takes a file")
    is_one = isinstance(audio, bytes | bytearray | memoryview | array.array) or hasattr(audio, "__array__")
    return map(pcm, [audio] if is_one else audio)


def pcm(chunk: Media) -> bytes:
    """One channel of little-endian int16, which bytes are taken to be."""
    samples = _view(chunk, "a chunk of audio")
    if samples.format == "B" and not hasattr(chunk, "dtype"):
        if (data := samples.tobytes())[:4] == b"RIFF" and data[8:12] == b"WAVE":
            raise RequestError("listen takes samples with no header; transcribe takes a WAV file", param="audio")
        return data
    code, channels = _layout(samples)
    values: Any = array.array(samples.format.lstrip("<=@"), samples.tobytes())
    if (channels, samples.itemsize) != (1, 2):
        scale = (2**15 if code == _FLOATS else 2 ** (16 - 8 * samples.itemsize)) / channels
        mixed = [scale * sum(frame) for frame in zip(*[iter(values)] * channels, strict=True)]
        if not all(map(math.isfinite, mixed)):
            raise RequestError("the audio has a sample that is not finite", param="audio")
        values = array.array("h", [max(-(2**15), min(round(each), 2**15 - 1)) for each in mixed])
    if sys.byteorder == "big":
        values.byteswap()
    return bytes(values)


def with_length(sound: bytes) -> bytes:
    """A streamed WAV file's header cannot tell its length."""
    if sound[:4] != b"RIFF" or (at := sound.find(b"data", 12, 1024)) < 0:
        return sound
    whole, data = struct.pack("<I", len(sound) - 8), struct.pack("<I", len(sound) - at - 8)
    return b"".join([b"RIFF", whole, sound[8 : at + 4], data, sound[at + 8 :]])


def _file(source: Media, param: str) -> bytes | None:
    if isinstance(source, str | os.PathLike):
        try:
            return Path(source).expanduser().read_bytes()
        except OSError as error:
            raise RequestError(f"cannot read {str(source)[:200]}: {error.strerror}", param=param) from None
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    return bytes(source.read()) if hasattr(source, "read") else None


def _view(values: Media, param: str) -> memoryview:
    try:
        return memoryview(values)
    except TypeError:
        raise TypeError(
            f"{param} takes a path, bytes or a NumPy array; try numpy.asarray() on this {type(values)}"
        ) from None


def _png(pixels: memoryview, param: str) -> bytes:
    """Not compressed: on a site's network, sending costs less than that would."""
    shape = pixels.shape or ()
    height, width, channels = shape if len(shape) == 3 else (*shape, 1) if len(shape) == 2 else (0, 0, 0)
    if pixels.format != "B" or channels not in _PNG_COLOURS or not height * width:
        message = (
            f"an image must be uint8 of shape [height, width] or [height, width, 3 or 4], in RGB order, not {shape}"
        )
        raise RequestError(f"{message} of type {pixels.format!r}", param=param)
    data, stride = pixels.tobytes(), width * channels
    lines = b"".join(b"\0" + data[start : start + stride] for start in range(0, len(data), stride))
    header = struct.pack(">2I5B", width, height, 8, _PNG_COLOURS[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(lines, 0), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(x) - 4).to_bytes(4) + x + zlib.crc32(x).to_bytes(4) for x in chunks)


def _layout(samples: memoryview) -> tuple[int, int]:
    """WAV's code for its type, and its channels."""
    shape = samples.shape or ()
    channels = {1: 1, 2: shape[-1] if shape else 0}.get(len(shape), 0)
    code = _WAV_CODES.get((samples.format.lstrip("<=@"), samples.itemsize))
    if not code or not 1 <= channels <= _MOST_CHANNELS:
        message = "audio must be int16, int32, or floats from -1 to 1, of shape [samples] or [samples, channels]"
        raise RequestError(f"{message}, not {shape} of type {samples.format!r}", param="audio")
    return code, channels


def _wav(samples: memoryview, rate: int | None) -> bytes:
    code, channels = _layout(samples)
    if not rate or not 1000 <= rate <= 768_000:
        raise RequestError("an array of samples needs its sample_rate, such as 16000", param="sample_rate")
    rate, block = int(rate), channels * samples.itemsize
    layout = struct.pack("<I2H2I2H", 16, code, channels, rate, rate * block, block, 8 * samples.itemsize)
    body = b"WAVEfmt " + layout + b"data" + struct.pack("<I", samples.nbytes) + samples.tobytes()
    return b"RIFF" + struct.pack("<I", len(body)) + body
