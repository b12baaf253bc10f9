"""openpi's msgpack, in which an array is a map with binary keys."""

from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import UNKNOWN_FIELD, RequestError

MAX_VALUES = 100_000  # outside arrays, whose bytes count for nothing
_MAX_DEPTH = 16
_MAX_KEY_LENGTH = 200
# By their first byte.
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_NUMERIC = {np.dtype(code).str: np.dtype(code) for code in "?bhilBHILefd"}


class TooManyValuesError(RequestError):
    pass


class _Reader:
    """Counts a list or a map as it begins. msgpack's own hooks see one only once it is whole, and in memory."""

    def __init__(self, data: bytes, room: int) -> None:
        self._data, self._room = data, room
        self._unpacker = msgpack.Unpacker(max_buffer_size=len(data))
        self._unpacker.feed(data)

    def whole(self) -> object:
        value = self._value(0)
        if self._unpacker.tell() != len(self._data):
            raise ValueError
        return value

    def _value(self, depth: int) -> object:
        first = self._data[at] if (at := self._unpacker.tell()) < len(self._data) else None
        if first in _LISTS:
            return [self._value(depth + 1) for _ in self._places(self._unpacker.read_array_header(), depth)]
        if first in _MAPS:
            return {self._key(): self._value(depth + 1) for _ in self._places(self._unpacker.read_map_header(), depth)}
        return self._unpacker.unpack()

    def _key(self) -> str | bytes:
        if not isinstance(key := self._value(_MAX_DEPTH), str | bytes):
            raise RequestError("the keys of an observation must be text")
        return key

    def _places(self, count: int, depth: int) -> range:
        self._room -= count + 4
        if self._room < 0:
            raise TooManyValuesError(f"the observation has over {MAX_VALUES:,} values; send an image as an array")
        if depth > _MAX_DEPTH:
            raise RequestError(f"the observation is nested more than {_MAX_DEPTH} deep")
        return range(count)


def unpack(data: bytes, most_values: int) -> object:
    try:
        return _Reader(data, most_values).whole()
    except (ValueError, OverflowError, msgpack.UnpackException):
        raise RequestError("the frame is not msgpack") from None


def decode(data: bytes, most_values: int = MAX_VALUES) -> dict[str, Any]:
    """The observation's values, with the keys of nested maps joined by slashes."""
    if not isinstance(observation := unpack(data, most_values), dict):
        raise RequestError("an observation must be a map")
    return dict(_flattened(observation, ""))


def encode(reply: dict[str, Any]) -> bytes:
    def as_map(array: NDArray[Any]) -> object:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return bytes(msgpack.packb(reply, default=as_map))


def numbers(value: Any, key: str) -> NDArray[Any]:
    """Of an array, a scalar or a list. Only the values that are used get here, so others may be of any type."""
    try:
        if isinstance(value, dict) and b"__ndarray__" in value:
            return np.frombuffer(value[b"data"], _NUMERIC[value[b"dtype"]]).reshape(value[b"shape"])
        if _is_numeric(plain := value[b"data"] if isinstance(value, dict) else value):
            array = np.array(plain)
            return array.astype(_NUMERIC[array.dtype.str])
    except (LookupError, TypeError, ValueError, OverflowError):
        pass
    raise RequestError(
        f"{key!r} must be an array of little-endian numbers whose bytes match its shape", param=key, fault=UNKNOWN_FIELD
    )


def text(value: Any, key: str) -> str:
    """A prompt that has been through NumPy comes as its scalar, or as an array of one string."""
    try:
        if isinstance(value, dict):
            wide = b"__ndarray__" in value and value[b"dtype"].startswith("<U") and not value[b"shape"]
            value = (
                value[b"data"].decode("utf-32-le").rstrip("\0")
                if wide
                else b"__npgeneric__" in value and value[b"data"]
            )
        if isinstance(value, str | bytes):
            return value if isinstance(value, str) else value.decode()
    except (LookupError, AttributeError, TypeError, UnicodeError):
        pass
    raise RequestError(f"{key!r} must be text", param=key, fault=UNKNOWN_FIELD)


def _is_numeric(value: Any) -> bool:
    """NumPy would make every element of a list as wide as its longest string."""
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)


def _flattened(values: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = (prefix + (key if isinstance(key, str) else key.decode(errors="replace")))[:_MAX_KEY_LENGTH]
        if isinstance(value, dict) and not (b"__ndarray__" in value or b"__npgeneric__" in value):
            yield from _flattened(value, f"{name}/")
        else:
            yield name, value
