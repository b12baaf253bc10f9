"""What every inference request says of itself: its model, its budget, and the metadata that goes with its result."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self, TypeVar, TypeVarTuple

import msgspec
from msgspec import Meta

from substrate.api.decoding import whole_characters
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.requests import Request
from substrate.frontend.call import Call
from substrate.frontend.view import View
from substrate.tasks.resources import in_background, in_worker

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

METADATA_HEADER = "substrate-metadata"
MAX_METADATA_BYTES = 2**16
MAX_METADATA_DEPTH = 16
_MODERATE = 8  # times what the event loop would spell itself
_CONTENT = (
    "input",
    "tokens",
    "system",
    "messages",
    "prompt",
    "query",
    "documents",
    "image",
    "images",
    "task",
    "state",
    "noise",
    "previous",
)

Refused = Annotated[Any, Meta(description="Not supported: a value that would change the answer gets a 400.")]


class CallParameters(msgspec.Struct, kw_only=True):
    model: Annotated[str, Meta(max_length=4096)]
    budget_ms: float | None = None
    metadata: dict[str, Any] | None = None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Its model's, in each field that it has and left out."""
        left_out = {name: value for name, value in defaults.items() if getattr(self, name, True) is None}
        return msgspec.structs.replace(self, **left_out) if left_out else self

    def to_request(self) -> Request[Any]:
        raise NotImplementedError

    def without_content(self) -> Self:
        """Drops the bulky fields. Its request holds them already, and a worker would send them back twice."""
        return msgspec.structs.replace(self, **{name: None for name in _CONTENT if hasattr(self, name)})


def check_supported(body: object, harmless: Mapping[str, tuple[object, ...]]) -> None:
    """`harmless` has the fields that would change the answer, with the values at which they would not."""
    for name, values in harmless.items():
        if (value := getattr(body, name)) is not None and value not in values:
            raise RequestError(f"{name} is not supported; leave it out", code="unsupported_parameter", param=name)


async def read_request(
    call: Call[Any], models: View, skim: Callable[..., Any], read: Callable[..., T], sent: Any, form: Any, heavy: bool
) -> T:
    """`skim` finds the model and the metadata in what was `sent`. `read` also gets its `form`, and that model's
    defaults and context, which is 0 for a request that will be refused later, with its trace."""
    call.model, metadata = await in_worker(skim, sent, offload=heavy)
    call.metadata |= metadata
    defaults, context = dict(models.defaults(call.model or "", call.kind)), 0
    with contextlib.suppress(SubstrateError):
        context = models.find(call.model or "").context if heavy else 0
    return await in_worker(read, sent, form, defaults, context, offload=heavy)


async def encode_reply(call: Call[Any], weight: float, encode: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """The event loop spells a reply of a `weight` up to 1. No promise covers a worker's start, or a wait for one."""
    if call.budget.budget_ms and 1 < weight <= _MODERATE:
        return await in_background(encode, *arguments)
    return await in_worker(encode, *arguments, offload=weight > 1)


def inherited_headers(handshake: Call[Any], *others: str) -> dict[str, str]:
    """The headers of a WebSocket's handshake that apply to each request on it: its key, metadata and budget."""
    names = "authorization", "x-api-key", METADATA_HEADER, "substrate-budget-ms", *others
    return {name: handshake.headers[name] for name in names if name in handshake.headers}


def attach(call: Call[Any], given: dict[str, Any] | str | bytes | None) -> None:
    if given:
        call.metadata |= checked_metadata(given)


def checked_metadata(given: dict[str, Any] | str | bytes | None) -> dict[str, Any]:
    """Where a protocol has only text, that is JSON."""
    if not given:
        return {}
    try:
        text = given.encode(errors="surrogateescape") if isinstance(given, str) else given
        text = text if isinstance(text, bytes) else msgspec.json.encode(text)
        if len(text) > MAX_METADATA_BYTES:
            raise RequestError(f"metadata is larger than {MAX_METADATA_BYTES // 2**10} KiB", param="metadata")
        fields = msgspec.json.decode(whole_characters(text), type=dict[str, Any])
        _check_depth(fields, MAX_METADATA_DEPTH)
    except RecursionError:
        raise RequestError(f"metadata is nested over {MAX_METADATA_DEPTH} deep", param="metadata") from None
    except (msgspec.DecodeError, UnicodeError):
        raise RequestError('metadata must be a JSON object, like {"station": "7"}', param="metadata") from None
    return fields


def _check_depth(value: object, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise RecursionError
        for each in value.values() if isinstance(value, dict) else value:
            _check_depth(each, room - 1)
