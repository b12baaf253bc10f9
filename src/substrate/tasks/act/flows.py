"""Turns an observation into the rows that a flow policy reads: SmolVLA or π0.5."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from substrate.core.acting import ActRequest
from substrate.core.errors import RequestError, SetupError
from substrate.models.architectures import pi05, smolvla
from substrate.models.architectures.idefics3 import VisionConfig
from substrate.models.checkpoint import Checkpoint
from substrate.models.policies import STATE, FlowConfig
from substrate.models.tensors import Tensors
from substrate.tasks.act.cameras import CameraImage
from substrate.tasks.act.chunking import Floats, Guidance
from substrate.tasks.act.observations import LARGEST, ObservationReader
from substrate.tasks.act.processing import Processing
from substrate.tasks.media.patches import Patches
from substrate.tasks.tokenizer import Escaper, encode_whole, open_tokenizer

_MAX_TASK_CHARACTERS = 20_000
_BINS = np.linspace(-1, 1, 256, endpoint=False)  # of a value in π0.5's prompt


@dataclass(frozen=True, slots=True)
class Observation:
    frames: list[CameraImage]
    tokens: list[int]  # of the whole prefix
    last_row: Floats  # for the last token, if that is the mark of a row that comes with the sequence
    noise: Floats
    guidance: Guidance


@dataclass(frozen=True, slots=True)
class _Sizes:
    vision: VisionConfig
    square: int  # the side, in patches, of what becomes one row
    vocabulary: int
    mark: int  # the token of an image's rows
    expert_width: int
    steps: int


class FlowReader(ObservationReader, ABC):
    is_centred: ClassVar[bool]  # an image in its square; or else it lies in the lower right corner

    def __init__(self, config: FlowConfig, processing: Processing, words: Checkpoint, sizes: _Sizes) -> None:
        state_size = min(processing.trained_state_size() or config.size_of(STATE), config.max_state_dim)
        super().__init__(config, processing, processing.trained_cameras(config.cameras), {STATE: state_size})
        self._config, self._sizes, self.patches = config, sizes, Patches(sizes.vision, sizes.square)
        self._tokenizer = open_tokenizer(words)
        self._escaper = Escaper(self._tokenizer, [self._tokenizer.id_to_token(sizes.mark) or ""])
        self.max_tokens = min(processing.max_tokens or 2**31, config.tokenizer_max_length)
        longest = config.rtc_training_max_delay if config.rtc.mode == "trained" else config.chunk_size
        self.interface |= {"needs_task": True, "real_time_chunking": config.rtc.enabled}
        if config.rtc.enabled:
            self.interface |= {"execution_horizon": config.rtc.execution_horizon, "max_delay": longest}

    def read(self, request: ActRequest) -> Observation:
        if not request.task.strip():
            raise RequestError("the task is empty; say what the robot should do", param="task")
        frames, (state,) = self.frames(request), self.states(request.state)
        tokens, last_row = self._after_images(request.task, state)
        tokens = [self._sizes.mark] * (len(frames) * self.patches.blocks) + tokens
        guidance = Guidance.of(self._config, self.previous(request), request.delay)
        return Observation(frames, tokens, last_row, self._noise_of(request), guidance)

    def times(self) -> Floats:
        """The embedding of each step's time, which runs from 1 towards 0; and then that of 0."""
        config, sizes = self._config, self._sizes
        times = np.float32(1 - np.arange(sizes.steps + 1) / sizes.steps)
        turns = np.outer(times, 2 * np.pi / np.geomspace(config.min_period, config.max_period, sizes.expert_width // 2))
        return np.hstack([np.sin(turns), np.cos(turns)], dtype=np.float32)

    @abstractmethod
    def _after_images(self, task: str, state: Floats) -> tuple[list[int], Floats]:
        """The rest of the prefix's tokens, and its `last_row`."""

    def _tokens_of(self, prompt: str) -> list[int]:
        tokens = encode_whole(self._tokenizer, self._escaper.text(prompt[:_MAX_TASK_CHARACTERS]), framed=True)
        if len(tokens) > self.max_tokens or len(prompt) > _MAX_TASK_CHARACTERS:
            message = f"the task has at least {len(tokens)} tokens, and the policy takes {self.max_tokens}"
            raise RequestError(message, code="context_length_exceeded", param="task")
        if max(tokens, default=0) >= self._sizes.vocabulary or self._sizes.mark in tokens:
            raise RequestError("the task has a word that the tokenizer knows and the policy does not", param="task")
        return tokens

    def _noise_of(self, request: ActRequest) -> Floats:
        rows, size = self._config.chunk_size, self._config.max_action_dim
        if request.noise is None:
            random = np.random.default_rng(request.seed and request.seed % 2**64)
            return random.standard_normal((rows, size), np.float32)
        fits = len(request.noise) == rows and all(len(row) == size for row in request.noise)
        if not (fits and np.abs(request.noise).max() < LARGEST):
            raise RequestError(f"noise must be {rows} lists of {size} finite numbers", param="noise")
        return np.array(request.noise, np.float32)


class _SmolVlaReader(FlowReader):
    is_centred = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, processing = checkpoint.read_as("config.json", smolvla.Config), Processing(checkpoint, "smolvla")
        policy, name = smolvla.SmolVla(config, checkpoint), processing.tokenizer_name
        backbone, text = policy.backbone, policy.text
        words = checkpoint.named_by_config(name) if name and name != config.vlm_model_name else policy.backbone_files
        seen = backbone.vision_config, backbone.scale_factor
        sizes = _Sizes(*seen, text.vocab_size, backbone.image_token_id, policy.expert_width, config.num_steps)
        super().__init__(config, processing, words, sizes)
        self._ends_with_newline = processing.has("smolvla_new_line_processor")
        tensors = Tensors(checkpoint, weights := [policy.state_matrix, policy.state_bias])
        # The graph scales every row of the prefix, and the state's must not be.
        self._state_matrix, self._state_bias = (tensors.read(x) / math.sqrt(text.hidden_size) for x in weights)

    def _after_images(self, task: str, state: Floats) -> tuple[list[int], Floats]:
        task += "\n" if self._ends_with_newline and not task.endswith("\n") else ""
        row = self._state_matrix[:, : len(state)] @ state + self._state_bias
        return [*self._tokens_of(task), self._sizes.mark], row


class _Pi05Reader(FlowReader):
    is_centred = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, processing = checkpoint.read_as("config.json", pi05.Config), Processing(checkpoint, "pi05")
        if not (processing.has("pi05_prepare_state_tokenizer_processor_step") and processing.tokenizer_name):
            raise SetupError(f"{checkpoint}: its steps must put the state in the prompt, and name a tokenizer")
        policy = pi05.Pi05(config, checkpoint)
        sizes = _Sizes(
            policy.vision, 1, policy.vocabulary, pi05.IMAGE_TOKEN, policy.expert_width, config.num_inference_steps
        )
        super().__init__(config, processing, checkpoint.named_by_config(processing.tokenizer_name), sizes)
        if any(np.ndim(each.spread) for each in self.camera_units):  # LeRobot would clip the images that it resizes
            raise SetupError(f"{checkpoint}: the norm_map of its normalizer_processor must have IDENTITY for VISUAL")
        self._no_row = np.zeros(policy.width, np.float32)

    def _after_images(self, task: str, state: Floats) -> tuple[list[int], Floats]:
        task, bins = task.strip().replace("_", " ").replace("\n", " "), np.searchsorted(_BINS, state, "right") - 1
        return self._tokens_of(f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: "), self._no_row


def flow_reader(checkpoint: Checkpoint) -> FlowReader:
    is_pi05 = checkpoint.read_json("config.json").get("type") == "pi05"
    return _Pi05Reader(checkpoint) if is_pi05 else _SmolVlaReader(checkpoint)
