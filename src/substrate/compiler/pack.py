"""Writes all of a program's weights into the one file that it maps."""

from pathlib import Path

import numpy as np

from substrate.compiler.formats import GROUP
from substrate.compiler.plan import Plan
from substrate.compiler.quantize import pack_matrix
from substrate.core.progress import Progress
from substrate.graph.ops import Weight
from substrate.models.tensors import Tensors

# Raise it whenever the same checkpoint would be packed into other bytes.
PACKING_VERSION = 1

# Weights rounded at a time: little memory, whatever the model's size.
_SLAB = 2**18


def pack_weights(plan: Plan, tensors: Tensors, path: Path, progress: Progress) -> None:
    # Whole huge pages are written at a time, which lets the kernel keep and map them as such.
    with path.open("wb", buffering=2**23) as file:
        for item, offset in plan.weights.items():
            file.write(bytes(offset - file.tell()))
            if isinstance(item, Weight):
                file.write(np.ascontiguousarray(tensors.read(item)).data)
                continue
            outputs, inputs = item.weight.shape
            rows = max(_SLAB // inputs // GROUP, 1) * GROUP
            for start in range(0, outputs, rows):
                file.write(pack_matrix(tensors.read(item.weight, start, rows), item.bits).tobytes())
                progress("packing weights", file.tell() / plan.weights_bytes)
        file.write(bytes(plan.weights_bytes - file.tell()))
    progress("packing weights", 1)
