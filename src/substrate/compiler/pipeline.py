"""The compiler from end to end: a plan and a checkpoint in, a library and its packed weights out."""

from dataclasses import dataclass
from pathlib import Path

from substrate.compiler.build import best_instruction_set, build_library
from substrate.compiler.cache import cached, content_digest
from substrate.compiler.emit import emit
from substrate.compiler.pack import PACKING_VERSION, pack_weights
from substrate.compiler.plan import Executable, Plan, row_bytes
from substrate.core.progress import Progress, silent
from substrate.models.tensors import Tensors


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
        return Executable(self.library, self.weights, plan.limits, plan.width, *sizes, plan.site_layout, place)


def compile_program(
    plan: Plan, tensors: Tensors, instruction_set: str | None = None, progress: Progress = silent
) -> Compiled:
    """Does only what the cache lacks."""
    instruction_set = instruction_set or best_instruction_set()
    library = build_library(emit(plan, instruction_set), instruction_set, progress)
    ingredients = [str(PACKING_VERSION), repr(plan.weights), *map(content_digest, tensors.files)]
    weights = cached("weights", ingredients, lambda path: pack_weights(plan, tensors, path, progress))
    return Compiled(plan, library, weights)
