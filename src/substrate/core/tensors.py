"""Named tensors, as the Open Inference Protocol has them, and a request to run a model on some."""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from substrate.core.requests import Request

# NumPy's code for each of the protocol's types. An element of BYTES is a string, which follows its length.
DATATYPES = {
    "BOOL": "b1",
    **{f"UINT{8 * size}": f"u{size}" for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"f{size}" for size in (2, 4, 8)},
    "BYTES": "O",
}
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    shape: tuple[int, ...]  # in a model's signature, -1 is any size

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.name[:200]!r} {self.datatype[:20]} {list(self.shape[:20])}"


@dataclass(frozen=True, slots=True)
class Tensor:
    spec: TensorSpec
    data: memoryview  # of bytes: little-endian, in row-major order


@dataclass(frozen=True)
class TensorRequest(Request[tuple[Tensor, ...]]):
    kind = "infer"
    inputs: tuple[Tensor, ...]
    outputs: tuple[str, ...] = ()  # with none named, all


def join_strings(strings: Iterable[bytes]) -> memoryview:
    return memoryview(b"".join(_LENGTH.pack(len(string)) + string for string in strings))


def split_strings(data: memoryview) -> Iterator[bytes]:
    """Raises ValueError if the last is cut short."""
    at = 0
    while at < len(data):
        start = at + _LENGTH.size
        if (at := start + int.from_bytes(data[at:start], "little")) > len(data):
            raise ValueError("a string is cut short")
        yield bytes(data[start:at])
