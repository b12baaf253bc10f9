"""A LoRA adapter as PEFT saves it, checked against the linear layers of its base."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import SetupError
from substrate.core.progress import Progress
from substrate.graph.ops import Weight
from substrate.models.checkpoint import ADAPTER_CONFIG, Checkpoint
from substrate.models.stored import FLOAT_TYPES, LARGEST, checked, list_safetensors
from substrate.models.tensors import spellings

MAX_RANK = 512
WEIGHTS_FILE = "adapter_model.safetensors"
MERGE_IT = "merge the adapter into its base with peft's merge_and_unload, and serve that as a model"

Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]

# With any of these, an adapter is more than two matrices for each layer.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "trainable_token_indices"),
    *("target_parameters", "layer_replication", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# The other ways to begin change the base's own weights, so the adapter is right only on top of that change.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica")
_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
# One of the base's own tensors, which PEFT saves for a head or an embedding, `modules_to_save` and `bias`.
_COPY = re.compile(r"(?:base_model\.model\.)?(?P<module>(?!.*\blora_).+?)(\.base_layer)?\.(?P<part>weight|bias)")
_MAX_WAYS = 2**22  # for all patterns together; a plain name is one
_REPEAT_WAYS = 32  # about where in a module's name a repetition can end
_INERT = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)  # an escape or a class, which hides no choice
TIED_HEADS = ("lm_head", "language_model.lm_head", "proj_out")  # which a graph knows by the name of its embedding
# An embedding never passes through BERT's pooler, nor a text through Gemma's vision tower.
_UNUSED = re.compile(r".*pooler\.dense|(model\.)?vision_tower\..*")


class Config(msgspec.Struct, frozen=True):
    r: int = 8
    lora_alpha: Alpha = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, Alpha] | None = None


class Lora:
    def __init__(self, checkpoint: Checkpoint, layers: Collection[Weight], progress: Progress) -> None:
        self.checkpoint = checkpoint
        self._refuse_variants(checkpoint.read_json(ADAPTER_CONFIG))
        self.config = checkpoint.read_as(ADAPTER_CONFIG, Config)
        try:
            self._ranks = ModulePatterns(self.config.rank_pattern or {}, self.config.r)
            self._alphas = ModulePatterns(self.config.alpha_pattern or {}, self.config.lora_alpha)
        except ValueError as error:
            raise SetupError(f"{checkpoint}: a rank_pattern or alpha_pattern {error}") from error
        self.file = checkpoint.fetch(WEIGHTS_FILE, progress)
        self.modules: dict[Weight, str] = {}  # the layers that it changes, and its own names for them
        self.copies: dict[str, tuple[str, tuple[int, ...]]] = {}  # each with the base's name for it, and its shape
        self._halves: dict[tuple[str, str], str] = {}
        by_name = {name.removesuffix(".weight"): layer.whole for layer in layers for name in spellings(layer.name)}
        for layer in layers:
            if layer.name.endswith("embed_tokens.weight"):
                by_name |= dict.fromkeys(TIED_HEADS, layer)
        self._stored = list_safetensors(str(checkpoint), self.file)
        for name, tensor in self._stored.items():
            shape, dtype = tensor.shape, tensor.dtype
            if not (parts := _NAME.fullmatch(name) or (_COPY.fullmatch(name) if shape and all(shape) else None)):
                raise self.misfit(name, f"is not the A or B of a linear layer, and cannot be applied; {MERGE_IT}")
            if dtype not in FLOAT_TYPES:
                raise self.misfit(name, f"is {dtype}; it must be BF16, F16 or F32")
            module = parts["module"]
            if parts.re is _COPY:
                if not _UNUSED.fullmatch(module):
                    self.copies[name] = f"{module}.{parts['part']}", shape
            elif module in by_name:
                self.modules[by_name[module]], self._halves[module, parts["half"]] = module, name
            elif "experts" in module.split("."):
                raise self.misfit(name, "is for an expert, which an adapter cannot change; merge it into its base")
            elif not _UNUSED.fullmatch(module):
                raise self.misfit(name, "is for a layer that the base does not have; is it for another base?")
        if not self.modules:
            raise SetupError(f"{checkpoint}: {self.file.name} holds no LoRA tensors")
        for layer, module in self.modules.items():
            self._check_shapes(layer, module)

    def read_tensor(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return checked(self.checkpoint, name, self._stored[name].floats(rows))

    def read(self, layer: Weight) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """A, [rank, inputs], with the adapter's scale in it; and B, [outputs, rank]."""
        module = self.modules[layer.whole]
        a, b = (self.read_tensor(self._halves[module, half]) for half in "AB")
        if (rank := self._ranks.value_for(module)) != len(a):
            raise self.misfit(self._halves[module, "A"], f"has rank {len(a)}, and {ADAPTER_CONFIG} says {rank}")
        a = a * np.float32(self._alphas.value_for(module) / (math.sqrt(rank) if self.config.use_rslora else rank))
        if float(np.abs(a).max()) * float(np.abs(b).max()) >= LARGEST:
            raise self.misfit(module, "is damaged: its A, its B and its alpha make huge weights together")
        return a, b[layer.outputs(0, layer.shape[0])]

    def misfit(self, name: str, fault: str) -> SetupError:
        return SetupError(f"{self.checkpoint}: {name[:300]} {fault}")

    def _refuse_variants(self, config: Mapping[str, Any]) -> None:
        plain: dict[str, tuple[object, ...]] = dict.fromkeys(_UNSUPPORTED, (None, False, [], {}))
        plain = {"peft_type": ("LORA",), "init_lora_weights": _PLAIN_STARTS} | plain
        for name, harmless in plain.items():
            if (value := config.get(name, harmless[0])) not in harmless:
                raise SetupError(f"{self.checkpoint}: {name} = {str(value)[:100]} is not supported; {MERGE_IT}")

    def _check_shapes(self, layer: Weight, module: str) -> None:
        if not ((a := self._halves.get((module, "A"))) and (b := self._halves.get((module, "B")))):
            raise self.misfit(module, "needs both a lora_A and a lora_B")
        rank = next(iter(self._stored[a].shape), 0)
        for name, needed in {a: (rank, layer.inputs), b: (layer.shape[0], rank)}.items():
            if (shape := self._stored[name].shape) != needed:
                raise self.misfit(name, f"has shape {shape}, not {needed}; is it for another base?")
        if not 1 <= rank <= MAX_RANK:
            raise self.misfit(a, f"has rank {rank}; the limit is {MAX_RANK}")


class ModulePatterns:
    """PEFT's way to give some modules a rank or an alpha of their own: regular expressions for the ends of their names.

    Python's matcher backtracks and cannot be stopped, so the ways that it might try are counted before it is run.
    """

    def __init__(self, values: Mapping[str, float], default: float) -> None:
        """Raises ValueError, with the rest of a sentence about a pattern."""
        if sum(map(_ways_of, values)) > _MAX_WAYS:
            raise ValueError("could take too long to match; use fewer repetitions, and repeat no group")
        try:
            self._values = [(re.compile(rf"(.*\.)?({pattern})"), value) for pattern, value in values.items()]
        except (re.error, OverflowError) as error:
            raise ValueError(f"is malformed: {error}") from error
        self._default = default

    def value_for(self, module: str) -> float:
        """The first pattern that fits counts."""
        return next((value for pattern, value in self._values if pattern.fullmatch(module)), self._default)


def _ways_of(pattern: str) -> float:
    if len(pattern) > 500:
        raise ValueError("is longer than the limit of 500 characters")
    bare = _INERT.sub("x", pattern).replace("(?:", "(")
    if re.search(r"\)[*+{]|\(\?[^=!<]", bare):  # a group's flags or comment could hide a repetition from this count
        return math.inf
    choices = math.prod(part.count("|") + 1 for part in re.split(r"[()]", bare))
    return float(min(choices * 2 ** bare.count("?") * _REPEAT_WAYS ** sum(map(bare.count, "*+{")), _MAX_WAYS + 1))
