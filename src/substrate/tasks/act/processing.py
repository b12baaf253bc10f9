"""A LeRobot checkpoint's own steps before and after the network. One that is not known here refuses the checkpoint."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import SetupError
from substrate.models.architectures.smolvla import Feature
from substrate.models.checkpoint import Checkpoint
from substrate.models.stored import list_safetensors

_BEFORE, _AFTER = "policy_preprocessor.json", "policy_postprocessor.json"
_HARMLESS = {"to_batch_processor", "device_processor"}
_KNOWN = {
    _BEFORE: {
        "rename_observations_processor",
        "smolvla_new_line_processor",
        "tokenizer_processor",
        "normalizer_processor",
    },
    _AFTER: {"unnormalizer_processor"},
}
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


class _Step(msgspec.Struct):
    registry_name: str | None = None
    by_class: str | None = msgspec.field(name="class", default=None)
    config: _Settings = msgspec.field(default_factory=_Settings)
    state_file: str | None = None


class _Pipeline(msgspec.Struct):
    steps: list[_Step]


@dataclass(frozen=True, slots=True)
class Units:
    """A value in the robot's units is `centre + spread × normalised`."""

    centre: NDArray[Any] | float = 0.0
    spread: NDArray[Any] | float = 1.0


class Processing:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._steps = self._read(_BEFORE) | self._read(_AFTER)
        self.ends_with_newline = "smolvla_new_line_processor" in self._steps
        self.renames = self._steps.get("rename_observations_processor", _Step()).config.rename_map
        tokenizer = self._steps.get("tokenizer_processor", _Step()).config
        self.tokenizer_name, self.max_tokens = tokenizer.tokenizer_name, tokenizer.max_length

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
        return Units(first + span / 2, span / 2)

    def _read(self, file: str) -> dict[str, _Step]:
        if not self._checkpoint.has(file):
            advice = "LeRobot's migrate_policy_normalization makes it for an older checkpoint"
            raise SetupError(f"{self._checkpoint}: {file}, with its normalisation statistics, is missing; {advice}")
        steps: dict[str, _Step] = {}
        for step in self._checkpoint.read_as(file, _Pipeline).steps:
            name = step.registry_name or step.by_class or ""
            if name not in _HARMLESS and (name not in _KNOWN[file] or name in steps):
                raise SetupError(f"{self._checkpoint}: {file}: the step {name!r} is not supported there")
            steps[name] = step
        return steps

    def _stored(self, step: _Step | None) -> dict[str, NDArray[Any]]:
        if not (step and step.state_file):
            return {}
        stored = list_safetensors(str(self._checkpoint), self._checkpoint.fetch(step.state_file))
        return {
            name: x.floats() if x.dtype.startswith(("BF", "F8")) else np.array(x.read(...))
            for name, x in stored.items()
        }

    def _statistic(self, step: _Step, feature: str, name: str, size: int) -> NDArray[np.float64]:
        if (values := self._stored(step).get(f"{feature}.{name}")) is None:
            raise self._missing(feature)
        usable = values.size == size
        if not (usable and np.isfinite(values := values.astype(np.float64).ravel()).all()):
            raise SetupError(f"{self._checkpoint}: the statistic {feature}.{name} must be {size} finite numbers")
        return values

    def _missing(self, feature: str) -> SetupError:
        advice = "a base model gets them when it is fine-tuned on a robot's data"
        return SetupError(f"{self._checkpoint}: it has no normalisation statistics for {feature}; {advice}")
