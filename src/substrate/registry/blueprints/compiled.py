"""From a checkpoint to a model that is compiled for the processor."""

from dataclasses import replace

from substrate.backends.cpu.libraries import build_pool
from substrate.backends.cpu.program import open_programs
from substrate.compiler.calibrate import sample_for
from substrate.compiler.formats import NEEDS_FP8, WeightFormat
from substrate.compiler.pipeline import Compiled, compile_program
from substrate.compiler.plan import Plan, Sizes
from substrate.core.errors import SetupError
from substrate.core.machine import has_several_numa_nodes
from substrate.core.progress import Progress, silent
from substrate.ipc.parcels import recipe
from substrate.models.checkpoint import Checkpoint
from substrate.models.tensors import Tensors
from substrate.registry.blueprints.contract import Built, Footprint
from substrate.registry.blueprints.network import NetworkBlueprint
from substrate.tasks.contract import Model, Programs
from substrate.tasks.tokenizer import encode_whole

# A processor cannot keep more than this busy, so a larger cache would only collect old prefixes.
_USEFUL_CACHE_TOKENS = 65_536


class CompiledBlueprint(NetworkBlueprint):
    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: WeightFormat | None,
        instruction_set: str | None = None,
        sizes: Sizes | None = None,
    ) -> None:
        if weights == "fp8":
            advice = "use int8, int4 or bf16, or serve its checkpoint with --device cuda"
            raise SetupError(f"{NEEDS_FP8}, and this would be compiled for a processor; {advice}", param="weights")
        super().__init__(checkpoint, weights, sizes)
        self._instruction_set = instruction_set

    def footprint(self, built: Built | None = None) -> Footprint:
        footprint = self.footprint_of(lambda plan: plan.weights_bytes + plan.scratch_bytes, _USEFUL_CACHE_TOKENS)
        is_shared = not has_several_numa_nodes()  # or else each engine has a copy in its own node's memory
        return replace(footprint, mapped_bytes=is_shared * sum(plan.weights_bytes for plan in self.plans))

    def sample_for(self, plan: Plan) -> list[int]:
        """The tokens that it is calibrated on, if it is."""
        if not plan.smoothings:
            return []
        tokenizer = (self._prompts.vocabulary if self.kind == "generate" else self._texts).tokenizer
        return sample_for(lambda text: encode_whole(tokenizer, text, framed=True), plan.limits)

    def compile(self, progress: Progress = silent) -> list[Compiled]:
        tensors = Tensors(self.checkpoint, self.network.weights, progress)
        return [compile_program(x, tensors, self.sample_for(x), self._instruction_set, progress) for x in self.plans]

    def build(self, progress: Progress = silent) -> Built:
        self.read_task()
        compiled, files = self.compile(progress), {"pool": build_pool(progress)}
        for index, each in enumerate(compiled):
            files |= {f"program-{index}": each.library, f"weights-{index}": each.weights}
        return Built(self.find_version(), files)

    def load(self, built: Built, cache_pages: int) -> Model:
        files = built.files
        compiled = (Compiled(plan, files[f"program-{i}"], files[f"weights-{i}"]) for i, plan in enumerate(self.plans))
        programs = recipe(open_programs, [each.executable for each in compiled], cache_pages, files["pool"])
        return self.read_task()(built.version, Programs(self.plans, programs))
