"""A customer's own ONNX model in the front end, which checks a request's tensors against what the model takes."""

import itertools
from collections import Counter
from collections.abc import AsyncIterator, Sequence

import numpy as np

from substrate.backends.arrays import Carried, as_carried, from_carried
from substrate.backends.onnx.messages import Signature
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.core.tensors import DATATYPES, Tensor, TensorRequest, TensorSpec, split_strings
from substrate.ipc.parcels import Recipe, pack, recipe, remote
from substrate.tasks.contract import Caller, Model, Prepared
from substrate.tasks.resources import Lease, in_background, in_worker
from substrate.tasks.tensors.job import OnnxInputs, OnnxModel, example_of

MAX_STRINGS = 500_000
_MANY_STRINGS = 20_000  # checking so many holds the GIL for 10 ms
_MAX_AXES = 32
_SMALL_BYTES = 2**18  # copying these takes less time than handing them to a thread and back would
_TOKEN_VALUES = 1024


class TensorModel(Model):
    kind = "infer"
    Output = Carried

    def __init__(self, version: str, programs: Recipe[Sequence[OnnxProgram]], batch: bool, files: object) -> None:
        """`files` last for as long as something refers to them."""
        self.version, self.in_engine, self._files = version, recipe(OnnxModel, programs, batch, []), files

    def note_loaded(self, signatures: Sequence[Signature]) -> None:
        (self.signature,) = signatures
        self._inputs = {spec.name: spec for spec in (*self.signature.inputs, *self.signature.defaults)}

    async def prepare(self, request: TensorRequest, caller: Caller) -> Prepared:
        self._check_names(request)
        for tensor in request.inputs:
            if fault := await self._fault_of(tensor):
                raise self._refusal(request, f"input {tensor.spec} {fault}")
        specs, rows = [tensor.spec for tensor in request.inputs], 1
        if self.signature.batches:
            rows = next(x.shape[0] for x in specs if x.name == self.signature.inputs[0].name)
        lease = Lease(size := sum(len(tensor.data) for tensor in request.inputs))
        tensors = OnnxInputs(as_carried(request.inputs), example_of(specs).size, rows, request.outputs)
        inputs = pack(tensors) if size < _SMALL_BYTES else await in_background(pack, tensors)
        return Prepared(inputs, _tokens(request.inputs), finish=_finish, lease=lease)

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
            return await (in_worker if given.count > _MANY_STRINGS else in_background)(_fault_of_strings, tensor)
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


async def _finish(outputs: list[Carried], usage: Usage) -> AsyncIterator[tuple[Tensor, ...]]:
    usage.output_tokens = _tokens(tensors := from_carried(*outputs))
    yield tuple(tensors)


@remote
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


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, specs)) or "nothing"
