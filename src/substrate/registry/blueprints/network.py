"""What the blueprints of our own compiler share, whichever device they are for: graphs, plans and a task."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from substrate.compiler.formats import BITS, PAGE_ROWS, WeightFormat, default_format
from substrate.compiler.plan import Plan, Sizes, plan_program
from substrate.core.progress import Progress, silent
from substrate.core.versions import version_of
from substrate.engine.decoder import queue_of
from substrate.engine.states import STATES_HELD
from substrate.models.architectures import build_network
from substrate.models.checkpoint import Checkpoint
from substrate.models.tensors import Tensors
from substrate.registry.blueprints.contract import Blueprint, Footprint, Sites
from substrate.registry.defaults import sampling_of
from substrate.store.cache import content_digest
from substrate.tasks.act.flows import flow_reader
from substrate.tasks.act.model import FlowPolicy
from substrate.tasks.classify.images import CompiledImageClassifier, PatchReader
from substrate.tasks.classify.scores import Scorer
from substrate.tasks.classify.texts import TextClassifier
from substrate.tasks.contract import Model, Programs
from substrate.tasks.embed.model import EmbeddingModel, Reranker
from substrate.tasks.embed.texts import TextReader
from substrate.tasks.generate.model import LanguageModel
from substrate.tasks.generate.prompts import PromptReader
from substrate.tasks.generate.vocabulary import Vocabulary
from substrate.tasks.transcribe.settings import SpeechReader
from substrate.tasks.vision_language.model import VisionLanguageModel, VisionPromptReader

_LEAST_CACHE_TOKENS = 512
_FAIR_CACHE_TOKENS = 4096
_BYTES_FOR_A_TOKEN = 500  # in a tokenizer


class NetworkBlueprint(Blueprint):
    def __init__(self, checkpoint: Checkpoint, weights: WeightFormat | None, sizes: Sizes | None = None) -> None:
        self.checkpoint, self.network = checkpoint, build_network(checkpoint)
        default = default_format(checkpoint.code_bits())  # which also refuses a quantisation that cannot be read
        self.kind, self.weights = self.network.kind, weights or default
        bits = self._stored_bits(BITS[self.weights])
        self.plans = [plan_program(graph, bits, sizes, weights == "fp8") for graph in self.network.graphs]
        self.context = self.network.graph.context if self.network.graph.decodes else 0
        self._make_model: Callable[[str, Programs], Model] | None = None

    @property
    def sites(self) -> Sites:
        """A policy has none: LeRobot's adapters replace whole layers and statistics too."""
        return {} if self.kind == "act" else {plan.site_layout: list(plan.sites) for plan in self.plans}

    @property
    def sampling(self) -> Mapping[str, Any]:
        return sampling_of(self.checkpoint) if self.kind == "generate" else {}

    @property
    def text_vocabulary(self) -> Vocabulary | None:
        return self._prompts.vocabulary if self.kind == "generate" else None

    def footprint_of(self, bytes_of: Callable[[Plan], int], useful_tokens: int) -> Footprint:
        kept = _BYTES_FOR_A_TOKEN * max(plan.limits.tokens for plan in self.plans)
        fixed = sum(map(bytes_of, self.plans))
        if not (limits := self.plans[0].limits).decodes:
            return Footprint(kept, fixed)
        # With its part of a sequence's cross-attention, which a job that has lost its pages keeps too.
        page_bytes = sum(plan.page_bytes for plan in self.plans if plan.limits.decodes)
        page_bytes += 2 * limits.cross_kv_bytes * PAGE_ROWS // limits.context
        pages_for, tables = queue_of(limits, PAGE_ROWS).pages_for, len(limits.windows)
        whole = pages_for(limits.context)
        least, fair = (
            whole if limits.cross_kv_bytes else min(whole + tables, pages_for(tokens))
            for tokens in (_LEAST_CACHE_TOKENS, _FAIR_CACHE_TOKENS)
        )
        most = max(useful_tokens // PAGE_ROWS * tables, whole + tables)
        most += limits.max_samples * STATES_HELD * limits.state_pages
        return Footprint(kept, fixed, page_bytes, least, fair, most)

    def find_version(self, progress: Progress = silent) -> str:
        files = Tensors(self.checkpoint, self.network.weights, progress).files
        return version_of([self.checkpoint.settings_digest(), str(self.weights), *map(content_digest, files)])

    def read_task(self) -> Callable[[str, Programs], Model]:
        """Reads the tokenizer and its like, once. What it returns makes the model from its version and programs."""
        self._make_model = self._make_model or self._task()
        return self._make_model

    def _stored_bits(self, bits: int) -> int:
        return bits

    @cached_property
    def _prompts(self) -> PromptReader:
        return (VisionPromptReader if self.network.media_encoder else PromptReader)(self.checkpoint)

    @cached_property
    def _texts(self) -> TextReader:
        return TextReader(self.checkpoint, self.plans[0].limits)

    def _task(self) -> Callable[[str, Programs], Model]:
        checkpoint, limits = self.checkpoint, self.plans[0].limits
        match self.kind:
            case "generate" if isinstance(self._prompts, VisionPromptReader):
                return partial(VisionLanguageModel, self._prompts)
            case "generate":
                return partial(LanguageModel, self._prompts)
            case "embed":
                return partial(EmbeddingModel, self._texts)
            case "rerank":
                return partial(Reranker, self._texts)
            case "classify" if limits.needs_features:
                return partial(CompiledImageClassifier, PatchReader(checkpoint), Scorer(checkpoint))
            case "classify":
                return partial(TextClassifier, self._texts, Scorer(checkpoint))
            case "act":
                return partial(FlowPolicy, flow_reader(checkpoint))
            case "transcribe":
                from substrate.tasks.transcribe.model import SpeechModel  # only speech needs PyAV

                return partial(SpeechModel, SpeechReader(checkpoint, limits.tokens))
        raise TypeError(f"no compiled model can {self.kind}")
