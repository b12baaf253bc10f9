"""Turns a caller's JSON, or the fields of a form or a message, into the types that check them."""

import asyncio
import codecs
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from substrate.core.errors import RequestError

T = TypeVar("T")

MAX_VALUES = 500_000  # decoding cannot leave the event loop, and this many take tens of milliseconds
_SLICE_BYTES = 2**19


def checked(fields: Mapping[str, object], shape: type[T], strict: bool = True) -> T:
    """Unless it is `strict`, a text may stand for a number or a boolean."""
    try:
        return msgspec.convert(fields, shape, strict=strict)
    except msgspec.ValidationError as error:
        raise _invalid(error) from None


def changes_in(given: Mapping[str, object], shape: type[msgspec.Struct]) -> dict[str, Any]:
    """Those fields of `shape` that are given, checked."""
    try:
        whole = checked(given, shape)
    except RequestError as error:
        known = f"; there are: {', '.join(shape.__struct_fields__)}" * ("unknown field" in error.message)
        raise RequestError(error.message + known, param=error.param) from None
    return {name: getattr(whole, name) for name in given}


async def check_values(body: bytes, objects_only: bool = False) -> None:
    """In slices, since counting through a photograph would hold up other requests."""
    count, weights = 0, {b"{": 4} if objects_only else {b"{": 4, b"[": 4, b",": 1}
    for at in range(0, len(body), _SLICE_BYTES) if len(body) > MAX_VALUES / 4 else ():
        part = body[at : at + _SLICE_BYTES]
        count += sum(weight * part.count(mark) for mark, weight in weights.items() if mark in part)
        if count > MAX_VALUES:
            message = f"the body has over {MAX_VALUES} values, with each list or object counted as four"
            raise RequestError(message, status=413, code="request_too_large")
        await asyncio.sleep(0)


def decode_json(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=shape)
    except msgspec.ValidationError as error:
        raise _invalid(error) from None
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        _refuse_nan(body, error)
        raise RequestError(f"the body is not JSON in UTF-8: {error}") from None


def _refuse_nan(body: bytes, error: Exception) -> None:
    """Python's own encoder writes NaN and Infinity, which JSON lacks. The nearest key before one is its field."""
    if (byte := re.search(r"\(byte (\d+)\)", str(error))) and body.startswith((b"NaN", b"Inf"), at := int(byte[1])):
        keys = re.findall(rb'"(\w+)"\s*:', body[max(at - 2**16, 0) : at])
        field = keys[-1].decode() if keys else None
        raise RequestError(f"{field or 'the body'} has a value that is not finite, at byte {at}", param=field) from None


def _invalid(error: msgspec.ValidationError) -> RequestError:
    field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
    return RequestError(str(error).replace("`$.", "`"), param=field[1] if field else None)
