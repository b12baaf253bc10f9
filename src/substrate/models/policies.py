"""What the configs of LeRobot's policies have in common. An option that is not applied here has only its off value."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from substrate.models.checkpoint import POLICY_STEPS, Checkpoint, folder_for_named
from substrate.models.config import Positive, Size

STATE, ENVIRONMENT, ACTION = "observation.state", "observation.environment_state", "action"
SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
_MAX_CAMERAS = 16

Count = Annotated[int, msgspec.Meta(ge=1, le=512)]


class Feature(msgspec.Struct, frozen=True):
    type: str
    shape: tuple[Size, ...]


class PolicyConfig(msgspec.Struct, frozen=True):
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    chunk_size: Count = 50
    n_action_steps: Count = 50
    n_obs_steps: Literal[1] = 1  # no history of observations is kept
    use_peft: Literal[False] = False

    def __post_init__(self) -> None:
        if len(self.cameras) > _MAX_CAMERAS:
            raise ValueError(f"input_features must have at most {_MAX_CAMERAS} cameras")

    @property
    def cameras(self) -> list[str]:
        return [name for name, feature in self.input_features.items() if feature.type == "VISUAL"]

    def size_of(self, name: str, most: int = 4096) -> int:
        given = self.output_features if name == ACTION else self.input_features
        if name not in given or len(given[name].shape) != 1 or given[name].shape[0] > most:
            raise ValueError(f"its features must have {name}, as a vector of at most {most} values")
        return given[name].shape[0]


class RtcConfig(msgspec.Struct, frozen=True):
    """Of real-time chunking, with LeRobot's defaults."""

    enabled: bool = True
    mode: Literal["guided", "trained"] = "guided"
    prefix_attention_schedule: Literal["ZEROS", "ONES", "LINEAR", "EXP"] = "LINEAR"
    max_guidance_weight: Positive = 10.0
    execution_horizon: Count = 10


class FlowConfig(PolicyConfig, frozen=True):
    """Of a policy that turns noise into actions."""

    max_state_dim: Count = 32
    max_action_dim: Count = 32
    tokenizer_max_length: Count = 48
    min_period: Positive = 4e-3
    max_period: Positive = 4.0
    rtc_config: RtcConfig | None = None
    rtc_training_max_delay: Annotated[int, msgspec.Meta(ge=0, le=512)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.size_of(STATE, self.max_state_dim)
        self.size_of(ACTION, self.max_action_dim)
        if not self.cameras:
            raise ValueError("input_features must have a camera")
        if self.rtc.enabled and self.rtc.mode == "trained" and not self.rtc_training_max_delay:
            raise ValueError("the mode 'trained' of rtc_config needs an rtc_training_max_delay")

    @property
    def rtc(self) -> RtcConfig:
        return self.rtc_config or RtcConfig()


class _Names(msgspec.Struct):
    tokenizer_name: str | None = None


class _NamingStep(msgspec.Struct):
    config: _Names = msgspec.field(default_factory=_Names)


class _NamingSteps(msgspec.Struct):
    steps: list[_NamingStep]


def named_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """What a policy reads of its backbone and its tokenizer, by the names under which a copy of it finds them."""
    if not checkpoint.has(POLICY_STEPS):
        return {}
    sources = [step.config.tokenizer_name for step in checkpoint.read_as(POLICY_STEPS, _NamingSteps).steps]
    if (config := checkpoint.read_json("config.json")).get("type") == "smolvla":
        sources.append(str(config.get("vlm_model_name", SMOLVLM)))
    files: dict[str, Path] = {}
    for source in filter(None, sources):
        named = checkpoint.named_by_config(source, newest=False)
        is_inside = named.folder == checkpoint.folder / source and not source.startswith("/") and ".." not in source
        folder = Path(source if is_inside else folder_for_named(source))
        files |= {str(folder / name): path for name, path in named.settings_files().items()}
    return files
