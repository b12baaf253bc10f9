"""A customer's own ONNX model, as the node sees it: named tensors in, named tensors out."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from substrate.backends.onnx.messages import Feed, Signature
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.errors import RequestError, SetupError
from substrate.core.requests import Kind
from substrate.core.tensors import DATATYPES, Tensor, TensorRequest, TensorSpec, split_strings
from substrate.engine.contract import Job
from substrate.engine.onnx import Example, OnnxRunner
from substrate.engine.scheduler.jobs import Demand, EncoderTask
from substrate.tasks.contract import Caller
from substrate.tasks.media.resources import Lease, in_background

MAX_STRINGS = 500_000
_MAX_AXES = 32
# Rows this large keep the processor busy alone, so a larger batch would only make its callers wait for each other.
_BATCH_VALUES = 2**20
_MAX_BATCH_ROWS = 64
_TOKEN_VALUES = 1024


class Inference(Job):
    def __init__(self, request: TensorRequest, encoder_task: EncoderTask, caller: Caller[tuple[Tensor, ...]]) -> None:
        self._feed, self._caller = Feed(request.inputs, request.outputs), caller
        self._demand: Demand | None = Demand(encoder_task=encoder_task)
        self._lease = Lease(sum(len(tensor.data) for tensor in request.inputs))

    def demand(self) -> Demand | None:
        return self._demand

    def feed(self) -> Feed:
        return self._feed

    def take(self, outputs: Sequence[Tensor]) -> None:
        self._demand = None
        self._caller.usage.output_tokens = _tokens(outputs)
        self._caller.emit(tuple(outputs))


class TensorModel:
    kind: Kind = "infer"
    context = 0

    def __init__(self, version: str, program: OnnxProgram, batch: bool) -> None:
        self.version, self.signature = version, replace(program.signature, batches=batch)
        self._inputs = {spec.name: spec for spec in (*self.signature.inputs, *self.signature.defaults)}
        if batch:
            _check_rows(self.signature)
        examples = list(map(_example, self.signature.examples))
        row_values = examples[0].size if examples else 1
        max_rows = min(max(_BATCH_VALUES // row_values, 1), _MAX_BATCH_ROWS) if batch else 1
        self.runners = (OnnxRunner(program, examples, max_rows),)

    async def open(self, request: TensorRequest, caller: Caller[tuple[Tensor, ...]]) -> list[Inference]:
        self._check_names(request)
        for tensor in request.inputs:
            if fault := await self._fault_of(tensor):
                raise self._refusal(request, f"input {tensor.spec} {fault}")
        (runner,), specs = self.runners, [tensor.spec for tensor in request.inputs]
        example = _example(specs)
        rows = (
            next(x.shape[0] for x in specs if x.name == self.signature.inputs[0].name) if self.signature.batches else 1
        )
        caller.usage.input_tokens = _tokens(request.inputs)
        return [Inference(request, runner.encoder_task(example.size, rows), caller)]

    def _check_names(self, request: TensorRequest) -> None:
        given = Counter(tensor.spec.name for tensor in request.inputs)
        if unknown := given.keys() - self._inputs.keys():
            raise self._refusal(request, f"there is no input {min(unknown)[:200]!r}")
        for name in (*(spec.name for spec in self.signature.inputs), *given):
            if (count := given[name]) != 1:
                raise self._refusal(request, f"input {name!r} is {'given twice' if count else 'missing'}")
        if unknown := set(request.outputs).difference(spec.name for spec in self.signature.outputs):
            message = (
                f"there is no output {min(unknown)[:200]!r}; {request.model} gives {_listed(self.signature.outputs)}"
            )
            raise RequestError(message, code="invalid_tensor", param="outputs")

    async def _fault_of(self, tensor: Tensor) -> str | None:
        given, wanted = tensor.spec, self._inputs[tensor.spec.name]
        if given.datatype != wanted.datatype:
            return "has the wrong type"
        # ONNX Runtime reports an input of any rank as it does a scalar.
        fits = not wanted.shape or len(given.shape) == len(wanted.shape)
        fits = fits and all(expected in (-1, size) for size, expected in zip(given.shape, wanted.shape, strict=False))
        if not fits or len(given.shape) > _MAX_AXES or not all(0 <= size < 2**31 for size in given.shape):
            return "has the wrong shape"
        if given.datatype == "BYTES":
            return await in_background(_fault_of_strings, tensor)
        size = np.dtype(DATATYPES[given.datatype]).itemsize
        if len(tensor.data) != given.count * size:
            has = f"{len(tensor.data)} bytes" + (
                "" if len(tensor.data) % size else f" ({len(tensor.data) // size} values)"
            )
            return f"has {has}, and its shape needs {given.count * size} ({given.count} values)"
        return None

    def _refusal(self, request: TensorRequest, fault: str) -> RequestError:
        message = f"{fault}; {request.model} takes {_listed(self.signature.inputs)}"
        if defaults := self.signature.defaults:
            message += f", and optionally {_listed(defaults[:20])}" + ", ..." * (len(defaults) > 20)
        return RequestError(message, code="invalid_tensor", param="inputs")


def _check_rows(signature: Signature) -> None:
    """An output without axes passes, since ONNX Runtime reports one of unknown rank in the same way."""
    fixed = [spec for spec in signature.inputs if spec.shape[:1] != (-1,)]
    fixed += [spec for spec in signature.outputs if spec.shape[:1] not in ((), (-1,))]
    if fixed or not signature.inputs:
        found = f"{fixed[0]} has none" if fixed else "this file has no input"
        raise SetupError(f"batch needs an open first axis in every input and output, and {found}", param="batch")


def _fault_of_strings(tensor: Tensor) -> str | None:
    if tensor.spec.count > MAX_STRINGS:
        return f"has more than the limit of {MAX_STRINGS:,} strings"
    try:
        count = len([each.decode() for each in itertools.islice(split_strings(tensor.data), tensor.spec.count + 1)])
    except ValueError:
        return "must hold UTF-8 strings, each after its length in four bytes"
    return None if count == tensor.spec.count else f"must have {tensor.spec.count} strings"


def _tokens(tensors: Sequence[Tensor]) -> int:
    return -(-sum(tensor.spec.count for tensor in tensors) // _TOKEN_VALUES)


def _example(specs: Sequence[TensorSpec]) -> Example:
    return Example(specs, max(sum(spec.count for spec in specs), 1))


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, specs)) or "nothing"
