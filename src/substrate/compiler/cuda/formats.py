"""The sizes of what lies on the GPU. kernels/matmul.py and kernels/experts.py say what is in it."""

import math

from substrate.compiler import lower
from substrate.compiler.formats import PANEL, round_up
from substrate.compiler.limits import Limits
from substrate.compiler.plan import Packed
from substrate.graph import ops

MAX_ROWS, MAX_SAMPLES = 2048, 256  # of a decoder's step
DEPTH = 128  # a matrix's inputs are filled to a multiple of this
GROUP = 64  # inputs that share the levels of int4
RANKS = PANEL  # an adapter's rank is filled to a multiple of this
ALIGNMENT = 256


def code_of(matrix: lower.Matrix) -> str:
    return "fp8" if matrix.is_float8 else {16: "bf16", 8: "int8", 4: "int4"}[matrix.bits]


def row_bytes(matrix: lower.Matrix) -> int:
    return round_up(matrix.weight.inputs, DEPTH) * matrix.bits // 8


def code_bytes(matrix: lower.Matrix) -> int:
    return matrix.weight.shape[0] * row_bytes(matrix)


def packed_bytes(item: Packed) -> int:
    if isinstance(item, lower.Stack):
        return item.experts.count * packed_bytes(item.matrix(0))
    if isinstance(item, ops.Weight):
        return round_up(4 * math.prod(item.shape), ALIGNMENT)
    if isinstance(item, ops.Experts):  # their biases, with no gaps
        return round_up(4 * item.count * item.shape[0], ALIGNMENT)
    assert isinstance(item, lower.Matrix)
    scales = {16: 0, 8: 1, 4: round_up(item.weight.inputs, DEPTH) // GROUP}[item.bits]
    return round_up(code_bytes(item) + 4 * scales * item.weight.shape[0], ALIGNMENT)


def element_of(tensor: ops.Tensor) -> str:
    """As Triton names it. Whatever a product takes is rounded to bfloat16 where the processor would quantise it."""
    if isinstance(tensor.op, ops.Route):
        return "i32"
    if isinstance(tensor.op, lower.Float8):
        return "fp8e4nv"
    return "bf16" if isinstance(tensor.op, lower.Quantize | lower.Pad | lower.Shrink) else "fp32"


def stride_of(tensor: ops.Tensor) -> int:
    return round_up(tensor.width, 16)


def weights_at(routes: ops.Tensor, limits: Limits) -> int:
    """The place in a routing, in words, of its copies' weights."""
    return routes.inputs[0].width * (1 + limits.rows_of(routes))


def scales_at(rounded: ops.Tensor, limits: Limits) -> int:
    """The place, in bytes, of the float32 for each row that follow the values of a `Float8`."""
    return limits.rows_of(rounded) * stride_of(rounded)


def tensor_bytes(tensor: ops.Tensor, limits: Limits) -> int:
    rows = limits.rows_of(tensor)
    if isinstance(tensor.op, ops.Route):
        return 4 * (weights_at(tensor, limits) + rows * tensor.op.chosen)
    if isinstance(tensor.op, lower.Float8):
        return round_up(scales_at(tensor, limits) + 4 * rows, ALIGNMENT)
    return round_up(rows * stride_of(tensor) * (2 if element_of(tensor) == "bf16" else 4), ALIGNMENT)
