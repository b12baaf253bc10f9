"""inference.GRPCInferenceService"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from substrate.api.calls import attach
from substrate.api.decoding import checked
from substrate.api.grpc.methods import Method, Rpc
from substrate.api.open_inference import protocol
from substrate.core.errors import RequestError
from substrate.core.tensors import DATATYPES, Tensor, TensorRequest, TensorSpec, join_strings, split_strings
from substrate.frontend.access import OPEN
from substrate.tasks.media.resources import in_background
from substrate.tasks.tensors.model import MAX_STRINGS

SERVICE = "inference.GRPCInferenceService"

_MAX_TENSORS = 4096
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
    return protocol.server_metadata()


async def _model_ready(rpc: Rpc, request: Any) -> object:
    return {"ready": await protocol.is_ready(rpc.gate.node, rpc.models, request.name, request.version)}


async def _metadata(rpc: Rpc, request: Any) -> object:
    return protocol.model_metadata(rpc.models, request.name, request.version)


async def _config(rpc: Rpc, request: Any) -> object:
    return {"config": protocol.model_config(rpc.models, request.name, request.version)}


async def _infer(rpc: Rpc, message: Any) -> object:
    rpc.call.model = name = message.model_name
    protocol.check_version(name, message.model_version)
    if len(message.inputs) + len(message.outputs) > _MAX_TENSORS:
        raise RequestError(f"a request names up to {_MAX_TENSORS} tensors", param="inputs")
    parameters = [_parameters(each.parameters) for each in (message, *message.inputs, *message.outputs)]
    attach(rpc.call, parameters[0].metadata)
    protocol.check_parameters(parameters)
    budget = rpc.budget(parameters[0].tightest_budget_ms)
    rpc.gate.dispatcher.check(rpc.call, TensorRequest(name, ()), budget)
    raw = bool(message.raw_input_contents)
    inputs = _raw_inputs(message) if raw else await in_background(_typed_inputs, message)
    request = TensorRequest(name, inputs, tuple(dict.fromkeys(output.name for output in message.outputs)))
    outputs = await rpc.gate.result(rpc.call, request, budget)

    described = [protocol.describe(tensor.spec) for tensor in outputs]
    response = rpc.response_class(model_name=name, model_version=protocol.VERSION, id=message.id, outputs=described)
    wishes = [each.binary_data for each in parameters[1 + len(message.inputs) :]] + [parameters[0].binary_data_output]
    wish = next((each for each in wishes if each is not None), True if raw else None)
    can_be_typed = all(tensor.spec.datatype in _CONTENTS for tensor in outputs)
    # Typed inputs get both forms: Triton's examples read only the raw one, and KServe's `data` only the typed one.
    if wish is not False or not can_be_typed:
        response.raw_output_contents.extend(bytes(tensor.data) for tensor in outputs)
    if not wish and can_be_typed:
        await in_background(_fill_contents, response, outputs)
    return response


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


def _typed_inputs(message: Any) -> tuple[Tensor, ...]:
    return tuple(Tensor(spec := _spec(given), _typed(spec, given.contents)) for given in message.inputs)


def _typed(spec: TensorSpec, contents: Any) -> memoryview:
    if spec.datatype not in DATATYPES:  # for the model to refuse
        return memoryview(b"")
    name = _CONTENTS.get(spec.datatype)
    if not name or any(field.name != name for field, _ in contents.ListFields()):
        raise protocol.bad_input(spec, f"must have its values in {name or 'raw_input_contents'}")
    values = getattr(contents, name)
    if spec.datatype == "BYTES":
        if len(values) > MAX_STRINGS:
            raise protocol.bad_input(spec, f"has more than the limit of {MAX_STRINGS:,} strings")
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
