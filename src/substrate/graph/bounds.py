"""What no graph may go past. Kernels keep whole rows and heads on the stack, and take a graph's numbers as float32."""

import numpy as np

from substrate.graph import ops

MAX_WIDTH = 2**20
MAX_HEAD_SIZE = 512  # as in compiler/kernels/rows.h
_LARGEST = float(np.finfo(np.float32).max)


def within_bounds(graph: ops.Graph) -> ops.Graph:
    for tensor in ops.in_order(graph.outputs):
        op = tensor.op
        if tensor.width > MAX_WIDTH:
            raise ValueError(f"a layer would be {tensor.width:,} wide; the limit is {MAX_WIDTH:,}")
        if (size := _head_size(tensor)) > MAX_HEAD_SIZE:
            raise ValueError(f"a head would have {size:,} values; the limit is {MAX_HEAD_SIZE}")
        if isinstance(op, ops.Embed) and op.by == "position":
            count, needed = op.table.shape[0], op.offset + graph.context // tensor.row_stride
            if count < needed:
                raise ValueError(f"{op.table.name} has {count} positions, and the context needs {needed}")
        for name, value in vars(op).items():
            numbers = value if isinstance(value, tuple) else (value,)
            if any(isinstance(each, float) and not abs(each) <= _LARGEST for each in numbers):
                raise ValueError(f"the {name} of its {type(op).__name__} would be beyond float32")
    return graph


def _head_size(tensor: ops.Tensor) -> int:
    match tensor.op:
        case (
            ops.Attention(size)
            | ops.StoreCrossKV(ops.CrossKV(head_size=size))
            | ops.CrossAttention(ops.CrossKV(head_size=size))
        ):
            return size
        case ops.RmsNorm(gain) if gain.shape[0] < tensor.width:
            return gain.shape[0]
        case ops.PlainRmsNorm(size) if size < tensor.width:
            return size
        case ops.DeltaRule(key_size=key_size, value_size=value_size):
            return max(key_size, value_size)
    return 0
