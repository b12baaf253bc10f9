"""Reads a caller's protobuf message. Two bytes can become a hundred in memory, so its values are counted first."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from substrate.api.decoding import LIGHT_BYTES, LIGHT_VALUES, MAX_VALUES, too_many_values
from substrate.api.grpc import schema
from substrate.core.errors import RequestError

_MESSAGE_VALUES = 20  # that a message within it counts as
_TENSOR_VALUE = 0.5  # so that a tensor may have its 500,000 strings beside the rest
_VARINT_BYTES = 32  # of a tensor's integers, that count as one; each may be a number, and take 16 in memory
_LIGHT_FIELDS = 2048  # counting so many takes 3 ms
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # by wire type
_PACKED_BYTES = {FieldDescriptor.TYPE_DOUBLE: 8, FieldDescriptor.TYPE_FLOAT: 4}  # any other number may take just one


@dataclass(frozen=True, slots=True)
class Heavy:
    """A message that would hold up the event loop, and is left for a worker to parse."""

    data: bytes
    type_name: str


def parse(data: bytes, message_class: Any) -> Any:
    """The message, or a `Heavy`."""
    descriptor = message_class.DESCRIPTOR
    try:
        if len(data) > LIGHT_VALUES:
            counts = list(itertools.islice(_values_by_field(memoryview(data), descriptor, True), _LIGHT_FIELDS))
            if len(data) > LIGHT_BYTES or len(counts) == _LIGHT_FIELDS or sum(counts) > LIGHT_VALUES:
                return Heavy(data, descriptor.full_name)
        return message_class.FromString(data)
    except DecodeError:
        raise RequestError(f"the message is not a {descriptor.full_name}") from None


def opened(message: Any) -> Any:
    """A heavy one is parsed here and now."""
    if not isinstance(message, Heavy):
        return message
    message_class = class_named(message.type_name)
    try:
        counts = itertools.accumulate(_values_by_field(memoryview(message.data), message_class.DESCRIPTOR))
        if any(count > MAX_VALUES for count in counts):
            integers = f"each {_VARINT_BYTES} bytes of a tensor's integers as one, unless they are raw contents"
            raise too_many_values("the message", f"each message in it counted as {_MESSAGE_VALUES}, and {integers}")
        return message_class.FromString(message.data)
    except DecodeError:
        raise RequestError(f"the message is not a {message.type_name}") from None


def parse_light(data: bytes, message_class: Any) -> Any:
    """For a method that takes no more than a name."""
    if isinstance(message := parse(data, message_class), Heavy):
        raise RequestError("the message is too large for this method", status=413, code="request_too_large")
    return message


def class_named(name: str) -> Any:
    return GetMessageClass(schema.pool().FindMessageTypeByName(name))


def fields_of(message: Any) -> dict[str, Any]:
    """Those that are set, as plain values."""
    return {field.name: _plain(value) for field, value in message.ListFields()}


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        return fields_of(value)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return value if isinstance(value, str | bytes | int | float) else list(map(_plain, value))


def _values_by_field(data: memoryview, descriptor: Any, all_numbers: bool = False) -> Iterator[float]:
    """A tensor's floats take no more memory once they are parsed, so they count only among `all_numbers`."""
    at, fields = 0, descriptor.fields_by_number
    while at < len(data):
        tag, at = _varint(data, at)
        field, wire_type, size = fields.get(tag >> 3), tag & 7, 0
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _SIZED:
            size, at = _varint(data, at)
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        if (at := at + size) > len(data):
            raise DecodeError
        if field and field.message_type and wire_type == _SIZED:
            yield _MESSAGE_VALUES
            yield from _values_by_field(data[at - size : at], field.message_type, all_numbers)
        elif field and field.name.endswith("_contents"):
            is_varints = field.is_packed and field.type not in _PACKED_BYTES
            yield _TENSOR_VALUE + (is_varints or (all_numbers and field.is_packed)) * size / _VARINT_BYTES
        else:
            yield max(size // _PACKED_BYTES.get(field.type, 1), 1) if field and field.is_packed else 1


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError
