"""A model's `defaults`: the fields that apply when a request leaves them out.

The request wins, then what the operator has set, and then the sampling in the checkpoint's generation_config.json.
The ranges here are those of a request's own fields too.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.core.requests import Kind
from substrate.core.speaking import MAX_SPEED, MIN_SPEED
from substrate.models.checkpoint import Checkpoint

Temperature = Annotated[float, Meta(ge=0, le=2)]
TopK = Annotated[int, Meta(ge=-1)]
Share = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1000)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=64)]
ThinkingBudget = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # as in vLLM, -1 is no limit
PromptName = Annotated[str, Meta(max_length=1000)]
Instruction = Annotated[str, Meta(max_length=10_000)]
VoiceName = Annotated[str, Meta(max_length=200)]
Speed = Annotated[float, Meta(ge=MIN_SPEED, le=MAX_SPEED)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Defaults(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: Stops | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: ThinkingBudget | None = None
    truncate: bool | None = None
    prompt_name: PromptName | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    instruction: Instruction | None = None
    language: Annotated[str, Meta(max_length=100)] | None = None
    prompt: Annotated[str, Meta(max_length=4096)] | None = None
    threshold: Share | None = None
    voice: VoiceName | None = None
    speed: Speed | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def check(self, kind: Kind) -> None:
        known = _BY_KIND.get(kind, ())
        if senseless := [name for name in self.fields if name not in known]:
            message = (
                f"a model of the kind {kind} takes no default {senseless[0]}; it takes {', '.join(known) or 'none'}"
            )
            raise SetupError(message, param="defaults")
        if kind == "transcribe" and (self.temperature or 0) > 1:
            raise SetupError("a speech model's temperature is from 0 to 1", param="defaults")


_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
_BY_KIND: dict[Kind, tuple[str, ...]] = {
    "generate": (
        *_SAMPLING,
        "presence_penalty",
        "frequency_penalty",
        "seed",
        "max_tokens",
        "stop",
        "reasoning_effort",
        "thinking_token_budget",
    ),
    "embed": ("truncate", "prompt_name", "dimensions"),
    "rerank": ("truncate", "instruction"),
    "classify": ("truncate",),
    "transcribe": ("language", "prompt", "temperature"),
    "speak": ("voice", "speed"),
    "detect": ("threshold",),
}


def sampling_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a language model's authors chose. As in transformers, `do_sample: false` is greedy."""
    config, fields = checkpoint.read_json("generation_config.json", optional=True), dict[str, Any]()
    for name in _SAMPLING:
        try:
            fields |= msgspec.convert({name: config.get(name)}, Defaults, strict=False).fields
        except msgspec.ValidationError as error:
            log.warning("%s: %s in generation_config.json is passed over: %s", checkpoint, name, error)
    return fields | ({"temperature": 0.0} if config.get("do_sample") is False else {})
