"""From a checkpoint to a compiled model. All that is quick to check is checked before anything slow begins."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from substrate.backends.cpu.program import CpuProgram
from substrate.compiler.formats import BITS, PAGE_ROWS, WeightFormat, round_up
from substrate.compiler.pipeline import Compiled, compile_program
from substrate.compiler.plan import Plan, plan_program
from substrate.core.progress import Progress, silent
from substrate.models.architectures import build_network
from substrate.models.checkpoint import Checkpoint
from substrate.models.network import Network
from substrate.models.tensors import Tensors
from substrate.tasks.act.model import Policy
from substrate.tasks.act.observations import ObservationReader
from substrate.tasks.contract import Model
from substrate.tasks.embed.model import EmbeddingModel, Reranker
from substrate.tasks.embed.texts import TextReader
from substrate.tasks.generate.model import LanguageModel
from substrate.tasks.generate.prompts import PromptReader
from substrate.tasks.see.model import SightReader, VisionLanguageModel
from substrate.tasks.transcribe.grammar import Grammar
from substrate.tasks.transcribe.model import SpeechModel

# A processor cannot keep more than this busy, so a larger cache would only collect old prefixes.
_USEFUL_CACHE_TOKENS = 65_536
_LEAST_CACHE_TOKENS = 512


@dataclass(frozen=True)
class Blueprint:
    """A model whose config has been read, and whose weights have not."""

    checkpoint: Checkpoint
    network: Network
    plans: list[Plan]  # one for each of the network's graphs

    @staticmethod
    def read(source: str, weights: WeightFormat, progress: Progress = silent) -> "Blueprint":
        return Blueprint.of(Checkpoint.open(source, progress), weights)

    @staticmethod
    def of(checkpoint: Checkpoint, weights: WeightFormat) -> "Blueprint":
        network = build_network(checkpoint)
        return Blueprint(checkpoint, network, [plan_program(graph, BITS[weights]) for graph in network.graphs])

    @property
    def source(self) -> str:
        return self.checkpoint.source

    @property
    def context(self) -> int:
        return self.network.graph.context

    @property
    def fixed_bytes(self) -> int:
        return sum(plan.weights_bytes + plan.scratch_bytes for plan in self.plans)

    @property
    def page_bytes(self) -> int:
        """With its part of a sequence's cross-attention, which a job that has lost its pages keeps too."""
        plan = self.plans[0]
        return plan.page_bytes + 2 * plan.limits.memory_bytes * PAGE_ROWS // plan.limits.context

    @property
    def page_range(self) -> tuple[int, int]:
        """The fewest pages of cache that it can serve with, and the most that it has a use for."""
        limits = self.plans[0].limits
        if not limits.decodes:
            return 0, 0
        whole = round_up(limits.context, PAGE_ROWS) // PAGE_ROWS
        least = whole if limits.memory_bytes else min(whole + 1, _LEAST_CACHE_TOKENS // PAGE_ROWS)
        return least, max(_USEFUL_CACHE_TOKENS // PAGE_ROWS, whole + 1)

    def compile(self, progress: Progress = silent) -> list[Compiled]:
        tensors = Tensors(self.checkpoint, self.network.weights, progress)
        return [compile_program(plan, tensors, progress=progress) for plan in self.plans]

    def load(self, cache_pages: int, progress: Progress = silent) -> Model:
        make_model, reader = self._task()
        compiled = self.compile(progress)
        # A weights file is named by the hash of the checkpoint's weights and of the way they are packed.
        version = hashlib.sha256("".join(each.weights.name for each in compiled).encode()).hexdigest()[:12]
        return make_model(reader, version, *(CpuProgram(each, cache_pages) for each in compiled))

    def _task(self) -> tuple[Callable[..., Model], Any]:
        """The class of the model, and what reads its requests."""
        checkpoint, limits = self.checkpoint, self.plans[0].limits
        match self.network.kind:
            case "generate" if self.network.media_encoder:
                return VisionLanguageModel, SightReader(checkpoint)
            case "generate":
                return LanguageModel, PromptReader(checkpoint)
            case "embed":
                return EmbeddingModel, TextReader(checkpoint, limits)
            case "rerank":
                return Reranker, TextReader(checkpoint, limits)
            case "act":
                return Policy, ObservationReader(checkpoint)
            case "transcribe":
                return SpeechModel, Grammar(checkpoint, limits.tokens)
        raise TypeError(f"no compiled model can {self.network.kind}")
