"""LeRobot's msgpack: an envelope around each message, in whose body an array or an image is a marked map."""

from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from substrate.api.decoding import LIGHT_VALUES
from substrate.api.lerobot.deployment import SEGMENT
from substrate.api.openpi.messages import unpack
from substrate.core.errors import SUPERSEDED, UNKNOWN_FIELD, BudgetError, RequestError, SubstrateError
from substrate.core.requests import Image
from substrate.core.tensors import Tensor, TensorSpec
from substrate.tasks.media.pictures import Picture

S = TypeVar("S")

MAX_BYTES = 32 * 2**20  # the most that the client sends
MAX_TASK_CHARACTERS = 4096
_MARK = "__lerobot_type__"
_OWN_CODES = "unsupported", "stale", "incompatible", "protocol", "busy"  # of the protocol's, those that we raise

Id = Annotated[str, Meta(pattern=rf"^({SEGMENT})?\Z")]
Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Shape = Annotated[tuple[Annotated[int, Meta(ge=1, le=16384)], ...], Meta(max_length=8)]


class Envelope(Struct, frozen=True):
    version: int
    message_type: str
    instance_id: Id
    session_id: Id
    generation: Whole
    request_id: Id
    body: dict[str, Any]

    def reply(self, message_type: str, body: object, **changes: str) -> Self:
        fields = msgspec.to_builtins(body, builtin_types=(bytes,))
        return msgspec.structs.replace(self, version=1, message_type=message_type, body=fields, **changes)

    def refusal(self, error: SubstrateError) -> Self:
        return self.reply("error", {"code": _code_of(error), "message": error.message[:2000]})


class Feature(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    dtype: str
    kind: str = "tensor"
    names: tuple[str, ...] = ()
    semantics: str = ""


class Opening(Struct):
    features: tuple[Feature, ...]
    action_feature: Feature
    semantics: str
    action_interval: float
    mode: str
    encoding: str
    expected_artifact: str | None = None
    chunk_settings: dict[str, str] = field(default_factory=lambda: {"chunk_merge": "append"})
    required_capabilities: tuple[str, ...] = ()


class Floats(Struct, tag_field=_MARK, tag="tensor"):
    dtype: Literal["float32"]
    shape: Shape
    endianness: Literal["little", "big"]
    data: bytes

    @classmethod
    def of(cls, values: object) -> Self:
        array = np.array(values, "<f4")
        return cls("float32", array.shape, "little", array.tobytes())

    def array(self, name: str) -> NDArray[Any]:
        try:
            return np.frombuffer(self.data, "<f4" if self.endianness == "little" else ">f4").reshape(self.shape)
        except ValueError:
            raise RequestError(f"the bytes of {name} do not match its shape", param=name) from None


class Rgb(Struct, tag_field=_MARK, tag="rgb"):
    dtype: Literal["uint8"]
    shape: Shape
    channel_order: Literal["RGB"]
    encoding: Literal["raw", "jpeg"]
    data: bytes

    def image(self, camera: str) -> Image | Tensor:
        if self.encoding == "raw":
            return Tensor(TensorSpec(camera, "UINT8", self.shape), memoryview(self.data))
        name, param = f"the image of camera {camera!r}", f"images.{camera}"
        if Picture(self.data, name, param).size != (self.shape[1], self.shape[0]):
            raise RequestError(f"{name} is not of the shape that it is sent with", param=param)
        return Image(self.data)


class Context(Struct, kw_only=True):
    """What an answer repeats of its observation."""

    artifact_identity: str
    observation_id: Annotated[str, Meta(max_length=200)]
    capture_time: float
    task: Annotated[str, Meta(max_length=MAX_TASK_CHARACTERS)]
    task_version: Whole
    cursor: Whole | None = None
    observation_cursor: Whole | None = None


class Observation(Context, kw_only=True):
    sequence: Whole
    features: dict[str, Floats | Rgb]
    delay: Whole = 0
    canonical_continuation: Floats | None = None


def decode(data: bytes) -> Envelope:
    return read(unpack(data, LIGHT_VALUES), Envelope)


def encode(envelope: Envelope) -> bytes:
    return msgspec.msgpack.encode(envelope)


def read(value: object, shape: type[S]) -> S:
    try:
        return msgspec.convert(value, shape, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise RequestError(f"the message is malformed: {error}", fault=UNKNOWN_FIELD) from None


def _code_of(error: SubstrateError) -> str:
    if error.code in _OWN_CODES:
        return error.code
    if isinstance(error, BudgetError):
        return "timeout"
    if error.code == SUPERSEDED:
        return "stale"
    return {400: "malformed", 413: "malformed", 429: "busy", 503: "busy"}.get(error.status, "execution")
