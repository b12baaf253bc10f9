"""The compiler from end to end: a plan and a checkpoint in, a library and its packed weights out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from substrate.compiler.build import INSTRUCTION_SETS, best_instruction_set, build_library
from substrate.compiler.emit import emit
from substrate.compiler.pack import PACKING_VERSION, pack_weights
from substrate.compiler.plan import Executable, Plan, row_bytes
from substrate.core.progress import Progress, silent
from substrate.graph.ops import in_order
from substrate.models.tensors import Tensors
from substrate.store.cache import cached, content_digest


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    library: Path
    weights: Path

    @property
    def executable(self) -> Executable:
        plan, output = self.plan, self.plan.output
        sizes = plan.scratch_bytes, plan.page_bytes
        place = (plan.scratch[output], row_bytes(output), output.row_stride) if output else None
        hidden = (plan.scratch[plan.hidden], plan.hidden.width) if plan.hidden else None
        return Executable(self.library, self.weights, plan.limits, plan.width, *sizes, plan.site_layout, place, hidden)


def compile_program(
    plan: Plan, tensors: Tensors, sample: Sequence[int], instruction_set: str | None = None, progress: Progress = silent
) -> Compiled:
    """Does only what the cache lacks. `sample` is the tokens to calibrate on."""
    instruction_set = instruction_set or best_instruction_set()
    library = build_library(emit(plan, instruction_set), instruction_set, progress)
    narrow_sums = INSTRUCTION_SETS[instruction_set].narrow_sums
    # Calibration also depends on the graph's constants, such as its rotary frequencies.
    decided = PACKING_VERSION, plan.weights, narrow_sums, list(sample), [x.op for x in in_order(plan.graph.outputs)]
    ingredients = [*map(repr, decided), *map(content_digest, tensors.files)]
    weights = cached("weights", ingredients, lambda to: pack_weights(plan, tensors, sample, narrow_sums, to, progress))
    return Compiled(plan, library, weights)
