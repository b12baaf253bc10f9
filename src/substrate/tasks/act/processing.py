"""A LeRobot checkpoint's own steps before and after the network. One that is not known here refuses the checkpoint."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import SetupError
from substrate.models.checkpoint import POLICY_STEPS, Checkpoint
from substrate.models.policies import Feature
from substrate.models.stored import list_safetensors

_BEFORE, _AFTER = POLICY_STEPS, "policy_postprocessor.json"
_HARMLESS = {"device_processor", "to_batch_processor"}
_HARMLESS |= {f"to_batch_processor_{part}" for part in ("action", "observation", "complementary_data")}
_RELATIVE, _ABSOLUTE = "relative_actions_processor", "absolute_actions_processor"
# The steps that each type of policy may have. Those of one tuple must come in its order.
_OF_THE_STATE = "rename_observations_processor", _RELATIVE, "normalizer_processor"
_KNOWN_BEFORE: dict[str, list[tuple[str, ...]]] = {
    "smolvla": [_OF_THE_STATE, ("smolvla_new_line_processor", "tokenizer_processor")],
    "pi05": [(*_OF_THE_STATE, "pi05_prepare_state_tokenizer_processor_step", "tokenizer_processor")],
    "act": [_OF_THE_STATE],
}
_KNOWN_AFTER: list[tuple[str, ...]] = [("unnormalizer_processor", _ABSOLUTE)]
# The two statistics that each mode brings to -1 and 1; or, for the first, that are the centre and the spread.
_STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


class _Settings(msgspec.Struct):
    rename_map: dict[str, str] = {}
    max_length: int | None = None
    tokenizer_name: str | None = None
    eps: float = 1e-8
    features: dict[str, Feature] = {}
    norm_map: dict[str, str] = {}
    normalize_observation_keys: list[str] | None = None
    enabled: bool = False
    exclude_joints: list[str] | None = None
    action_names: list[str] | None = None
    task_key: Literal["task"] = "task"
    include_state_in_prompt: Literal[True] = True
    float_dtype: Literal["float32", "float", "float64", "double"] | None = None


class _Step(msgspec.Struct):
    registry_name: str | None = None
    by_class: str | None = msgspec.field(name="class", default=None)
    config: dict[str, Any] = {}
    state_file: str | None = None


@dataclass(frozen=True, slots=True)
class _Known:
    config: _Settings
    state_file: str | None = None


class _Pipeline(msgspec.Struct):
    steps: list[_Step]


@dataclass(frozen=True, slots=True)
class Units:
    """A value in the robot's units is `origin + spread × (normalised - level)`."""

    origin: NDArray[Any] | float = 0.0
    spread: NDArray[Any] | float = 1.0
    level: float = 0.0

    @property
    def middle(self) -> NDArray[Any] | float:
        return self.origin - self.spread * self.level

    def normalised(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Rounded as LeRobot rounds it, since π0.5 sorts the result into bins."""
        given, origin, spread = (np.asarray(each, np.float32) for each in (values, self.origin, self.spread))
        return np.asarray((given - origin) / spread + self.level, np.float32)

    def restored(self, normalised: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(normalised * self.spread + self.middle, np.float64)


class Processing:
    def __init__(self, checkpoint: Checkpoint, policy_type: str) -> None:
        self._checkpoint, self.owner, self.policy_type = checkpoint, str(checkpoint), policy_type
        self._steps = self._read(_BEFORE, _KNOWN_BEFORE[policy_type]) | self._read(_AFTER, _KNOWN_AFTER)
        self.renames = self._settings("rename_observations_processor").rename_map
        tokenizer = self._settings("tokenizer_processor")
        self.tokenizer_name, self.max_tokens = tokenizer.tokenizer_name, tokenizer.max_length

    def has(self, step: str) -> bool:
        return step in self._steps

    def relative_joints(self, size: int) -> list[bool]:
        """Whether each value of an action is counted from the state's."""
        settings = self._settings(_RELATIVE)
        if settings.enabled != self._settings(_ABSOLUTE).enabled:
            raise SetupError(f"{self._checkpoint}: {_RELATIVE} and {_ABSOLUTE} must both be enabled, or neither")
        names = [*(settings.action_names or ()), *[""] * size][:size]
        excluded = [word.lower() for word in settings.exclude_joints or () if word]
        return [settings.enabled and not any(word in name.lower() for word in excluded) for name in names]

    def trained_cameras(self, declared: list[str]) -> list[str]:
        """Fine-tuning keeps the base model's list, and leaves out or masks the cameras that its data lacks."""
        seen = {name.rpartition(".")[0] for name in self._stored(self._steps.get("normalizer_processor"))}
        trained = [name for name in declared if name in seen or name in self.renames.values()]
        return trained or [name for name in declared if ".empty_camera_" not in name]

    def trained_state_size(self) -> int | None:
        """It likewise keeps the base model's shape."""
        stored = self._stored(self._steps.get("normalizer_processor"))
        names = (f"observation.state.{name}" for name, _ in _STATISTICS.values())
        return next((int(stored[name].size) for name in names if name in stored), None)

    def units(self, feature: str, size: int) -> Units:
        step = self._steps.get("unnormalizer_processor" if feature == "action" else "normalizer_processor")
        if not step or feature not in step.config.features:
            raise self._missing(feature)
        mode = step.config.norm_map.get(step.config.features[feature].type)
        only = step.config.normalize_observation_keys
        if mode in (None, "IDENTITY") or (only is not None and feature not in (*only, "action")):
            return Units()
        if mode not in _STATISTICS:
            raise SetupError(f"{self._checkpoint}: the normalisation {mode!r} is not supported")
        first, second = (self._statistic(step, feature, name, size) for name in _STATISTICS[mode])
        if mode == "MEAN_STD":
            return Units(first, second if feature == "action" else second + step.config.eps)
        span = np.where(first == second, step.config.eps, second - first)
        return Units(first, span / 2, -1.0)

    def _settings(self, step: str) -> _Settings:
        return self._steps[step].config if self.has(step) else _Settings()

    def _read(self, file: str, known: list[tuple[str, ...]]) -> dict[str, _Known]:
        if not self._checkpoint.has(file):
            advice = "LeRobot's migrate_policy_normalization makes it for an older checkpoint"
            raise SetupError(f"{self._checkpoint}: {file}, with its normalisation statistics, is missing; {advice}")
        steps: dict[str, _Known] = {}
        for step in self._checkpoint.read_as(file, _Pipeline).steps:
            name = step.registry_name or step.by_class or ""
            if name not in _HARMLESS and not any(name in order for order in known):
                raise SetupError(f"{self._checkpoint}: {file}: the step {name!r} is not supported there")
            known = [order[order.index(name) + 1 :] if name in order else order for order in known]
            try:
                steps[name] = _Known(msgspec.convert(step.config, _Settings), step.state_file)
            except msgspec.ValidationError as error:
                raise SetupError(f"{self._checkpoint}: {file}: the step {name!r}: {error}") from error
        return steps

    def _stored(self, step: _Known | None) -> dict[str, NDArray[Any]]:
        if not (step and step.state_file):
            return {}
        stored = list_safetensors(str(self._checkpoint), self._checkpoint.fetch(step.state_file))
        return {
            name: x.floats() if x.dtype.startswith(("BF", "F8")) else np.array(x.read(...))
            for name, x in stored.items()
        }

    def _statistic(self, step: _Known, feature: str, name: str, size: int) -> NDArray[np.float64]:
        if (values := self._stored(step).get(f"{feature}.{name}")) is None:
            raise self._missing(feature)
        usable = values.size == size
        if not (usable and np.isfinite(values := values.astype(np.float64).ravel()).all()):
            raise SetupError(f"{self._checkpoint}: the statistic {feature}.{name} must be {size} finite numbers")
        return values

    def _missing(self, feature: str) -> SetupError:
        advice = "a base model gets them when it is fine-tuned on a robot's data"
        return SetupError(f"{self._checkpoint}: it has no normalisation statistics for {feature}; {advice}")
