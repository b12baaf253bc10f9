"""The bodies of an inference over REST: JSON, which the bytes of some tensors may follow."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, cast

import msgspec

from substrate.api.decoding import MAX_VALUES, count_marks, decode_json
from substrate.api.open_inference.protocol import VERSION, Parameters, bad_input, describe, pack_numbers
from substrate.backends.arrays import as_json
from substrate.core.errors import RequestError
from substrate.core.tensors import DATATYPES, Tensor, TensorSpec, join_strings

_SLICE_BYTES = 2**15
_MAX_SHAPE_BYTES = 4096
_NOT_FINITE = b'"NaN"', b'"Infinity"', b'"-Infinity"'  # as outputs spell them


class Input(msgspec.Struct):
    name: str
    datatype: str
    # These two are decoded once their size is known.
    shape: Annotated[msgspec.Raw, msgspec.Meta(extra_json_schema={"type": "array", "items": {"type": "integer"}})]
    data: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    parameters: Parameters | None = None

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None

    def spec(self) -> TensorSpec:
        try:
            shape = decode_json(bytes(memoryview(self.shape)[:_MAX_SHAPE_BYTES]), tuple[int, ...])
        except RequestError:
            message = f"the shape of input {self.name[:200]!r} must be a short list of whole numbers"
            raise RequestError(message, code="invalid_tensor", param="inputs") from None
        return TensorSpec(self.name, self.datatype, shape)


class Output(msgspec.Struct):
    name: str
    parameters: Parameters | None = None


class Body(msgspec.Struct):
    inputs: list[Input]
    id: str | None = None
    outputs: list[Output] | None = None
    parameters: Parameters | None = None
    budget_ms: float | None = None
    # Decoded once its size is known, since this body may have any number of values.
    metadata: Annotated[msgspec.Raw, msgspec.Meta(extra_json_schema={"type": ["object", "null"]})] = msgspec.field(
        default_factory=msgspec.Raw
    )

    @property
    def all_parameters(self) -> Iterator[Parameters]:
        of_tensors = [each.parameters for each in self.inputs] + [each.parameters for each in self.outputs or ()]
        return filter(None, [self.parameters, *of_tensors])

    def wants_binary(self, name: str) -> bool:
        own = next((x.parameters.binary_data for x in self.outputs or () if x.name == name and x.parameters), None)
        return bool(self.parameters and self.parameters.binary_data_output) if own is None else own


class OutputTensor(msgspec.Struct):
    """Its data is flat, in row-major order. A number that is not finite is "NaN", "Infinity" or "-Infinity"."""

    name: str
    datatype: str
    shape: list[int]
    data: list[bool | float | str | None]


class InferReply(msgspec.Struct):
    model_name: str
    model_version: str
    outputs: list[OutputTensor]
    id: str | msgspec.UnsetType = msgspec.UNSET


def is_given(value: msgspec.Raw) -> bool:
    return bytes(memoryview(value)[:4]) not in (b"", b"null")


def read_inputs(inputs: Sequence[Input], binary: memoryview) -> tuple[Tensor, ...]:
    sizes = [each.binary_size or 0 for each in inputs]
    if min(sizes, default=0) < 0 or sum(sizes) != len(binary):
        message = f"the inputs' binary_data_size add up to {sum(sizes)}, and {len(binary)} bytes follow the JSON"
        raise RequestError(message, code="invalid_tensor", param="inputs")
    tensors = []
    for each, size in zip(inputs, sizes, strict=True):
        spec, data, binary = each.spec(), binary[:size], binary[size:]
        if (each.binary_size is not None) == is_given(each.data):
            raise bad_input(spec, "needs either `data` or the parameter binary_data_size")
        tensors.append(Tensor(spec, _from_json(spec, bytes(each.data)) if each.binary_size is None else data))
    return tuple(tensors)


def write_outputs(model: str, outputs: Sequence[Tensor], body: Body) -> tuple[bytes, list[memoryview]]:
    entries, binary = list[Any](), []
    for tensor in outputs:
        if body.wants_binary((spec := tensor.spec).name):  # the reply is then no JSON, and OpenAPI has no schema for it
            entries.append(describe(spec) | {"parameters": {"binary_data_size": len(tensor.data)}})
            binary.append(tensor.data)
        else:
            entries.append(OutputTensor(spec.name, spec.datatype, [*spec.shape], cast(Any, as_json(tensor))))
    return msgspec.json.encode(InferReply(model, VERSION, entries, body.id or msgspec.UNSET)), binary


def _from_json(spec: TensorSpec, text: bytes) -> memoryview:
    """Nested or flat, the values are in row-major order. A type that does not exist is for the model to refuse."""
    if spec.datatype not in DATATYPES or not text.strip(b"[], \t\r\n"):
        return memoryview(b"")
    if spec.datatype == "BYTES":
        return join_strings(_strings(spec, text))
    if b'"' in text and not (
        spec.datatype.startswith("FP") and text.count(b'"') == 2 * sum(map(text.count, _NOT_FINITE))
    ):
        raise bad_input(spec, f"holds a value that is no {spec.datatype}")
    return pack_numbers(spec, _numbers(text, {"B": bool, "F": float}.get(spec.datatype[0], int)))


def _strings(spec: TensorSpec, text: bytes) -> Iterator[bytes]:
    if any(count > MAX_VALUES for count, _ in count_marks(text, {b",": 1, b"[": 1})):
        raise bad_input(spec, f"has over {MAX_VALUES:,} strings and lists")
    waiting = [decode_json(text, object)]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += reversed(value)
        elif isinstance(value, str):
            yield value.encode()
        else:
            raise bad_input(spec, "holds a value that is no string")


def _numbers(text: bytes, kind: type) -> Iterator[Any]:
    decoder, start = msgspec.json.Decoder(list[kind], strict=False), 0  # type: ignore[valid-type]
    while start < len(text):
        end = text.find(b",", start + _SLICE_BYTES) % (len(text) + 1)
        yield decoder.decode(b"[%b]" % text[start:end].translate(None, b"[]"))
        start = end + 1
