"""A GGUF file's metadata, and where its tensors lie.

The `gguf` package's reader trusts every count, and makes two arrays for each token of a vocabulary, which for Gemma is
over a gigabyte. So the header is walked here, and the package gives the types and decodes them.
"""

import itertools
import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

MAGIC = b"GGUF"
# Gemma's header, which is among the largest, has 16 MB and 1.3 million values.
_MAX_BYTES, _MAX_VALUES, _MAX_ENTRIES, _MAX_DIMENSIONS = 2**28, 2**23, 2**16, 4
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # by type
_STRING, _ARRAY = 8, 9
_PLAIN_TYPES = "F32", "F16", "BF16"


class GgufError(Exception):
    """Its message follows the source's name."""


class Placed(msgspec.Struct, frozen=True):
    part: int  # of a split file
    start: int
    type: str
    shape: tuple[int, ...]  # with the fastest axis last
    row_bytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Placed]


def read_header(parts: Sequence[Path]) -> Header:
    headers = [_read_part(path, number) for number, path in enumerate(parts)]
    for number, (path, header) in enumerate(zip(parts, headers, strict=True)):
        found = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if found != (number, len(parts)):
            advice = "keep all the parts in one folder, under names that end like -00001-of-00003.gguf"
            raise GgufError(
                f"{path.name} is a part of a file in {str(found[1])[:20]}, and its name disagrees; {advice}"
            )
    tensors = {name: placed for header in headers for name, placed in header.tensors.items()}
    counts = {header.metadata.get("split.tensors.count") == len(tensors) for header in headers}
    if len(parts) > 1 and (counts != {True} or len(tensors) != sum(len(header.tensors) for header in headers)):
        raise GgufError("its parts are not those of one file; fetch them again")
    return Header(headers[0].metadata, tensors)


def _read_part(path: Path, number: int) -> Header:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise GgufError(f"{path.name} does not begin with GGUF, so it may be a web page or a Git LFS pointer")
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            try:
                return _Walk(data, number).header()
            except GgufError as error:
                raise GgufError(f"{path.name} {error}") from None


class _Walk:
    def __init__(self, data: mmap.mmap, part: int) -> None:
        self._data, self._part, self._at, self._values = data, part, len(MAGIC), 0

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version} of GGUF"
            raise GgufError(f"{kind}; little-endian files of versions 2 and 3 are read")
        tensors, keys = self._count("Q", _MAX_ENTRIES, "tensors"), self._count("Q", _MAX_ENTRIES, "keys")
        metadata = {self._string(): self._value() for _ in range(keys)}
        listed = {self._string(): (self._shape(), self._number("I"), self._number("Q")) for _ in range(tensors)}
        alignment = metadata.get("general.alignment", 32)
        if (len(listed), len(metadata)) != (tensors, keys):
            raise _damaged("a name comes twice")
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise _damaged("general.alignment is no power of two")
        start = self._at + -self._at % alignment
        placed = {name: self._placed(name[:200], start + at, kind, shape) for name, (shape, kind, at) in listed.items()}
        ordered = sorted(placed.values(), key=lambda each: each.start)
        if any(_end_of(one) > other.start for one, other in itertools.pairwise(ordered)):
            raise _damaged("its tensors overlap")
        return Header(metadata, placed)

    def _placed(self, name: str, start: int, number: int, shape: tuple[int, ...]) -> Placed:
        import gguf  # which takes a while, and a server needs it only where it builds

        kind = next((each for each in gguf.GGMLQuantizationType if each == number), None)
        block, size = gguf.GGML_QUANT_SIZES[kind] if kind is not None else (1, 1)
        if kind is None or not (kind.name in _PLAIN_TYPES or hasattr(gguf.quants, kind.name)):
            named = number if kind is None else kind.name
            raise GgufError(f"has {name} in the type {named}, which cannot be decoded; take another quantisation")
        if not (shape and all(shape)) or shape[-1] % block:
            raise _damaged(f"{name} cannot have the shape {shape} in {kind.name}")
        placed = Placed(self._part, start, kind.name, shape, shape[-1] // block * size)
        if (end := _end_of(placed)) > len(self._data):
            raise GgufError(
                f"is cut short: it has {len(self._data):,} bytes, and {name} ends at {end:,}; fetch it again"
            )
        return placed

    def _value(self) -> Any:
        if (kind := self._number("I")) == _ARRAY:
            return self._array()
        if kind == _STRING:
            return self._string()
        value = self._number(_code_of(kind))
        return float(str(np.float32(value))) if _NUMBERS[kind] == "f" else value  # as it was written, such as 1e-5

    def _array(self) -> list[Any]:
        kind, count = self._number("I"), self._count("Q", _MAX_VALUES, "values")
        self._values += count
        if self._values > _MAX_VALUES:
            raise _damaged(f"its header has over {_MAX_VALUES:,} values")
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        code = f"<{count}{_code_of(kind)}"
        return list(struct.unpack(code, self._take(struct.calcsize(code))))

    def _shape(self) -> tuple[int, ...]:
        return tuple(reversed([self._number("Q") for _ in range(self._count("I", _MAX_DIMENSIONS, "dimensions"))]))

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _count(self, code: str, most: int, what: str) -> int:
        if (count := self._number(code)) > most:
            raise _damaged(f"its header counts {count:,} {what}, and the limit is {most:,}")
        return int(count)

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > _MAX_BYTES:
            raise _damaged(f"its header would pass the limit of {_MAX_BYTES >> 20} MiB")
        if self._at > len(self._data):
            raise GgufError(f"is cut short: its {len(self._data):,} bytes end within its header; fetch it again")
        return self._data[start : self._at]


def _code_of(kind: int) -> str:
    if kind not in _NUMBERS:
        raise _damaged(f"its header has a value of the unknown type {kind}")
    return _NUMBERS[kind]


def _end_of(placed: Placed) -> int:
    return placed.start + math.prod(placed.shape[:-1]) * placed.row_bytes


def _damaged(sign: str) -> GgufError:
    return GgufError(f"is damaged ({sign}); fetch it again")
