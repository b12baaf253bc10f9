"""An ONNX model in the engine. A request is one step: tensors in, tensors out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from substrate.backends.arrays import Carried, as_carried, from_carried
from substrate.backends.onnx.messages import Feed, Signature
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.errors import SetupError
from substrate.core.tensors import Tensor, TensorSpec
from substrate.engine.contract import EngineModel, Job
from substrate.engine.onnx import Example, OnnxRunner
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Demand
from substrate.ipc.parcels import Recipe, remote

# Rows this large keep the processor busy alone, so a larger batch would only make its callers wait for each other.
_BATCH_VALUES = 2**20
_MAX_BATCH_ROWS = 64


@dataclass(frozen=True, slots=True)
class OnnxInputs:
    inputs: Carried
    size: int  # as in an `Example`
    rows: int = 1
    outputs: tuple[str, ...] = ()


class Inference(Job):
    def __init__(self, tensors: OnnxInputs, runner: OnnxRunner, request: EngineRequest) -> None:
        self._feed, self._request = Feed(from_carried(tensors.inputs), tensors.outputs), request
        self._demand: Demand | None = Demand(encoder_task=runner.encoder_task(tensors.size, tensors.rows))

    def demand(self) -> Demand | None:
        return self._demand

    def feed(self) -> Feed:
        return self._feed

    def take(self, outputs: Sequence[Tensor]) -> None:
        self._demand = None
        self._request.emit(as_carried(outputs), size=sum(len(tensor.data) for tensor in outputs))


@remote
class OnnxModel(EngineModel):
    Inputs = OnnxInputs

    def __init__(self, programs: Recipe[Sequence[OnnxProgram]], batch: bool, examples: list[Example]) -> None:
        """With no `examples`, it is measured on inputs that it was seen to run on."""
        (program,) = programs.make()
        self.signatures = (replace(program.signature, batches=batch),)
        if batch:
            _check_rows(program.signature)
        examples = examples or list(map(example_of, program.signature.examples))
        row_values = examples[0].size if examples else 1
        max_rows = min(max(_BATCH_VALUES // row_values, 1), _MAX_BATCH_ROWS) if batch else 1
        self._runner = OnnxRunner(program, examples, max_rows)
        self.runners = (self._runner,)

    def jobs(self, inputs: OnnxInputs, request: EngineRequest) -> list[Inference]:
        return [Inference(inputs, self._runner, request)]


def example_of(specs: Sequence[TensorSpec]) -> Example:
    return Example(specs, max(sum(spec.count for spec in specs), 1))


def _check_rows(signature: Signature) -> None:
    """An output without axes passes, since ONNX Runtime reports one of unknown rank in the same way."""
    fixed = [spec for spec in signature.inputs if spec.shape[:1] != (-1,)]
    fixed += [spec for spec in signature.outputs if spec.shape[:1] not in ((), (-1,))]
    if fixed or not signature.inputs:
        found = f"{fixed[0]} has none" if fixed else "this file has no input"
        raise SetupError(f"batch needs an open first axis in every input and output, and {found}", param="batch")
