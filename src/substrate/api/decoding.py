"""Turns a caller's JSON, or the fields of a form or a message, into the types that check them."""

import codecs
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from substrate.core.errors import UNKNOWN_FIELD, RequestError
from substrate.ipc.turns import take_turn

T = TypeVar("T")

MAX_VALUES = 500_000  # each may take a hundred bytes of memory, however short its JSON
# The event loop decodes a body within these itself, in a few milliseconds. So a camera frame, or a long conversation
# with its tools, never waits for a worker to start.
LIGHT_BYTES, LIGHT_VALUES = 2**22, 8192
_LIGHT_ESCAPES = 2**17  # twice as many as base64 of that size has, if its slashes are escaped
_WEIGHTS = {b"{": 4, b"[": 4, b",": 1}
_SLICE_BYTES = 2**17
_QUOTED = 150  # characters at either end of a long message
# The escape of one half of a UTF-16 pair, with no other half beside it.
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)
# For traces, by how msgspec's message begins. The rest of that may quote the request.
_FAULTS = {
    r"Object contains unknown": UNKNOWN_FIELD,
    r"Object missing": "it is missing",
    r"Expected `[^`]*`, got": "it has the wrong type",
    r"Expected `\w+` of length": "it is too long or too short",
    r"Expected `\w+` [<>]": "it is out of range",
    r"Invalid (enum )?value": "it is none of the allowed values",
}
_TYPES = {"float": "a number", "int": "a whole number", "str": "a string", "bool": "true or false", "null": "null"}
_TYPES |= {"array": "an array", "object": "an object", "bytes": "a string in base64"}
_FLOAT = re.compile(rb"([:,\[]\s*+)(-?\d{1,20}+(?=[.eE])(?:\.\d{1,20})?(?:[eE][-+]?\d{1,2})?)(?=\s*+[,\]}])")


def checked(fields: Mapping[str, object], shape: type[T], strict: bool = True) -> T:
    """Unless it is `strict`, a text may stand for a number or a boolean."""
    try:
        try:
            return msgspec.convert(fields, shape, strict=strict)
        except msgspec.ValidationError as error:
            if not _wanted_integer(error):
                raise
            msgspec.convert(_with_integers(fields), shape, strict=strict)
            return msgspec.convert(fields, shape, strict=False)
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


async def is_heavy(body: bytes | memoryview) -> bool:
    """Whether decoding it would hold up the event loop. Only a large body is ever a memoryview."""
    if isinstance(body, memoryview) or (b"\\" in body and body.count(b"\\") > _LIGHT_ESCAPES):
        return True
    for number, (count, quotes) in enumerate(count_marks(body, _WEIGHTS) if len(body) > LIGHT_VALUES else ()):
        if max(count, quotes / 4) > LIGHT_VALUES:
            return True
        if number % 4 == 3:
            await take_turn()
    return False


def check_values(body: bytes, objects_only: bool = False) -> None:
    weights = {b"{": 4} if objects_only else _WEIGHTS
    for count, quotes in count_marks(body, weights) if len(body) > MAX_VALUES / 4 else ():
        if max(count, quotes / 4) > MAX_VALUES:  # a value and its name have four at most
            raise too_many_values("the body", "each list or object counted as four")


def count_marks(json: bytes, weights: Mapping[bytes, int]) -> Iterator[tuple[int, int]]:
    """The sum so far of the marks outside strings, and the quotes so far. It goes by slices, to save memory."""
    count, quotes, at = 0, 0, 0
    while part := json[at : at + _SLICE_BYTES]:
        at += len(part)
        if b"\\" in part:
            part = part.replace(b"\\\\", b"").replace(b'\\"', b"")
            at += part.endswith(b"\\")  # it escapes the next slice's first byte
        pieces = part.split(b'"') if b'"' in part else [part]
        outside = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        count += sum(weight * outside.count(mark) for mark, weight in weights.items() if mark in outside)
        yield count, quotes


def too_many_values(whole: str, counting: str) -> RequestError:
    return RequestError(
        f"{whole} has over {MAX_VALUES:,} values, with {counting}", status=413, code="request_too_large"
    )


def decode_json(body: bytes, shape: type[T]) -> T:
    try:
        body = body.removeprefix(codecs.BOM_UTF8)
        try:
            return _decode(body, shape)
        except msgspec.DecodeError as error:  # only now, since the search is slower than decoding
            if isinstance(error, msgspec.ValidationError) or (mended := whole_characters(body)) is body:
                raise
        return _decode(body := mended, shape)
    except msgspec.ValidationError as error:
        raise _invalid(error) from None
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply; the limit is about 900 levels") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        _refuse_nan(body, error)
        raise RequestError(f"the body is not JSON in UTF-8: {error}", fault="the body is not JSON in UTF-8") from None


def whole_characters(json: bytes) -> bytes:
    """JavaScript can cut a text inside an emoji, and then writes the half as an escape. That becomes U+FFFD."""
    if b"\\ud" not in json and b"\\uD" not in json:
        return json
    mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", json.replace(b"\\\\", rb"\u005c"), MAX_VALUES)
    return mended if count else json


def _decode(body: bytes, shape: type[T]) -> T:
    """To JSON Schema 6.0 is an integer. msgspec takes it only in its lax mode, which also takes "6" and "nan". So a
    copy with plain integers is checked strictly, and the body itself, whose other floats must stay, is read laxly."""
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        if not _wanted_integer(error):
            raise
    msgspec.json.decode(_with_plain_integers(body), type=shape)
    return msgspec.json.decode(body, type=shape, strict=False)


def _with_plain_integers(json: bytes) -> bytes:
    """Strings are set aside first. A table in one may have more numbers than the event loop has time for."""
    pieces = json.replace(b"\\\\", rb"\u005c").replace(b'\\"', rb"\u0022").split(b'"')
    outside = b'"'.join(pieces[::2])
    plain = _FLOAT.sub(lambda x: x[1] + b"%d" % float(x[2]) if float(x[2]).is_integer() else x[0], outside, MAX_VALUES)
    pieces[::2] = plain.split(b'"')
    return b'"'.join(pieces)


def _wanted_integer(error: msgspec.ValidationError) -> bool:
    return bool(re.match(r"Expected `[^`]*\bint\b[^`]*`, got `float`", str(error)))


def _with_integers(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _with_integers(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _refuse_nan(body: bytes, error: Exception) -> None:
    """Python's own encoder writes NaN and Infinity, which JSON lacks. The nearest key before one is its field."""
    if (byte := re.search(r"\(byte (\d+)\)", str(error))) and body.startswith((b"NaN", b"Inf"), at := int(byte[1])):
        keys = re.findall(rb'"(\w+)"\s*:', body[max(at - 2**16, 0) : at])
        field = keys[-1].decode() if keys else None
        message = f"{field or 'the body'} has a value that is not finite, at byte {at}"
        raise RequestError(message, param=field, fault=UNKNOWN_FIELD) from None


def _invalid(error: msgspec.ValidationError) -> RequestError:
    """msgspec quotes a wrong word or name whole, however long it is, and ends with the path to it."""
    text = str(error)
    text = text if len(text) <= 2 * _QUOTED else f"{text[:_QUOTED]}...{text[-_QUOTED:]}"
    field = re.search(r"`\$\.(\w+)[^`]*`$", text, re.ASCII) or re.match(r"Object [\w ]+ field `(\w+)`", text, re.ASCII)
    fault = next((words for start, words in _FAULTS.items() if re.match(start, text)), None)
    return RequestError(_in_our_words(text), param=field[1] if field else None, fault=fault)


def _in_our_words(text: str) -> str:
    """msgspec speaks of Python's types, and names the field last."""

    def named(types: str) -> str:
        return " or ".join(_TYPES.get(each, each) for each in types.split(" | "))

    fault, path = found.groups() if (found := re.fullmatch(r"(.*) - at `\$\.?(.*)`", text, re.S)) else (text, "")
    field = path or "the body"
    if found := re.fullmatch(r"Expected `([^`]+)`(.*?)(?:, got `([^`]+)`)?", fault):
        bounds = re.sub(r"(?<=\d)\.0$", "", found[2])
        return f"{field} must be {named(found[1])}{bounds}" + (f", not {named(found[3])}" if found[3] else "")
    if found := re.fullmatch(r"Invalid (?:enum )?value (.*)", fault, re.S):
        return f"{field} cannot be {found[1]}"
    if fault.startswith("Object "):
        fault = fault.replace("Object contains", "has an", 1).replace("Object missing", "is missing", 1)
        return f"{field} {fault}"
    return f"{path}: {fault}" if path else fault
