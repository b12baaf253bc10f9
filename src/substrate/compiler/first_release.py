"""The sizes that the programs of 0.1.0 were planned with. Its bundles bring those programs, and a server gives them
memory by the same plan."""

from substrate.compiler import lower
from substrate.compiler.formats import BLOCK, PANEL, STRIPES, blocks_of, round_up
from substrate.compiler.limits import Limits
from substrate.compiler.plan import Packed, Sizes, packed_bytes
from substrate.graph.ops import Tensor

_PANEL_BYTES = {4: 288, 8: 544, 16: 1024}  # of 32 inputs, with their scales


def _weight_bytes(item: Packed) -> int:
    if isinstance(item, lower.Stack):
        return item.experts.count * _weight_bytes(item.matrix(0))
    if isinstance(item, lower.Matrix):
        return round_up(item.strips * BLOCK // PANEL * item.depth, STRIPES) * _PANEL_BYTES[item.bits]
    return packed_bytes(item)


def _tensor_bytes(tensor: Tensor, limits: Limits) -> int:
    return limits.rows_of(tensor) * blocks_of(tensor.width) * (40 if isinstance(tensor.op, lower.Quantize) else 128)


SIZES = Sizes(_weight_bytes, _tensor_bytes)
