"""A policy, as the node sees it. A request is an encoder task for each camera, one for the prefix, and one for each
step of the flow. Robots share the steps of the last two."""

import hashlib
from typing import Any

import numpy as np

from substrate.backends.contract import Program, Span
from substrate.core.acting import Actions, ActRequest
from substrate.core.requests import Kind
from substrate.engine.contract import Job
from substrate.engine.encoder import Encoder
from substrate.engine.scheduler.jobs import Demand
from substrate.tasks.act.observations import Floats, Observation, ObservationReader
from substrate.tasks.contract import Caller
from substrate.tasks.media.resources import Lease, in_background


class Policy:
    kind: Kind = "act"

    def __init__(
        self, reader: ObservationReader, version: str, expert: Program, vision: Program, prefix: Program
    ) -> None:
        self.reader, self.context, self.times = reader, reader.max_tokens, reader.times()
        self.version = hashlib.sha256(version.encode() + reader.digest).hexdigest()[: len(version)]
        self.runners = self.expert, self.vision, self.prefix = Encoder(expert), Encoder(vision), Encoder(prefix)

    @property
    def interface(self) -> dict[str, Any]:
        """What a robot must know of it."""
        sizes = self.reader.policy
        shapes = {
            "state_size": self.reader.state_size,
            "action_size": sizes.action_size,
            "chunk_size": sizes.config.chunk_size,
        }
        return {"cameras": self.reader.cameras} | shapes

    async def open(self, request: ActRequest, caller: Caller[Actions]) -> list["Acting"]:
        observation = await in_background(self.reader.read, request)
        caller.usage.input_tokens = len(observation.tokens)
        caller.foresee([job := Acting(self, observation, caller)])
        job.squares = await in_background(
            self._squares, observation, caller, bulky=any(x.bulky for x in observation.frames)
        )
        return [job]

    def _squares(self, observation: Observation, caller: Caller[Actions]) -> list[Floats]:
        patches, pairs = self.reader.patches, zip(observation.frames, self.reader.camera_units, strict=True)
        return [patches.of(frame.square(patches.side, units)) for frame, units in pairs if caller.is_waiting()]


class Acting(Job):
    def __init__(self, policy: Policy, observation: Observation, caller: Caller[Actions]) -> None:
        self.squares: list[Floats] = []
        self._policy, self._caller, self._tokens = policy, caller, observation.tokens
        self._cameras, self._chunk = len(observation.frames), observation.noise
        self._rows = np.zeros((len(self._tokens), len(observation.state_row)), np.float32)
        self._rows[-1] = observation.state_row
        self._memory, self._done = policy.expert.program.new_memory(), 0  # encoder tasks
        held = sum(2 * frame.bytes + 12 * policy.reader.patches.side**2 for frame in observation.frames)
        self._lease = Lease(held + policy.expert.program.limits.memory_bytes)

    def demand(self) -> Demand | None:
        policy, past_cameras = self._policy, self._done - self._cameras
        encoder_tasks = (
            policy.vision.encoder_task([len(policy.reader.patches.places)], -past_cameras),
            policy.prefix.encoder_task([len(self._tokens)], int(past_cameras <= 0)),
            policy.expert.encoder_task([len(self._chunk)], len(policy.times) - max(past_cameras - 1, 0)),
        )
        left = [encoder_task for encoder_task in encoder_tasks if encoder_task.count > 0]
        return Demand(encoder_task=left[0], later=tuple(left[1:])) if left else None

    def encoder_spans(self) -> list[Span]:
        if self._done < self._cameras:
            return [Span(self._policy.reader.patches.places, features=self.squares[self._done])]
        if self._done == self._cameras:
            return [Span(self._tokens, features=self._rows, memory=self._memory, second_segment=len(self._tokens) - 1)]
        time = self._policy.times[self._done - self._cameras - 1]
        rows = np.hstack([self._chunk, np.tile(time, (len(self._chunk), 1))])
        return [Span([0] * len(rows), features=rows, memory=self._memory, recalled=len(self._tokens))]

    def commit_encoded(self, output: Floats) -> None:
        if self._done < self._cameras:
            self._rows[self._done * len(output) :][: len(output)] = output
        elif self._done > self._cameras:
            self._chunk = self._chunk - output / np.float32(len(self._policy.times))  # Euler's method
        self._done += 1
        if not self.demand():
            actions = self._policy.reader.actions(self._chunk)
            self._caller.usage.output_tokens = len(actions)
            self._caller.emit(actions)
