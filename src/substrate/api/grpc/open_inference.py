"""inference.GRPCInferenceService"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from substrate.api.calls import attach, encode_reply
from substrate.api.decoding import LIGHT_BYTES, MAX_VALUES, checked
from substrate.api.grpc.messages import Heavy, class_named, opened
from substrate.api.grpc.methods import Method, Rpc
from substrate.api.open_inference import protocol
from substrate.core.errors import RequestError
from substrate.core.tensors import DATATYPES, Tensor, TensorRequest, TensorSpec, join_strings, split_strings
from substrate.frontend.access import OPEN
from substrate.ipc.parcels import remote
from substrate.tasks.resources import in_worker

SERVICE = "inference.GRPCInferenceService"

_SLICE_VALUES = 2**12
_CONTENTS = {
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
    **{f"{sign}INT{bits}": f"{sign.lower()}int_contents" for sign in ("", "U") for bits in (8, 16, 32)},
}


async def _live(rpc: Rpc, _: Any) -> object:
    return {"live": not rpc.gate.node.fault}


async def _ready(rpc: Rpc, _: Any) -> object:
    return {"ready": not rpc.gate.dispatcher.unready}


async def _server(rpc: Rpc, _: Any) -> object:
    return msgspec.to_builtins(protocol.ServerMetadata.here())


async def _model_ready(rpc: Rpc, request: Any) -> object:
    return {"ready": await protocol.is_ready(rpc.gate.node, rpc.models, request.name, request.version)}


async def _metadata(rpc: Rpc, request: Any) -> object:
    return msgspec.to_builtins(protocol.ModelMetadata.of(rpc.models, request.name, request.version))


async def _config(rpc: Rpc, request: Any) -> object:
    return {"config": msgspec.to_builtins(protocol.ModelConfig.of(rpc.models, request.name, request.version))}


class _Head(msgspec.Struct):
    """What a request says beside its inputs."""

    version: str
    id: str
    parameters: list[protocol.Parameters]  # its own come first
    outputs: tuple[str, ...]
    wants_raw: bool | None


async def _infer(rpc: Rpc, message: Any) -> object:
    name, head = await in_worker(_read_head, message, offload=(is_heavy := isinstance(message, Heavy)))
    rpc.call.model = name
    protocol.check_version(name, head.version)
    attach(rpc.call, head.parameters[0].metadata)
    protocol.check_parameters(head.parameters)
    budget = rpc.budget(head.parameters[0].tightest_budget_ms)
    rpc.gate.dispatcher.check(rpc.call, TensorRequest(name, ()), budget)
    inputs = await in_worker(_read_inputs, message, offload=is_heavy)
    outputs = await rpc.gate.result(rpc.call, TensorRequest(name, inputs, head.outputs), budget)
    size = sum(len(tensor.data) for tensor in outputs) + len(head.id)
    weight = size / (LIGHT_BYTES if head.wants_raw else protocol.SHORT_BYTES)
    return await encode_reply(rpc.call, weight, _respond, name, head.id, head.wants_raw, outputs)


@remote
def _read_head(message: Any) -> tuple[str, _Head]:
    protocol.check_count(len((message := opened(message)).inputs) + len(message.outputs))
    parameters = [_parameters(each.parameters) for each in (message, *message.inputs, *message.outputs)]
    wishes = [each.binary_data for each in parameters[1 + len(message.inputs) :]] + [parameters[0].binary_data_output]
    wish = next((each for each in wishes if each is not None), True if message.raw_input_contents else None)
    outputs = tuple(dict.fromkeys(output.name for output in message.outputs))
    return message.model_name[:4096], _Head(message.model_version, message.id, parameters, outputs, wish)


@remote
def _read_inputs(message: Any) -> tuple[Tensor, ...]:
    if (message := opened(message)).raw_input_contents:
        return _raw_inputs(message)
    return tuple(Tensor(spec := _spec(given), _typed(spec, given.contents)) for given in message.inputs)


@remote
def _respond(model: str, id: str, wants_raw: bool | None, outputs: tuple[Tensor, ...]) -> bytes:
    described = [protocol.describe(tensor.spec) for tensor in outputs]
    response = class_named("inference.ModelInferResponse")(
        model_name=model, model_version=protocol.VERSION, id=id, outputs=described
    )
    can_be_typed = all(tensor.spec.datatype in _CONTENTS for tensor in outputs)
    # Typed inputs get both forms: Triton's examples read only the raw one, and KServe's `data` only the typed one.
    if wants_raw is not False or not can_be_typed:
        response.raw_output_contents.extend(bytes(tensor.data) for tensor in outputs)
    if not wants_raw and can_be_typed:
        _fill_contents(response, outputs)
    return bytes(response.SerializeToString())


def _parameters(given: Any) -> protocol.Parameters:
    known = (name for name in protocol.Parameters.__struct_fields__ if name in given)
    return checked({name: value for name in known for _, value in given[name].ListFields()}, protocol.Parameters)


def _spec(given: Any) -> TensorSpec:
    return TensorSpec(given.name, given.datatype, tuple(given.shape[:_SLICE_VALUES]))


def _raw_inputs(message: Any) -> tuple[Tensor, ...]:
    if len(message.raw_input_contents) != len(message.inputs) or any(x.contents.ListFields() for x in message.inputs):
        text = "raw_input_contents must have one entry for each input, and no input may have `contents` beside it"
        raise RequestError(text, code="invalid_tensor", param="inputs")
    pairs = zip(message.inputs, message.raw_input_contents, strict=True)
    return tuple(Tensor(_spec(given), memoryview(data)) for given, data in pairs)


def _typed(spec: TensorSpec, contents: Any) -> memoryview:
    if spec.datatype not in DATATYPES:  # for the model to refuse
        return memoryview(b"")
    name = _CONTENTS.get(spec.datatype)
    if not name or any(field.name != name for field, _ in contents.ListFields()):
        raise protocol.bad_input(spec, f"must have its values in {name or 'raw_input_contents'}")
    values = getattr(contents, name)
    if spec.datatype == "BYTES":
        if len(values) > MAX_VALUES:
            raise protocol.bad_input(spec, f"has more than the limit of {MAX_VALUES:,} strings")
        return join_strings(values)
    return protocol.pack_numbers(spec, (values[at : at + _SLICE_VALUES] for at in range(0, len(values), _SLICE_VALUES)))


def _fill_contents(response: Any, outputs: Sequence[Tensor]) -> None:
    for entry, tensor in zip(response.outputs, outputs, strict=True):
        field = getattr(entry.contents, _CONTENTS[tensor.spec.datatype])
        if tensor.spec.datatype == "BYTES":
            field.extend(split_strings(tensor.data))
            continue
        values = np.frombuffer(tensor.data, DATATYPES[tensor.spec.datatype])
        for at in range(0, len(values), _SLICE_VALUES):
            field.extend(values[at : at + _SLICE_VALUES].tolist())


METHODS = {
    "ServerLive": Method(_live, access=OPEN),
    "ServerReady": Method(_ready, access=OPEN),
    "ServerMetadata": Method(_server),
    "ModelReady": Method(_model_ready),
    "ModelMetadata": Method(_metadata),
    "ModelConfig": Method(_config),
    "ModelInfer": Method(_infer, "infer"),
}
