"""Reads a caller's protobuf message. Two bytes can become a hundred in memory, so its values are counted first."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from substrate.api.decoding import MAX_VALUES, too_many_values
from substrate.core.errors import RequestError

_MESSAGE_VALUES = 20  # that a message within it counts as
_TENSOR_VALUE = 0.5  # so that a tensor may have its 500,000 strings beside the rest
_VARINT_BYTES = 32  # of a tensor's integers, that count as one; each may be a number, and take 16 in memory
_FIELDS_AT_A_TIME = 1024
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # by wire type
_PACKED_BYTES = {FieldDescriptor.TYPE_DOUBLE: 8, FieldDescriptor.TYPE_FLOAT: 4}  # any other number may take just one


async def parse(data: bytes, message_class: Any) -> Any:
    try:
        if len(data) / 2 * _MESSAGE_VALUES > MAX_VALUES:
            await _check_values(data, message_class.DESCRIPTOR)
        return message_class.FromString(data)
    except DecodeError:
        raise RequestError(f"the message is not a {message_class.DESCRIPTOR.full_name}") from None


def fields_of(message: Any) -> dict[str, Any]:
    """Those that are set, as plain values."""
    return {field.name: _plain(value) for field, value in message.ListFields()}


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        return fields_of(value)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return value if isinstance(value, str | bytes | int | float) else list(map(_plain, value))


async def _check_values(data: bytes, descriptor: Any) -> None:
    count = 0.0
    for index, values in enumerate(_values_by_field(memoryview(data), descriptor), 1):
        if (count := count + values) > MAX_VALUES:
            integers = f"each {_VARINT_BYTES} bytes of a tensor's integers as one, unless they are raw contents"
            raise too_many_values("the message", f"each message in it counted as {_MESSAGE_VALUES}, and {integers}")
        if index % _FIELDS_AT_A_TIME == 0:
            await asyncio.sleep(0)


def _values_by_field(data: memoryview, descriptor: Any) -> Iterator[float]:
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
            yield from _values_by_field(data[at - size : at], field.message_type)
        elif field and field.name.endswith("_contents"):
            is_varints = field.is_packed and field.type not in _PACKED_BYTES
            yield _TENSOR_VALUE + is_varints * size / _VARINT_BYTES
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
