"""What all of the SDK's calls have in common: addresses, the key, errors and streams. There is no I/O here."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import httpx

from substrate.core.errors import SUPERSEDED, BudgetError, RequestError, SubstrateError, UnavailableError

P = TypeVar("P", covariant=True)

DEFAULT_BASE_URL = "http://127.0.0.1:8000"

# An answer without a budget may wait long in a queue. A connection that takes long is a server that is not there.
_ANSWER_S, CONNECT_S = 600, 5
_LEAST_PATIENCE_S = 2.0
TIMEOUT = httpx.Timeout(_ANSWER_S, connect=CONNECT_S)
LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=60)


def addresses(base_url: str | Sequence[str] | None) -> list[str]:
    given = base_url or os.environ.get("SUBSTRATE_BASE_URL") or DEFAULT_BASE_URL
    urls = [url.strip() for url in (given.split(",") if isinstance(given, str) else given)]
    for url in urls:
        with contextlib.suppress(httpx.InvalidURL):
            if (parsed := httpx.URL(url)).scheme in ("http", "https") and parsed.host:
                continue
        raise RequestError(f"{url!r} is not an address like {DEFAULT_BASE_URL}", param="base_url")
    return [url.rstrip("/").removesuffix("/v1") for url in urls]


def timeout_within(left_s: float | None) -> httpx.Timeout:
    """While other addresses remain. One that needs half the time to connect would need the rest for the trip alone."""
    return TIMEOUT if left_s is None else httpx.Timeout(_ANSWER_S, connect=min(left_s / 2, CONNECT_S))


def patience_for(budget_ms: float | None) -> float:
    """In seconds: how long a WebSocket may take to open, or be silent. Either would make a turn late."""
    return max(budget_ms / 1000, _LEAST_PATIENCE_S) if budget_ms else _ANSWER_S


def key_headers(api_key: str | None) -> dict[str, str]:
    key = (api_key or os.environ.get("SUBSTRATE_API_KEY", "")).strip()
    if not key or not (key.isascii() and key.isprintable()):
        message = "no usable key: pass api_key, or set SUBSTRATE_API_KEY"
        raise RequestError(message, status=401, code="invalid_api_key", param="api_key")
    return {"Authorization": f"Bearer {key}"}


def error_of(response: httpx.Response) -> SubstrateError:
    try:
        return _error(response.json()["error"], response.status_code)
    except (ValueError, LookupError, TypeError, RecursionError):  # a proxy's page, perhaps
        return _error({"message": f"{response.url} answered {response.status_code}"}, response.status_code)


def error_in_stream(body: Mapping[str, Any]) -> SubstrateError:
    """With the status that it would have had before the stream began."""
    if body.get("type") == "invalid_request_error":
        return _error(body, RequestError.status)
    is_fault = body.get("code") in (None, SubstrateError.code)
    return _error(body, SubstrateError.status if is_fault else UnavailableError.status)


def check_whole(choice: Mapping[str, Any], wants_json: bool) -> None:
    """The SDK gives only the text, so its caller could not tell half an object from a whole one."""
    if wants_json and choice.get("finish_reason") == "length":
        message = "the answer reached `max_tokens` or the model's context before its JSON was whole"
        raise SubstrateError(message, code="answer_incomplete", param="max_tokens")


class Reader(Protocol[P]):
    """From a stream's bytes to its pieces."""

    def feed(self, data: bytes) -> Iterator[P]: ...

    def finish(self) -> None: ...


class SoundReader:
    """The network cuts anywhere, and a player of raw PCM takes only whole samples."""

    def __init__(self, sample_bytes: int) -> None:
        self._sample_bytes, self._rest = sample_bytes, b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        data = self._rest + data
        end = len(data) - len(data) % self._sample_bytes
        self._rest = data[end:]
        if end:
            yield data[:end]

    def finish(self) -> None:
        if self._rest:
            raise UnavailableError("the sound broke off before its end")


class StreamReader:
    """Reads server-sent events from bytes. Only a newline ends a line: text may hold U+2028 and its like."""

    def __init__(self, wants_json: bool = False) -> None:
        self._wants_json = wants_json
        self._rest = b""
        self._done = False

    def feed(self, data: bytes) -> Iterator[str]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field != b"data":
                continue
            if value.strip() == b"[DONE]":
                self._done = True
                continue
            with expecting_substrate():
                event = json.loads(value)
                if "error" in event:
                    raise error_in_stream(event["error"])
                for choice in event["choices"]:
                    check_whole(choice, self._wants_json)
                text = "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            if text:
                yield text

    def finish(self) -> None:
        if not self._done:
            raise UnavailableError("the stream broke off before its end")


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        raise UnavailableError(
            f"cannot reach {url}: {str(error) or type(error).__name__}", code="unreachable"
        ) from error


@contextlib.contextmanager
def expecting_substrate() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UnavailableError("the reply is not in the form of Substrate's API") from error


def _error(body: Mapping[str, Any], status: int) -> SubstrateError:
    message, code = body["message"], body.get("code")
    kind = SubstrateError
    if code in ("budget_unmeetable", "budget_exceeded"):
        kind = BudgetError
    elif status in (408, 429, 502, 503, 504):
        kind = UnavailableError
    elif status < 500 and code != SUPERSEDED:
        kind = RequestError
    error = kind(message, status=status, code=code, param=body.get("param"))
    if isinstance(error, BudgetError):
        error.predicted_ms = body.get("predicted_ms")
    return error
