"""What each phase of a plan has to read and to multiply in a given step, however it is done."""

from collections.abc import Sequence
from dataclasses import dataclass

from substrate.compiler import lower
from substrate.compiler.formats import PAGE_ROWS
from substrate.compiler.fuse import Kernel
from substrate.compiler.plan import Plan, packed_bytes
from substrate.compiler.refine import AttendParts, WeighSlices

# Two phases of one name count as one.
_NAMES: dict[type, str] = {lower.Attend: "attention", AttendParts: "attention", WeighSlices: "sample"}


@dataclass
class Demands:
    bytes: int = 0  # of weights, keys and values; activations are taken to stay in a cache
    integer_products: int = 0
    short_products: int = 0  # of 16-bit integers
    float_products: int = 0


@dataclass(frozen=True)
class StepShape:
    """Sequences that are all alike. A decoder samples one token for each."""

    spans: int
    rows: int
    position: int = 0


def demands_of(plan: Plan, phase: Sequence[Kernel], shape: StepShape) -> Demands:
    demands = Demands()
    for tensor in (x for kernel in phase for x in kernel.tensors):
        rows = shape.spans * (shape.rows // tensor.row_stride if tensor.row_stride > 0 else 1) * tensor.copies
        match tensor.op:
            case lower.Matmul(matrix):
                _add_product(demands, matrix, rows, 1)
            case lower.ExpertMatmul(stack):  # as if the rows spread over as many experts as they can
                _add_product(demands, stack.matrix(0), rows, min(rows, stack.experts.count))
            case lower.Recur(key_size=key_size) as op:
                demands.float_products += 4 * rows * tensor.width * key_size
                demands.bytes += 2 * shape.spans * op.heads * 4 * key_size * op.value_size
            case lower.Attend(layer):
                seen = _seen(plan, tensor.op, shape.rows // tensor.row_stride, shape.position)
                demands.short_products += 2 * tensor.width * shape.spans * sum(seen)
                demands.bytes += shape.spans * max(seen) * layer.page_bytes // PAGE_ROWS
    return demands


def name_of(phase: Sequence[Kernel]) -> str:
    """The layers that it multiplies by, as the checkpoint calls them; or else its operations."""
    names = []
    for kernel in (kernel for kernel in phase if not kernel.for_adapters):
        weights = [x.op.matrix.weight for x in kernel.tensors if isinstance(x.op, lower.Matmul)]
        names += [weight.name.removesuffix(".weight").rpartition(".")[2] for weight in weights]
        names += [] if weights else [_NAMES.get(type(kernel.tensors[0].op)) or kernel.description.replace("_", " + ")]
    return ", ".join(dict.fromkeys(names)) or "adapters, skipped"


def _add_product(demands: Demands, matrix: lower.Matrix, rows: int, matrices: int) -> None:
    demands.bytes += matrices * packed_bytes(matrix)
    products = rows * matrix.weight.shape[0] * matrix.weight.inputs
    if matrix.bits == 16:
        demands.float_products += products
    else:
        demands.integer_products += products


def _seen(plan: Plan, op: lower.Attend, rows: int, position: int) -> list[int]:
    """How many positions each row of a sequence attends to."""
    memory = op.layer.memory
    if memory and op.mask in ("cross_all", "cross_filled"):
        return [memory.rows if op.mask == "cross_all" else plan.limits.max_cross_filled] * rows
    if op.mask == "cross_and_own":
        return [plan.limits.max_cross_filled + rows] * rows
    if op.mask not in ("earlier", "images"):
        return [min(rows, 2 * op.window - 1) if op.window else rows] * rows
    before, window = (plan.limits.max_cross_filled, 0) if memory else (0, plan.limits.windows[op.layer.table])
    first = before + position + 1
    return [min(seen, window or seen) for seen in range(first, first + rows)]
