"""A flow policy in the engine. A request is an encoder task for each camera, one for the prefix, and one for each
step of the flow. Robots share the steps of the last two."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from substrate.backends.contract import Program, Span
from substrate.engine.contract import EngineModel, Job
from substrate.engine.encoder import Encoder
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Demand
from substrate.ipc.parcels import Recipe, remote
from substrate.tasks.act.chunking import Floats, Guidance


@dataclass(frozen=True, slots=True)
class Observed:
    cameras: int
    squares: list[Floats]  # each camera's patches
    tokens: list[int]  # of the whole prefix
    last_row: Floats
    noise: Floats
    guidance: Guidance


@remote
class Actor(EngineModel):
    Inputs = Observed

    def __init__(self, programs: Recipe[Sequence[Program]], places: list[int], times: Floats) -> None:
        """`places` are the positions of a camera's patches. `times` has a row for each step of the flow and its end."""
        self.expert, self.vision, self.prefix = map(Encoder, programs.make())
        self.runners, self.places, self.times = (self.expert, self.vision, self.prefix), places, times
        self.steps = len(times) - 1

    def jobs(self, inputs: Observed, request: EngineRequest) -> list["Acting"]:
        return [Acting(self, inputs, request)]


class Acting(Job):
    """It emits the chunk of actions, still normalised."""

    def __init__(self, policy: Actor, observed: Observed, request: EngineRequest) -> None:
        self._policy, self._request, self._tokens, self._squares = policy, request, observed.tokens, observed.squares
        self._cameras, self._guidance = observed.cameras, observed.guidance
        self._chunk = self._guidance.held(observed.noise)
        self._rows = np.zeros((len(self._tokens), len(observed.last_row)), np.float32)
        self._rows[-1] = observed.last_row
        self._cross_kv, self._done = policy.expert.program.new_cross_kv(), 0  # encoder tasks

    def demand(self) -> Demand | None:
        policy, past_cameras = self._policy, self._done - self._cameras
        encoder_tasks = (
            policy.vision.encoder_task([len(policy.places)], -past_cameras),
            policy.prefix.encoder_task([len(self._tokens)], int(past_cameras <= 0)),
            policy.expert.encoder_task([len(self._chunk)], policy.steps - max(past_cameras - 1, 0)),
        )
        left = [encoder_task for encoder_task in encoder_tasks if encoder_task.count > 0]
        return Demand(encoder_task=left[0], later=tuple(left[1:])) if left else None

    def encoder_spans(self) -> list[Span]:
        if self._done < self._cameras:
            return [Span(self._policy.places, features=self._squares[self._done])]
        if self._done == self._cameras:
            return [
                Span(self._tokens, features=self._rows, cross_kv=self._cross_kv, second_segment=len(self._tokens) - 1)
            ]
        times = np.tile(self._policy.times[self._done - self._cameras - 1], (len(self._chunk), 1))
        times[: self._guidance.finished] = self._policy.times[-1]
        rows = np.hstack([self._chunk, times])
        return [Span([0] * len(rows), features=rows, cross_kv=self._cross_kv, cross_filled=len(self._tokens))]

    def commit_encoded(self, output: Floats) -> None:
        if self._done < self._cameras:
            self._rows[self._done * len(output) :][: len(output)] = output
        elif self._done > self._cameras:
            self._chunk = self._guidance.step(self._chunk, output, self._done - self._cameras - 1, self._policy.steps)
        self._done += 1
        if not self.demand():
            self._request.emit(self._chunk)
