"""The sizes that the compiler and the kernels agree on. kernels/formats.h and kernels/step.h have the other half."""

from typing import Literal

WeightFormat = Literal["int8", "int4", "bf16", "fp8"]
BITS: dict[WeightFormat, int] = {"int8": 8, "int4": 4, "bf16": 16, "fp8": 8}
PROCESSOR_FORMATS: tuple[WeightFormat, ...] = "int8", "int4", "bf16"
FP8_CAPABILITY = 89  # the least, of a GPU that multiplies 8-bit floats
NEEDS_FP8 = "fp8 weights need a GPU of compute capability 8.9 or more"

PANEL = 16  # outputs in a block of weights
GROUP = 32  # inputs that share a scale
STRIPES = 4  # streams that a matrix is read in
GROUP_BYTES = 40  # of quantised activations
BLOCK_BYTES = {4: 288, 8: 544, 16: 1024}
PAGE_ROWS = 16  # positions in a page of the cache
MAX_ALTERNATIVES = 20

# Of a processor's step. Its products are as fast at 64 rows as they get, so more only spread the cost of Python.
MAX_ROWS = 256
MAX_SAMPLES = 64


def round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def groups_of(width: int) -> int:
    return round_up(width, GROUP) // GROUP


def cache_bytes(width: int, head_size: int) -> int:
    """One layer's part of a page: keys and values, in float16."""
    return width // head_size * 2 * PAGE_ROWS * round_up(head_size, 16) * 2
