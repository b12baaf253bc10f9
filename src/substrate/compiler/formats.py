"""The sizes that the compiler and the kernels agree on. kernels/formats.h and kernels/step.h have the other half."""

from typing import Literal

WeightFormat = Literal["int8", "int7", "int6", "int5", "int4", "bf16", "fp8"]
_INTEGERS: dict[int, WeightFormat] = {8: "int8", 7: "int7", 6: "int6", 5: "int5", 4: "int4"}
BITS: dict[WeightFormat, int] = {name: bits for bits, name in _INTEGERS.items()} | {"bf16": 16, "fp8": 8}
FP8_CAPABILITY = 89  # the least, of a GPU that multiplies 8-bit floats
NEEDS_FP8 = "fp8 weights need a GPU of compute capability 8.9 or more"

BLOCK = 32  # the inputs, and the outputs, of a block of weights; rows are padded to a multiple of it
GROUPS = 128, 64, BLOCK  # how many inputs may share a scale
STRIPES = 4  # streams that a matrix is read in, unless it has an odd number of bits
STRIPE_GAP = 17  # cache lines after each
PANEL = 16  # outputs in a block of an adapter's weights
CACHE_LINE = 64
PAGE_ROWS = 16  # positions in a page of the cache
MAX_ALTERNATIVES = 20
MAX_REPLAYED = 7  # draft tokens whose inputs a recurrent state has room for

# Of a processor's step. Its products are as fast at 64 rows as they get, so more only spread the cost of Python.
MAX_ROWS = 256
MAX_SAMPLES = 64


def default_format(code_bits: int | None) -> WeightFormat:
    """Rounding quantised weights again to as many bits would double their error. One more bit adds a quarter."""
    return _INTEGERS[min(max(code_bits + 1, 4), 8) if code_bits else 8]


def round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def blocks_of(width: int) -> int:
    return round_up(width, BLOCK) // BLOCK


def quantized_bytes(width: int) -> int:
    """Of a row: a byte for each value, and a `Rounding` for each block."""
    return round_up(blocks_of(width) * (BLOCK + 8), CACHE_LINE)
