"""Evaluates a graph with the weights that the GPU holds, so that only its kernels' error is left."""

import ml_dtypes
import numpy as np

from substrate.compiler.cuda.formats import code_bytes, code_of, packed_bytes
from substrate.compiler.lower import Matrix, Stack
from substrate.graph.evaluate import evaluate
from substrate.registry.blueprints.sources import Source
from tests.support.programs import tensors_of

# From the evaluation with the same rounded weights. In fp8, the inputs of the products are rounded too.
TOLERANCE = {"bf16": 0.02, "int8": 0.02, "int4": 0.02, "fp8": 0.1}


def decoded(matrix, packed):
    """By the table in kernels/matmul.py."""
    outputs, code = matrix.weight.shape[0], code_of(matrix)
    codes, scales = packed[: code_bytes(matrix)].reshape(outputs, -1), packed[code_bytes(matrix) :]
    if code == "int4":
        places = codes.view("<u2").reshape(outputs, -1, 1, 16) >> np.arange(0, 16, 4)[:, None] & 15
        levels = scales.view(ml_dtypes.bfloat16)[: places.size // 32].astype(np.float32).reshape(-1, outputs, 2)
        values = places.reshape(outputs, -1, 64) * levels[..., 0].T[..., None] + levels[..., 1].T[..., None]
    else:
        if code == "int8":
            codes = codes.reshape(outputs, -1, 32, 2).swapaxes(2, 3).reshape(outputs, -1)
        values = codes.view({"bf16": ml_dtypes.bfloat16, "int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}[code])
        values = values.astype(np.float32) * (1 if code == "bf16" else scales.view(np.float32)[:outputs, None])
    return values.reshape(outputs, -1)[:, : matrix.weight.inputs]


def matrices_in(program):
    """Each weight as the GPU holds it."""
    held, found = program._resident._weights.cpu().numpy(), {}
    for item, offset in program.plan.weights.items():
        if isinstance(item, Matrix | Stack):
            for index, matrix in enumerate(
                map(item.matrix, range(item.experts.count)) if isinstance(item, Stack) else [item]
            ):
                found[matrix] = decoded(matrix, held[offset + index * packed_bytes(matrix) :])
    return found


def evaluation_of(program, folder):
    """What gives one of its outputs for a `Given`."""
    read, rounded = tensors_of(Source(str(folder)).read()).read, {x.weight: y for x, y in matrices_in(program).items()}
    return lambda given, output=0: evaluate(
        program.plan.graph, lambda x: rounded[x] if x in rounded else read(x), given, output
    )
