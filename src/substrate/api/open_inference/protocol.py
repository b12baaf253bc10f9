"""What its REST and gRPC forms share. Both spell a reply's fields alike."""

import io
from collections.abc import Iterable, Sequence
from importlib.metadata import version as version_of
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from substrate.backends.onnx.messages import Signature
from substrate.core.budget import MAX_BUDGET_MS
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.tensors import DATATYPES, TensorSpec
from substrate.frontend.view import View

if TYPE_CHECKING:  # workers import this module
    from substrate.frontend.node import Node

VERSION = "1"  # a name has one model at a time, and Triton's callers ask for this by habit
PLATFORM = "onnxruntime_onnx"
SHORT_BYTES = 2**18  # of JSON, which the event loop reads or writes itself, in 3 ms at most
_MAX_TENSORS = 4096
_TRITONS_OWN = "shared_memory_region", "classification", "sequence_id", "sequence_start", "sequence_end", "priority"


class Parameters(msgspec.Struct):
    """Those of a request and of its tensors. Others change nothing, and are ignored."""

    timeout: float | None = None  # in microseconds
    budget_ms: float | None = None
    binary_data_output: bool | None = None
    binary_data: bool | None = None
    binary_data_size: int | None = None
    shared_memory_region: str | None = None
    classification: int | None = None
    sequence_id: int | str | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None
    priority: int | None = None
    content_type: str | None = None  # MLServer's. Most of its values only say which Python type the values had
    metadata: str | None = None  # JSON, since a parameter is no object

    @property
    def tightest_budget_ms(self) -> float | None:
        timeout_ms = min(self.timeout / 1000, MAX_BUDGET_MS) if self.timeout else None
        return min((each for each in (self.budget_ms, timeout_ms) if each is not None), default=None)


class ServerMetadata(msgspec.Struct):
    name: str
    version: str
    extensions: list[str]

    @classmethod
    def here(cls) -> Self:
        return cls("substrate", version_of("substrate-inference"), ["binary_tensor_data", "model_configuration"])


class ModelMetadata(msgspec.Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    @classmethod
    def of(cls, models: View, name: str, version: str) -> Self:
        signature = _signature(models, name, version)
        return cls(name, [VERSION], PLATFORM, [*signature.inputs], [*signature.outputs])


class TensorConfig(msgspec.Struct):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(msgspec.Struct):
    name: str
    platform: str
    backend: str
    max_batch_size: int  # 0 says that the shapes are whole, with their first axis
    input: list[TensorConfig]
    output: list[TensorConfig]

    @classmethod
    def of(cls, models: View, name: str, version: str) -> Self:
        def tensors(specs: Sequence[TensorSpec]) -> list[TensorConfig]:
            return [TensorConfig(x.name, f"TYPE_{x.datatype}".replace("BYTES", "STRING"), [*x.shape]) for x in specs]

        signature = _signature(models, name, version)
        return cls(name, PLATFORM, "onnxruntime", 0, tensors(signature.inputs), tensors(signature.outputs))


def check_parameters(given: Iterable[Parameters]) -> None:
    for each in given:
        for name in _TRITONS_OWN:
            if getattr(each, name):
                raise RequestError(f"Triton's {name} is not supported", code="unsupported_parameter", param=name)
        if each.content_type == "base64":
            message = "the content_type base64 is not supported; send the text itself"
            raise RequestError(message, code="unsupported_parameter", param="content_type")


def check_count(tensors: int) -> None:
    if tensors > _MAX_TENSORS:
        raise RequestError(f"a request names up to {_MAX_TENSORS} tensors", param="inputs")


def unsupported(extension: str) -> RequestError:
    return RequestError(f"Triton's {extension} extension is not supported", status=501, code="unsupported_extension")


def check_version(name: str, version: str) -> None:
    if version not in ("", VERSION):
        message = f"model {name[:200]!r} has no version {version[:20]!r}; ask for {VERSION!r}, or for none"
        raise RequestError(message, status=404, code="model_not_found", param="model")


async def is_ready(node: "Node", models: View, name: str, version: str) -> bool:
    await node.refresh()
    try:
        check_version(name, version)
        card = models.find(name)
    except SubstrateError:
        return False
    return not (node.fault or card.is_down)


def describe(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.datatype, "shape": spec.shape}


def pack_numbers(spec: TensorSpec, slices: Iterable[Sequence[float]]) -> memoryview:
    """The numbers come a few at a time, since as Python's objects they take far more memory."""
    packed = io.BytesIO()
    try:
        with np.errstate(over="raise"):
            packed.writelines(np.array(values, DATATYPES[spec.datatype]).tobytes() for values in slices)
    except (ArithmeticError, ValueError):
        raise bad_input(spec, f"holds a value that is no {spec.datatype}") from None
    return memoryview(packed.getvalue())


def bad_input(spec: TensorSpec, fault: str) -> RequestError:
    return RequestError(f"input {spec} {fault}", code="invalid_tensor", param="inputs")


def _signature(models: View, name: str, version: str) -> Signature:
    check_version(name, version)
    signature = models.of_kind(name, "infer").signature
    assert signature
    return signature
