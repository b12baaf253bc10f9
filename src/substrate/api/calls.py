"""What every inference request says of itself: its model, its budget, and the metadata that goes with its result."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from substrate.api.decoding import whole_characters
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.requests import Request
from substrate.frontend.call import Call
from substrate.frontend.view import View

METADATA_HEADER = "substrate-metadata"
MAX_METADATA_BYTES = 2**16
MAX_METADATA_DEPTH = 16
_CONTENT = "input", "messages", "prompt", "query", "documents", "image", "images", "task", "state", "noise"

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
        """Its request has that, and it should not come back from a worker twice."""
        return msgspec.structs.replace(self, **{name: None for name in _CONTENT if hasattr(self, name)})


def check_supported(body: object, harmless: Mapping[str, tuple[object, ...]]) -> None:
    """`harmless` has the fields that would change the answer, with the values at which they would not."""
    for name, values in harmless.items():
        if (value := getattr(body, name)) is not None and value not in values:
            raise RequestError(f"{name} is not supported; leave it out", code="unsupported_parameter", param=name)


def context_of(models: View, call: Call[Any]) -> int:
    """Its model's, or 0 for a request that will be refused, which is done later and with its trace."""
    try:
        return models.find(call.model or "").context
    except SubstrateError:
        return 0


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
