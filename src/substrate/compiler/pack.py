"""Writes all of a program's weights into the one file that it maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from substrate.compiler.calibrate import calibrate
from substrate.compiler.formats import BLOCK, CACHE_LINE
from substrate.compiler.lower import Matrix, Smoothing, Stack
from substrate.compiler.plan import Plan, stripes_of
from substrate.compiler.quantize import Bytes, Floats, pack_matrix
from substrate.core.progress import Progress
from substrate.graph.ops import Experts, Weight
from substrate.models.tensors import Tensors

# Raise it whenever the same checkpoint would be packed into other bytes.
PACKING_VERSION = 2

# Weights rounded at a time: little memory, whatever the model's size.
_SLAB = 2**18


def pack_weights(
    plan: Plan, tensors: Tensors, sample: Sequence[int], narrow_sums: bool, path: Path, progress: Progress
) -> None:
    factors = calibrate(plan.graph, plan.smoothings, tensors, sample, progress)
    # Whole huge pages are written at a time, which lets the kernel keep and map them as such.
    with path.open("wb", buffering=2**23) as file:
        for item, offset in plan.weights.items():
            file.write(bytes(offset - file.tell()))
            if isinstance(item, Weight | Smoothing):
                file.write((tensors.read(item).T if isinstance(item, Weight) else factors[item]).tobytes())
            elif isinstance(item, Experts):
                biases = (tensors.read(item.weight(expert)) for expert in range(item.count))
                file.writelines(np.pad(each, (0, -len(each) % BLOCK)).data for each in biases)
            else:
                for matrix in map(item.matrix, range(item.experts.count)) if isinstance(item, Stack) else [item]:
                    file.writelines(part.data for part in _packed(matrix, tensors, factors, narrow_sums))
            progress("packing weights", offset / plan.weights_bytes)
        file.write(bytes(plan.weights_bytes - file.tell()))
    progress("packing weights", 1)


def _packed(matrix: Matrix, tensors: Tensors, factors: Mapping[Smoothing, Floats], narrow_sums: bool) -> list[Bytes]:
    """Its stripes, and then its scales."""
    stripes, scales, done = np.zeros((*stripes_of(matrix), CACHE_LINE), np.uint8), [], 0
    for slab in tensors.read_slabs(matrix.weight, max(_SLAB // matrix.weight.inputs // BLOCK, 1) * BLOCK):
        smoothed = slab / factors[matrix.smoothing] if matrix.smoothing else slab
        own_lines, own_scales = pack_matrix(smoothed, matrix.bits, matrix.group, narrow_sums)
        dealt = own_lines.reshape(-1, len(stripes), CACHE_LINE).swapaxes(0, 1)
        stripes[:, done : (done := done + dealt.shape[1])] = dealt
        scales.append(own_scales)
    return [stripes, *scales]
