"""Checks an observation against the checkpoint, and turns it into the network's rows. Nothing is ever guessed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from substrate.core.acting import Actions, ActRequest
from substrate.core.errors import RequestError, SubstrateError
from substrate.models.architectures.smolvla import Config, SmolVla
from substrate.models.checkpoint import Checkpoint
from substrate.models.tensors import Tensors
from substrate.tasks.act.cameras import Frame, short_name
from substrate.tasks.act.job import Floats
from substrate.tasks.act.processing import Processing
from substrate.tasks.media.patches import Patches
from substrate.tasks.tokenizer import Escaper, open_tokenizer

_MAX_TASK_CHARACTERS = 20_000
_LARGEST = 1e12  # of a normalised value: the squares of many such stay finite in float32


@dataclass(frozen=True, slots=True)
class Observation:
    frames: list[Frame]  # in the checkpoint's order
    tokens: list[int]  # of the whole prefix
    state_row: Floats
    noise: Floats


class ObservationReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.policy = policy = SmolVla(checkpoint.read_as("config.json", Config), checkpoint)
        self._processing = processing = Processing(checkpoint)
        cameras = processing.trained_cameras(policy.cameras)
        self.state_size = min(processing.trained_state_size() or policy.state_size, policy.config.max_state_dim)
        self.patches, self.cameras = Patches(policy.backbone), list(map(short_name, cameras))
        self.renames = {short_name(old): short_name(new) for old, new in processing.renames.items()}
        self.camera_units = [processing.units(camera, 3) for camera in cameras]
        self._state = processing.units("observation.state", self.state_size)
        self._action = processing.units("action", policy.action_size)
        own = processing.tokenizer_name not in (None, policy.config.vlm_model_name)
        self._tokenizer = open_tokenizer(
            checkpoint.named_by_config(processing.tokenizer_name or "") if own else policy.backbone_files
        )
        self._escaper = Escaper(self._tokenizer, [self._tokenizer.id_to_token(policy.backbone.image_token_id) or ""])
        self.max_tokens = min(processing.max_tokens or 2**31, policy.config.tokenizer_max_length)
        tensors = Tensors(checkpoint, weights := [policy.state_matrix, policy.state_bias])
        # The graph scales every row of the prefix, and the state's must not be.
        self._state_matrix, self._state_bias = (tensors.read(x) / math.sqrt(policy.text.hidden_size) for x in weights)
        # Other statistics give other actions, so they are part of the model's version.
        units = (x for each in (self._state, self._action, *self.camera_units) for x in (each.centre, each.spread))
        self.digest = b"".join(np.float64(x).tobytes() for x in units)

    def read(self, request: ActRequest) -> Observation:
        policy, mark = self.policy, self.policy.backbone.image_token_id
        tokens = [*[mark] * (len(self.cameras) * policy.image_rows), *self._tokens_of(request.task), mark]
        return Observation(self._frames_of(request), tokens, self._state_row(request.state), self._noise_of(request))

    def times(self) -> Floats:
        """The embedding of each step's time, which runs from 1 towards 0."""
        config, half = self.policy.config, self.policy.expert_width // 2
        times = np.float32(1 - np.arange(config.num_steps) / config.num_steps)
        turns = np.outer(times, 2 * np.pi / np.geomspace(config.min_period, config.max_period, half))
        return np.hstack([np.sin(turns), np.cos(turns)], dtype=np.float32)

    def actions(self, normalised: Floats) -> Actions:
        actions = normalised[:, : self.policy.action_size] * self._action.spread + self._action.centre
        if not np.abs(actions).max() <= np.finfo(np.float32).max:
            raise SubstrateError("the policy's actions are not finite; its weights or statistics may be damaged")
        chunk: Actions = actions.astype(np.float32).tolist()
        return chunk

    def _tokens_of(self, task: str) -> list[int]:
        if not task.strip():
            raise RequestError("the task is empty; say what the robot should do", param="task")
        task += "\n" if self._processing.ends_with_newline and not task.endswith("\n") else ""
        tokens = self._tokenizer.encode(self._escaper.text(task[:_MAX_TASK_CHARACTERS])).ids
        if len(tokens) > self.max_tokens or len(task) > _MAX_TASK_CHARACTERS:
            message = f"the task has at least {len(tokens)} tokens, and the policy takes {self.max_tokens}"
            raise RequestError(message, code="context_length_exceeded", param="task")
        if max(tokens, default=0) >= self.policy.text.vocab_size:
            raise RequestError("the task has a word that the tokenizer knows and the policy does not", param="task")
        return list(tokens)

    def _frames_of(self, request: ActRequest) -> list[Frame]:
        names = [name if request.renamed else self.renames.get(name, name) for name in map(short_name, request.cameras)]
        known = f"the policy's cameras are {', '.join(self.cameras)}"
        for name in self.cameras:
            if (count := names.count(name)) != 1:
                fault = "is given twice" if count else "is missing"
                raise RequestError(f"camera {name!r} {fault}; {known}", param=f"images.{name}")
        if unknown := set(names).difference(self.cameras):
            raise RequestError(f"there is no camera {min(unknown)[:200]!r}; {known}", param="images")
        given = dict(zip(names, request.cameras.values(), strict=True))
        return [Frame(name, given[name]) for name in self.cameras]

    def _state_row(self, state: Sequence[float]) -> Floats:
        if len(state) != (size := self.state_size):
            raise RequestError(f"the state has {len(state)} values, and the policy takes {size}", param="state")
        with np.errstate(all="ignore"):
            normalised = (np.array(state, np.float64) - self._state.centre) / self._state.spread
        if not (usable := np.abs(normalised) < _LARGEST).all():
            message = f"value {usable.argmin()} of the state is not finite, or is absurdly far from the training data"
            raise RequestError(message, param="state")
        return np.asarray(self._state_matrix[:, :size] @ normalised + self._state_bias, np.float32)

    def _noise_of(self, request: ActRequest) -> Floats:
        rows, size = self.policy.config.chunk_size, self.policy.config.max_action_dim
        if request.noise is None:
            return np.random.default_rng(request.seed and request.seed % 2**64).standard_normal(
                (rows, size), np.float32
            )
        fits = len(request.noise) == rows and all(len(row) == size for row in request.noise)
        if not (fits and np.abs(request.noise).max() < _LARGEST):
            raise RequestError(f"noise must be {rows} lists of {size} finite numbers", param="noise")
        return np.array(request.noise, np.float32)
