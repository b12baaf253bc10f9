"""ACT, which gives its chunk in one pass of an ONNX program. It reads no task, and starts from no noise."""

import math
from collections.abc import AsyncIterator, Sequence

from substrate.backends.arrays import Carried, as_carried, as_tensor, from_carried
from substrate.backends.onnx.program import OnnxProgram
from substrate.convert.act import Config
from substrate.core.acting import Actions, ActRequest
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.engine.contract import EngineModel
from substrate.engine.onnx import Example, OnnxRunner, finite_arrays
from substrate.engine.request import EngineRequest
from substrate.ipc.parcels import Recipe, pack, recipe, remote
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.act.cameras import CameraImage, planes_of
from substrate.tasks.act.chunking import Floats
from substrate.tasks.act.model import Policy, from_frames
from substrate.tasks.act.observations import ObservationReader
from substrate.tasks.act.processing import Processing
from substrate.tasks.contract import Caller, Prepared, pixel_tokens
from substrate.tasks.resources import Lease, in_background
from substrate.tasks.tensors.job import Inference, OnnxInputs


class ActReader(ObservationReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = config = checkpoint.read_as("config.json", Config)
        super().__init__(config, Processing(checkpoint, "act"), config.cameras, config.states)
        self.shapes = [config.input_features[name].shape[1:] for name in config.cameras]
        self.interface["temporal_ensemble_coeff"] = config.temporal_ensemble_coeff

    def read(self, request: ActRequest) -> tuple[list[Floats], list[CameraImage]]:
        if request.noise is not None:
            raise RequestError("this policy starts from no noise, so leave it out", param="noise")
        frames, states = self.frames(request), self.states(request.state)
        for frame, (height, width) in zip(frames, self.shapes, strict=True):
            frame.check_size(height, width)
        self.previous(request)  # which refuses any
        return [state[None] for state in states], frames


class ActPolicy(Policy):
    Output = Carried
    reader: ActReader

    def __init__(self, reader: ActReader, version: str, programs: Recipe[Sequence[OnnxProgram]]) -> None:
        super().__init__(reader, version)
        self.in_engine = recipe(OnePass, programs)

    async def prepare(self, request: ActRequest, caller: Caller) -> Prepared:
        reader, (states, frames) = self.reader, await in_background(self.reader.read, request)
        lease = Lease(sum(2 * frame.bytes for frame in frames) + 24 * sum(map(math.prod, reader.shapes)))
        tokens, state = len(states) + sum(pixel_tokens(*shape) for shape in reader.shapes), request.state

        async def finish(carried: list[Carried], usage: Usage) -> AsyncIterator[Actions]:
            (chunks,) = finite_arrays(from_carried(*carried))
            yield self.answer(chunks[0], state, usage)

        def prepared(images: list[Floats]) -> Prepared:
            named = zip([*reader.config.states, *reader.config.cameras], [*states, *images], strict=False)
            inputs = OnnxInputs(as_carried(as_tensor(name, values[None]) for name, values in named), 1)
            return Prepared(pack(inputs), tokens, finish=finish, lease=lease)

        await caller.foresee(prepared([]))
        return await from_frames(prepared, planes_of, frames, reader.camera_units, caller)


@remote
class OnePass(EngineModel):
    Inputs = OnnxInputs

    def __init__(self, programs: Recipe[Sequence[OnnxProgram]]) -> None:
        (program,) = programs.make()
        self._runner = OnnxRunner(program, [Example(program.signature.inputs, 1)])
        self.runners = (self._runner,)

    def jobs(self, inputs: OnnxInputs, request: EngineRequest) -> list[Inference]:
        return [Inference(inputs, self._runner, request)]
