"""A tensor as a file stores it, and the tensors of a safetensors file."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from substrate.core.errors import SetupError

# Far above any trained weight, and low enough that squares and their sums stay finite in float32.
LARGEST = 1e15
FLOAT_TYPES = ("BF16", "F16", "F32")
_TYPES: dict[str, Any] = {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}
_TYPES |= {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
_BYTE_FLOATS = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_TYPES |= dict.fromkeys(_BYTE_FLOATS, "u1")

Floats = TypeVar("Floats")  # an array of float32, of NumPy's or of a library with the same operators


@dataclass(frozen=True, slots=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str  # by safetensors' name; a tensor that is decoded as it is read has F32
    # Takes `...`, a slice of its rows, or an expert and a slice of that one's rows. Gives bfloat16 as uint16, and
    # 8-bit floats as uint8.
    read: Callable[[Any], NDArray[Any]]

    def floats(self, rows: Any = ...) -> NDArray[np.float32]:
        return as_floats(self.read(rows), self.dtype)


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def list_safetensors(owner: str, path: Path) -> dict[str, Stored]:
    """The library checks the file. It cannot give NumPy bfloat16 or 8-bit floats, so rows are read from a mapping."""

    def read(name: str, entry: _Entry, rows: Any) -> NDArray[Any]:
        if entry.dtype not in _TYPES:
            raise SetupError(f"{owner}: {name} is of the type {entry.dtype}, which cannot be read")
        return read_mapped(owner, path, start + entry.data_offsets[0], _TYPES[entry.dtype], entry.shape or (1,), rows)

    if path.exists() and not os.access(path, os.R_OK):  # safetensors would call it missing
        raise SetupError(f"{owner}: cannot read {path.name}: permission denied")
    with _blaming(owner, path), safe_open(path, framework="np"), path.open("rb") as file:
        header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")), type=dict[str, msgspec.Raw])
        entries = {name: msgspec.json.decode(x, type=_Entry) for name, x in header.items() if name != "__metadata__"}
        start = file.tell()
    return {name: Stored(x.shape, x.dtype, partial(read, name, x)) for name, x in sorted(entries.items())}


def read_mapped(owner: str, path: Path, start: int, dtype: Any, shape: tuple[int, ...], rows: Any) -> NDArray[Any]:
    """It is mapped for each read, so that the pages already read do not stay and count as our memory."""
    with _blaming(owner, path):
        return np.asarray((np.memmap(path, dtype, "r", start, shape) if all(shape) else np.empty(shape, dtype))[rows])


def widened(stored: NDArray[Any]) -> NDArray[np.float32]:
    """Of one of `FLOAT_TYPES`. A bfloat16 is the upper half of a float32."""
    if stored.dtype == np.uint16:
        return np.asarray(np.left_shift(stored, 16, dtype=np.uint32)).view(np.float32)
    return np.array(stored, np.float32, copy=None if stored.flags.writeable else True)


def as_floats(stored: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    if dtype in _BYTE_FLOATS:
        return np.asarray(byte_values(_BYTE_FLOATS[dtype])[stored])
    return widened(stored) if dtype == "BF16" else np.array(stored, np.float32)


@cache
def byte_values(name: str) -> NDArray[np.float32]:
    """Of every byte, since looking one up is faster than converting it."""
    import ml_dtypes  # which takes a second, and would do so at the start of every process

    return np.array(np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)), np.float32)


def checked(owner: object, name: str, values: Floats) -> Floats:
    if not abs(cast(Any, values)).max() < LARGEST:
        raise SetupError(f"{owner}: {name} is damaged: it holds NaN, infinite or huge values")
    return values


@contextlib.contextmanager
def _blaming(owner: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError) as error:
        raise SetupError(f"{owner}: {path.name} is damaged ({error}); fetch it again") from error
