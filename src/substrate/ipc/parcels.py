"""Values on their way to another process. The receiver names the type that it expects, and gets that or an error.

A parcel holds a value's NumPy arrays, each aligned, and then the rest as MessagePack. A large one is a file in memory,
which the receiver maps, so its arrays are not copied again.
"""

import functools
import importlib
import mmap
import os
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import GenericAlias
from typing import Any, Generic, ParamSpec, TypeVar

import msgspec
import numpy as np

from substrate.core.memory_files import new_memory_file

T = TypeVar("T")
Made = TypeVar("Made", covariant=True)
P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

INLINE_BYTES = 2**15  # a smaller parcel travels in its message
ALIGNMENT = 64
_OFFSET_BYTES = 8  # a parcel ends with the offset of its MessagePack


class Parcel:
    """Either the bytes themselves, or the descriptor of a file that has them, which it closes."""

    __slots__ = ("content",)

    def __init__(self, content: bytes | int) -> None:
        self.content = content

    def __del__(self) -> None:
        if isinstance(self.content, int):
            os.close(self.content)


NOTHING = Parcel(b"")


def pack(value: object) -> Parcel:
    """The copying of large arrays lets go of the GIL, so a thread can do it without holding up the event loop."""
    if sum(map(len, parts := _parts_of(value))) < INLINE_BYTES:
        return Parcel(b"".join(parts))
    parcel = Parcel(descriptor := new_memory_file("substrate-parcel"))
    with open(descriptor, "wb", closefd=False) as file:
        file.writelines(parts)
    return parcel


def unpack(parcel: Parcel, expected: type[T]) -> T:
    content = parcel.content
    data = memoryview(mmap.mmap(content, 0, access=mmap.ACCESS_COPY) if isinstance(content, int) else content)

    def put_together(kind: type, item: Any) -> object:
        if kind is range:
            return range(*item)
        if kind is Path:
            return Path(os.fsdecode(item))
        dtype, shape, offset = item
        if np.dtype(dtype).hasobject:
            raise TypeError("an array of objects cannot travel")
        if offset < 0:  # NumPy checks only where it ends
            raise ValueError("an array begins before its parcel")
        return np.ndarray(shape, dtype, data, offset)

    head = data[int.from_bytes(data[-_OFFSET_BYTES:]) : -_OFFSET_BYTES]
    return msgspec.msgpack.decode(head, type=expected, dec_hook=put_together)


def bytes_of(array: Any) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _parts_of(value: object) -> list[bytes | memoryview]:
    parts: list[bytes | memoryview] = []
    size = 0

    def take_apart(item: Any) -> object:
        nonlocal size
        if isinstance(item, range):
            return item.start, item.stop
        if isinstance(item, Path):
            return os.fsencode(item)
        offset, data = size, bytes_of(item)
        parts.extend((data, padding := bytes(-len(data) % ALIGNMENT)))
        size += len(data) + len(padding)
        return item.dtype.str, item.shape, offset

    head = msgspec.msgpack.encode(value, enc_hook=take_apart)
    return [*parts, head, size.to_bytes(_OFFSET_BYTES)]


_REMOTE: dict[str, Callable[..., Any]] = {}


def remote(function: F) -> F:
    """Marks a function or a class as one that another process may ask for. Its annotations type the arguments."""
    _REMOTE[f"{function.__module__}:{function.__name__}"] = function
    return function


@dataclass(frozen=True, slots=True)
class Recipe(Generic[Made]):
    """A call of something `remote`, to be made in another process, which imports its module only then."""

    name: str
    arguments: bytes

    def make(self) -> Made:
        function, types = find_remote(self.name)
        made: Made = function(*unpack(Parcel(self.arguments), types))
        return made


def recipe(function: Callable[P, T], *arguments: P.args, **_: P.kwargs) -> Recipe[T]:
    """Every argument is given, by position."""
    return Recipe(f"{function.__module__}:{function.__name__}", b"".join(_parts_of(arguments)))


@functools.cache
def find_remote(name: str) -> tuple[Callable[..., Any], Any]:
    """It, and the type of the tuple of its arguments."""
    if name.startswith("substrate."):
        importlib.import_module(name.partition(":")[0])
    function = _REMOTE[name]
    hints = typing.get_type_hints(function.__init__ if isinstance(function, type) else function, include_extras=True)  # type: ignore[misc]
    hints.pop("return", None)
    return function, GenericAlias(tuple, tuple(hints.values()))
