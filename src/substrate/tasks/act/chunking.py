"""Real-time chunking: a flow is steered so that its chunk begins as the last one would have gone on.

Each step predicts the finished chunk, and is corrected by how far that lies from the previous actions. LeRobot takes
the velocity as a constant in this, so there is no backward pass. A policy that was trained for it is instead given the
first actions as finished.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import RequestError
from substrate.models.policies import FlowConfig, RtcConfig

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Guidance:
    previous: Floats  # [chunk_size, max_action_dim], filled up with zeros
    weights: Floats  # [chunk_size, 1]: how much each action is held to it
    strongest: float
    finished: int  # how many actions are taken as they are

    @staticmethod
    def of(config: FlowConfig, previous: Floats, delay: int) -> "Guidance":
        rtc, padded = config.rtc, np.zeros((config.chunk_size, config.max_action_dim), np.float32)
        padded[: len(previous), : previous.shape[1]] = previous
        weights = np.zeros((config.chunk_size, 1), np.float32)
        if rtc.mode == "guided":
            horizon = min(rtc.execution_horizon, len(previous))
            weights[:horizon, 0] = _schedule(rtc, min(delay, horizon), horizon)
        elif delay > (most := config.rtc_training_max_delay):
            raise RequestError(f"delay is {delay}, and the policy was trained for at most {most}", param="delay")
        return Guidance(padded, weights, rtc.max_guidance_weight, delay if rtc.mode == "trained" else 0)

    def held(self, chunk: Floats) -> Floats:
        return np.vstack([self.previous[: self.finished], chunk[self.finished :]])

    def step(self, chunk: Floats, velocity: Floats, index: int, steps: int) -> Floats:
        """One of Euler's method. Time runs from 1 to 0."""
        time, gone = 1 - index / steps, index / steps
        strength = min((time**2 + gone**2) / (time * gone), self.strongest) if index else self.strongest
        correction = (self.previous - (chunk - time * velocity)) * self.weights
        return self.held(chunk - (velocity - strength * correction) / np.float32(steps))


def _schedule(rtc: RtcConfig, delay: int, horizon: int) -> Floats:
    """Actions that will have run are held fully, and those after them less and less."""
    line = np.linspace(1, 0, horizon - delay + 2)[1:-1]
    fading = {"ZEROS": 0 * line, "ONES": 0 * line + 1, "LINEAR": line, "EXP": line * np.expm1(line) / np.expm1(1)}
    return np.concatenate([np.ones(delay), fading[rtc.prefix_attention_schedule]], dtype=np.float32)
