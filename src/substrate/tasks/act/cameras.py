"""From a camera's image, as a file or as an array, to the pixels that the policy sees."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import RequestError
from substrate.core.requests import Image
from substrate.core.tensors import DATATYPES, Tensor
from substrate.ipc.parcels import remote
from substrate.tasks.act.processing import Units
from substrate.tasks.media.pictures import Picture


def short_name(name: str) -> str:
    """A camera goes by its name with or without LeRobot's prefixes."""
    return name.removeprefix("observation.").removeprefix("images.")


@dataclass(repr=False)
class CameraImage:
    """Making one checks all that can be checked without decoding."""

    _camera: str
    _given: Image | Tensor

    def __post_init__(self) -> None:
        camera, given = self._camera, self._given
        self._param, self._name = f"images.{camera}", f"the image of camera {camera!r}"
        self._source = (
            Picture(given.source, self._name, self._param) if isinstance(given, Image) else self._array(given)
        )
        self.bulky = isinstance(self._source, Picture) and self._source.bulky
        self.bytes = len(self._source.file) if isinstance(self._source, Picture) else self._source.nbytes

    def check_size(self, height: int, width: int) -> None:
        own = self._source.size if isinstance(self._source, Picture) else self._source.shape[1::-1]
        if own != (width, height):
            raise self._refusal(f"is {own[0]} × {own[1]}, and the policy was trained on {width} × {height}")

    def planes(self, units: Units) -> NDArray[np.float32]:
        """Normalised, as [3, height, width]."""
        pixels = self._pixels()
        levels = 255 if pixels.dtype == np.uint8 else 1
        planes = np.array(pixels.transpose(2, 0, 1), np.float32, order="C")
        planes -= np.reshape(units.middle * levels, (-1, 1, 1)).astype(np.float32)
        planes /= np.reshape(units.spread * levels, (-1, 1, 1)).astype(np.float32)
        return planes

    def square(self, side: int, units: Units, is_centred: bool = False) -> NDArray[np.float32]:
        """Resized to fit, bilinearly and without antialiasing; with black around it, or else above and to the left;
        from -1 to 1."""
        pixels = self._pixels()
        ratio = max(pixels.shape[1] / side, pixels.shape[0] / side)
        height, width = (max(int(size / ratio), 1) for size in pixels.shape[:2])
        resized = _stretched(_stretched(pixels, 0, height), 1, width) / (255 if pixels.dtype == np.uint8 else 1)
        square = np.full((side, side, 3), -1, np.float32)
        top, left = ((side - size) // (1 + is_centred) for size in (height, width))
        lit = (resized - np.float32(units.middle)) * np.float32(2 / units.spread)
        square[top : top + height, left : left + width] += lit
        return square

    def _pixels(self) -> NDArray[Any]:
        pixels = np.asarray(self._source.decode()) if isinstance(self._source, Picture) else self._source
        if pixels.dtype != np.uint8 and not 0 <= pixels.min() <= pixels.max() <= 1:
            raise self._refusal("is in floats, which must lie from 0 to 1")
        return pixels

    def _array(self, tensor: Tensor) -> NDArray[Any]:
        shape, datatype = tensor.spec.shape, tensor.spec.datatype
        if (
            datatype not in ("UINT8", "FP32", "FP64")
            or len(shape) != 3
            or 3 not in (shape[0], shape[2])
            or min(shape) < 1
        ):
            wanted = "RGB in uint8 or floats, as [height, width, 3] or [3, height, width]"
            raise self._refusal(f"is {datatype.lower()} {list(shape[:8])}; it must be {wanted}")
        if len(tensor.data) != tensor.spec.count * int(DATATYPES[datatype][1]):
            raise self._refusal(f"has {len(tensor.data)} bytes, which is not what its shape {list(shape)} needs")
        array = np.frombuffer(tensor.data, DATATYPES[datatype]).reshape(shape)
        return array if shape[2] == 3 else array.transpose(1, 2, 0)

    def _refusal(self, reason: str) -> RequestError:
        return RequestError(f"{self._name} {reason}", code="invalid_image", param=self._param)


@remote
def square_of(frame: CameraImage, units: Units, side: int, is_centred: bool) -> NDArray[np.float32]:
    return frame.square(side, units, is_centred)


@remote
def planes_of(frame: CameraImage, units: Units) -> NDArray[np.float32]:
    return frame.planes(units)


def _stretched(pixels: NDArray[Any], axis: int, size: int) -> NDArray[np.float32]:
    """As `interpolate` does bilinearly, in little over half its time, which counts in a control loop."""
    given = pixels.shape[axis]
    at = ((np.arange(size) + 0.5) * given / size - 0.5).clip(0, given - 1)
    before, share = at.astype(int), (at % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    first, second = (
        pixels.take(index, axis).astype(np.float32) for index in (before, np.minimum(before + 1, given - 1))
    )
    return np.asarray(first + (second - first) * share, np.float32)
