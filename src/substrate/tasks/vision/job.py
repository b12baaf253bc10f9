"""A model of one image in the engine: an ONNX file, or a compiled encoder. A request is one step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Program, Span
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.embedding import Vectors
from substrate.engine.contract import EngineModel, Job
from substrate.engine.encoder import Encoder
from substrate.engine.onnx import Example, OnnxRunner
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Demand
from substrate.ipc.parcels import Recipe, remote
from substrate.tasks.tensors.job import Inference, OnnxInputs
from substrate.tasks.vision.signatures import check_size, inputs_for, outputs_for


@remote
class OnnxImageEncoder(EngineModel):
    Inputs = OnnxInputs

    def __init__(
        self, programs: Recipe[Sequence[OnnxProgram]], usual: tuple[int, int], is_fixed: bool, outputs: tuple[str, ...]
    ) -> None:
        """It is measured on an image of the `usual` width and height."""
        (program,) = programs.make()
        check_size(signature := program.signature, usual if is_fixed else None)
        outputs_for(signature, outputs)
        self._runner = OnnxRunner(program, [Example(inputs_for(signature, *usual), usual[0] * usual[1])])
        self.runners, self.signatures = (self._runner,), (signature,)

    def jobs(self, inputs: OnnxInputs, request: EngineRequest) -> list[Inference]:
        return [Inference(inputs, self._runner, request)]


@dataclass(frozen=True, slots=True)
class PatchRows:
    rows: NDArray[np.float32]


class _Encoding(Job):
    def __init__(self, patches: PatchRows, encoder: Encoder, request: EngineRequest) -> None:
        self._rows, self._request = patches.rows, request
        self._demand: Demand | None = Demand(encoder_task=encoder.encoder_task([encoder.program.limits.context]))

    def demand(self) -> Demand | None:
        return self._demand

    def encoder_spans(self) -> list[Span]:
        return [Span([0] * len(self._rows), features=self._rows)]

    def commit_encoded(self, output: NDArray[np.float32]) -> None:
        self._demand = None
        self._request.emit(Vectors(output.tobytes(), output.shape[1]))


@remote
class PatchEncoder(EngineModel):
    Inputs = PatchRows

    def __init__(self, programs: Recipe[Sequence[Program]]) -> None:
        self._encoder = Encoder(programs.make()[0])
        self.runners = (self._encoder,)

    def jobs(self, inputs: PatchRows, request: EngineRequest) -> list[_Encoding]:
        return [_Encoding(inputs, self._encoder, request)]
