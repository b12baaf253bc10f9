"""What a checkpoint's sentence-transformers files say: how tokens are pooled, and how much of a text is read."""

import math
from dataclasses import dataclass
from pathlib import PurePath

import msgspec

from substrate.core.errors import SetupError
from substrate.graph.ops import Pooling
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import MAX_POSITIONS, Positions

# Each mode's name, its flag in older files, and our name for it.
_MODES: list[tuple[str, str, Pooling]] = [
    ("cls", "cls_token", "first"),
    ("lasttoken", "lasttoken", "last"),
    ("mean", "mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt"),
    ("weightedmean", "weightedmean_tokens", "weighted_mean"),
    ("max", "max_tokens", "max"),
]


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Reading(msgspec.Struct):
    max_seq_length: Positions | None = None
    do_lower_case: bool = False


class _Prompts(msgspec.Struct):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None


class _Tokenizer(msgspec.Struct):
    model_max_length: float | None = None  # 1e30 stands for no limit


@dataclass(frozen=True)
class Sentences:
    pooling: Pooling
    normalized: bool
    max_length: int
    lower_case: bool
    prefix: str  # the default prompt, which goes before every text
    prompts: dict[str, str]  # that a request may name instead


def read_sentences(checkpoint: Checkpoint) -> Sentences:
    """A checkpoint without these files is mean-pooled and not normalised, as that library would do it."""
    modules = checkpoint.read_as("modules.json", list[_Module]) if checkpoint.has("modules.json") else []
    paths = {module.type.rpartition(".")[2]: module.path for module in modules}
    if other := next((name for name in paths if name not in ("Transformer", "Pooling", "Normalize")), None):
        raise SetupError(f"{checkpoint}: modules.json has a {other} module; only Pooling and Normalize are supported")
    reading = checkpoint.read_as("sentence_bert_config.json", _Reading, optional=True)
    prompts = checkpoint.read_as("config_sentence_transformers.json", _Prompts, optional=True)
    tokenizer = checkpoint.read_as("tokenizer_config.json", _Tokenizer, optional=True)
    if (chosen := prompts.default_prompt_name) and chosen not in prompts.prompts:
        raise SetupError(f"{checkpoint}: config_sentence_transformers.json has no prompt named {chosen!r}, its default")
    prefix = prompts.prompts[chosen] if chosen else ""
    pooling, pools_prompt = _read_pooling(checkpoint, paths["Pooling"]) if "Pooling" in paths else ("mean", True)
    if prefix and not pools_prompt:
        raise SetupError(f"{checkpoint}: leaving the default prompt out of the pooling is not supported")
    return Sentences(
        pooling=pooling,
        normalized="Normalize" in paths,
        max_length=reading.max_seq_length or int(max(2, min(MAX_POSITIONS, tokenizer.model_max_length or math.inf))),
        lower_case=reading.do_lower_case,
        prefix=prefix,
        prompts={name: text for name, text in prompts.prompts.items() if pools_prompt or not text},
    )


def _read_pooling(checkpoint: Checkpoint, folder: str) -> tuple[Pooling, bool]:
    """And whether it covers a prompt's tokens."""
    name = str(PurePath(PurePath(folder).name, "config.json"))
    settings = checkpoint.read_json(name)
    named = settings.get("pooling_mode")
    modes = [ours for mode, flag, ours in _MODES if named in (mode, [mode]) or settings.get(f"pooling_mode_{flag}")]
    if len(modes) != 1:
        raise SetupError(f"{checkpoint}: {name} must choose one of {', '.join(mode for mode, _, _ in _MODES)}")
    return modes[0], settings.get("include_prompt") is not False
