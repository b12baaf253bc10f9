"""The bodies of an inference over REST: JSON, which the bytes of some tensors may follow."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, cast

import msgspec

from substrate.api.calls import checked_metadata
from substrate.api.decoding import MAX_VALUES, check_values, count_marks, decode_json
from substrate.api.open_inference.protocol import VERSION, Parameters, bad_input, check_count, describe, pack_numbers
from substrate.backends.arrays import as_json
from substrate.core.errors import RequestError
from substrate.core.tensors import DATATYPES, Tensor, TensorSpec, join_strings
from substrate.ipc.parcels import remote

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


class Head(msgspec.Struct):
    """What a body says beside its inputs."""

    id: str | None
    outputs: dict[str, bool | None]  # whether each is wanted as bytes, if it says
    binary_output: bool
    parameters: list[Parameters]
    budgets_ms: tuple[float | None, float | None]
    metadata: dict[str, Any]

    def wants_binary(self, name: str) -> bool:
        return self.binary_output if (own := self.outputs.get(name)) is None else own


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


@remote
def read_head(text: memoryview) -> Head:
    check_values(json := bytes(text), objects_only=True)
    body = decode_json(json, Body)
    own, outputs = body.parameters or Parameters(), body.outputs or []
    metadata = checked_metadata(own.metadata)
    metadata |= checked_metadata(bytes(body.metadata) if is_given(body.metadata) else None)
    check_count(len(body.inputs) + len(outputs))
    wishes = dict.fromkeys(each.name for each in outputs)
    wishes |= {each.name: each.parameters.binary_data for each in reversed(outputs) if each.parameters}
    parameters = [own, *filter(None, [each.parameters for each in body.inputs] + [x.parameters for x in outputs])]
    budgets_ms = body.budget_ms, own.tightest_budget_ms
    return Head(body.id, wishes, bool(own.binary_data_output), parameters, budgets_ms, metadata)


@remote
def read_tensors(text: memoryview, binary: memoryview) -> tuple[Tensor, ...]:
    return read_inputs(decode_json(bytes(text), Body).inputs, binary)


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


@remote
def write_outputs(model: str, id: str | None, outputs: list[Tensor | tuple[TensorSpec, int]]) -> memoryview:
    """An output whose bytes follow the JSON is given by their number. OpenAPI has no schema for such a reply."""
    entries = list[Any]()
    for each in outputs:
        if isinstance(each, Tensor):
            entries.append(OutputTensor((x := each.spec).name, x.datatype, [*x.shape], cast(Any, as_json(each))))
        else:
            entries.append(describe(each[0]) | {"parameters": {"binary_data_size": each[1]}})
    return memoryview(msgspec.json.encode(InferReply(model, VERSION, entries, id or msgspec.UNSET)))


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
    _check_nesting(spec, text)
    return pack_numbers(spec, _numbers(text, {"B": bool, "F": float}.get(spec.datatype[0], int)))


def _check_nesting(spec: TensorSpec, text: bytes) -> None:
    """A transposed array has the right count, so only its rows give it away. They may be flattened in part."""
    if text.count(b"[", 0, end := text.find(b"]")) > 1:
        length = text.count(b",", 0, end) + 1
        if length not in (1, *itertools.accumulate(reversed(spec.shape), operator.mul)):
            raise bad_input(spec, f"has rows of {length:,} values, and the shape {list(spec.shape[:8])}")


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
