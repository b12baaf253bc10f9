"""From a source to a model that can serve. All that is quick to check is checked before anything slow begins."""

from collections.abc import Sequence
from dataclasses import dataclass

from substrate.backends.cpu.program import CpuProgram
from substrate.compiler.formats import BITS, PAGE_ROWS, WeightFormat
from substrate.compiler.pipeline import Compiled, compile_program
from substrate.compiler.plan import Plan, plan_program
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.graph.ops import Graph, weights_of
from substrate.models.architectures import build_graph
from substrate.models.checkpoint import Checkpoint
from substrate.models.tensors import Tensors
from substrate.tasks.generate.model import LanguageModel
from substrate.tasks.generate.prompts import PromptReader

_SERVER_BYTES = 200 * 2**20  # Python, its libraries and the tokenizers
# A processor cannot keep more than this busy, so a larger cache would only collect old prefixes.
_USEFUL_CACHE_TOKENS = 65_536
_LEAST_CACHE_TOKENS = 512


@dataclass(frozen=True)
class Blueprint:
    """A model whose config has been read, and whose weights have not."""

    checkpoint: Checkpoint
    graph: Graph
    plan: Plan

    @staticmethod
    def read(source: str, weights: WeightFormat, progress: Progress = silent) -> "Blueprint":
        checkpoint = Checkpoint.open(source, progress)
        graph = build_graph(checkpoint)
        return Blueprint(checkpoint, graph, plan_program(graph, BITS[weights]))

    def compile(self, progress: Progress = silent) -> Compiled:
        return compile_program(self.plan, Tensors(self.checkpoint, weights_of(self.graph), progress), progress=progress)

    def load(self, cache_pages: int, progress: Progress = silent) -> LanguageModel:
        reader, compiled = PromptReader(self.checkpoint), self.compile(progress)
        return LanguageModel(CpuProgram(compiled, cache_pages), reader, self.graph.context, compiled.version)


def share_memory(blueprints: Sequence[Blueprint], memory: int) -> list[int]:
    """Each model's pages of cache: equal parts of what the weights leave."""
    least = [min(each.graph.context + PAGE_ROWS, _LEAST_CACHE_TOKENS) // PAGE_ROWS for each in blueprints]
    needed = _SERVER_BYTES + sum(
        each.plan.weights_bytes + each.plan.scratch_bytes + pages * each.plan.page_bytes
        for each, pages in zip(blueprints, least, strict=True)
    )
    if needed > memory:
        names = " with ".join(each.checkpoint.source for each in blueprints) or "the server"
        raise SetupError(
            f"{names} needs {needed / 2**30:.2f} GiB of memory, and there is {memory / 2**30:.2f} GiB; "
            "try --weights int4, a smaller model or a higher --memory"
        )
    return [
        min(
            pages + (memory - needed) // len(blueprints) // each.plan.page_bytes,
            max(_USEFUL_CACHE_TOKENS, each.graph.context + PAGE_ROWS) // PAGE_ROWS,
        )
        for each, pages in zip(blueprints, least, strict=True)
    ]
