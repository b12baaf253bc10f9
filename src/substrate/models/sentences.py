"""What a checkpoint's sentence-transformers files say: how a text is read and pooled, and what follows."""

import math
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

import msgspec

from substrate.core.errors import SetupError
from substrate.graph.ops import Pooling
from substrate.models.checkpoint import DENSE_FOLDERS, Checkpoint
from substrate.models.config import MAX_POSITIONS, Positions, Size, Token

_MODULES = "Pooling", "Dense", "Normalize", "LogitScore"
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
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


class _Tokenizer(msgspec.Struct):
    model_max_length: float | None = None  # 1e30 stands for no limit


class Dense(msgspec.Struct, frozen=True):
    out_features: Size
    bias: bool = True
    activation_function: Literal["torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"] = (
        "torch.nn.modules.activation.Tanh"
    )
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None
    folder: str = ""


class Answers(msgspec.Struct, frozen=True):
    """A language model's tokens for a document that is relevant, and for one that is not."""

    true_token_id: Token
    false_token_id: Token | None = None


@dataclass(frozen=True)
class Sentences:
    pooling: Pooling
    after_pooling: tuple[Dense | None, ...]  # None normalises
    answers: Answers | None
    max_length: int
    lower_case: bool
    prefix: str  # the default prompt, which goes before every text
    prompts: dict[str, str]  # that a request may name instead

    @property
    def normalized(self) -> bool:
        return self.after_pooling[-1:] == (None,)


def read_sentences(checkpoint: Checkpoint) -> Sentences:
    """A checkpoint without these files is mean-pooled and not normalised, as that library would do it."""
    modules = checkpoint.read_as("modules.json", list[_Module]) if checkpoint.has("modules.json") else []
    listed = [(module.type.rpartition(".")[2], module.path) for module in modules]
    paths = dict(listed)
    if other := next((name for name in paths if name not in ("Transformer", *_MODULES)), None):
        raise SetupError(f"{checkpoint}: modules.json has a {other} module; these are supported: {', '.join(_MODULES)}")
    reading = checkpoint.read_as("sentence_bert_config.json", _Reading, optional=True)
    prompts = checkpoint.read_as("config_sentence_transformers.json", _Prompts, optional=True)
    tokenizer = checkpoint.read_as("tokenizer_config.json", _Tokenizer, optional=True)
    if (chosen := prompts.default_prompt_name) and chosen not in prompts.prompts:
        raise SetupError(f"{checkpoint}: config_sentence_transformers.json has no prompt named {chosen!r}, its default")
    named = {name: text or "" for name, text in prompts.prompts.items()}
    if named:  # with none at all, a model may still need some, as E5 does
        named = {"query": "", "document": named.get("passage") or named.get("corpus") or ""} | named
    prefix = named[chosen] if chosen else ""
    pooling, pools_prompt = _read_pooling(checkpoint, paths["Pooling"]) if "Pooling" in paths else ("mean", True)
    if prefix and not pools_prompt:
        raise SetupError(f"{checkpoint}: leaving the default prompt out of the pooling is not supported")
    return Sentences(
        pooling=pooling,
        after_pooling=tuple(
            _read_dense(checkpoint, path) if name == "Dense" else None for name, path in listed if name in _MODULES[1:3]
        ),
        answers=checkpoint.read_as("1_LogitScore/config.json", Answers) if "LogitScore" in paths else None,
        max_length=reading.max_seq_length or int(max(2, min(MAX_POSITIONS, tokenizer.model_max_length or math.inf))),
        lower_case=reading.do_lower_case,
        prefix=prefix,
        prompts={name: text for name, text in named.items() if pools_prompt or not text},
    )


def _read_dense(checkpoint: Checkpoint, folder: str) -> Dense:
    if folder not in DENSE_FOLDERS:
        raise SetupError(f"{checkpoint}: modules.json has a Dense module that is not in {' or '.join(DENSE_FOLDERS)}")
    return msgspec.structs.replace(checkpoint.read_as(f"{folder}/config.json", Dense), folder=folder)


def _read_pooling(checkpoint: Checkpoint, folder: str) -> tuple[Pooling, bool]:
    """And whether it covers a prompt's tokens."""
    name = str(PurePath(PurePath(folder).name, "config.json"))
    settings = checkpoint.read_json(name)
    named = settings.get("pooling_mode")
    modes = [ours for mode, flag, ours in _MODES if named in (mode, [mode]) or settings.get(f"pooling_mode_{flag}")]
    if len(modes) != 1:
        raise SetupError(f"{checkpoint}: {name} must choose one of {', '.join(mode for mode, _, _ in _MODES)}")
    return modes[0], settings.get("include_prompt") is not False
