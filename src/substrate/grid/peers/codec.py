"""Messages, requests and events as MessagePack. Only the plain dataclasses of the modules below are ever made.

A value travels under the names of its class and its fields, without those that have their defaults. So none of these
may be renamed, and no default changed. What a later release adds is passed over in a reply or a heartbeat. In a call
it is refused, since the answer would be to another question.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import msgpack

from substrate.backends.onnx.messages import Signature
from substrate.core import (
    acting,
    backlogs,
    budget,
    classification,
    embedding,
    errors,
    generation,
    requests,
    speaking,
    tensors,
    tokenizing,
    tools,
    transcription,
    vision,
)
from substrate.grid.peers import messages
from substrate.grid.peers.calls import Frame
from substrate.registry import admin, card

_CORE = acting, backlogs, budget, embedding, errors, generation, requests, tensors, tools, transcription, vision
_MODULES = *_CORE, classification, speaking, tokenizing, messages, card, admin
_CLASSES = {x for each in _MODULES for x in vars(each).values() if isinstance(x, type) and dataclasses.is_dataclass(x)}
_DEFAULTS = {each: {x.name: x.default for x in dataclasses.fields(each)} for each in (*_CLASSES, Signature)}
# A value of one of these types is a list: the type's mark, and then what it is made from.
_TYPES: dict[bytes, type] = {each.__name__.encode(): each for each in (*_DEFAULTS, tuple, int)}
_MARKS = {each: msgpack.ExtType(0, name) for name, each in _TYPES.items()}
_AS_IS = "surrogatepass"  # JSON can carry half of a pair
_unpack = functools.partial(msgpack.unpackb, strict_map_key=False, unicode_errors=_AS_IS)


@dataclasses.dataclass(frozen=True)
class Unknown:
    what: str


class _UnknownError(Exception):
    pass


def encode(value: object) -> bytes:
    return msgpack.packb(value, default=_taken_apart, strict_types=True, unicode_errors=_AS_IS, buf_size=4096)  # type: ignore[no-any-return]


def list_head(length: int) -> bytes:
    """With so many encoded values after it, it is the encoding of their list."""
    return b"\xdd" + length.to_bytes(4)


def decode(data: bytes) -> Any:
    return _unpack(data, ext_hook=lambda _, name: _TYPES.get(name, Unknown), list_hook=_put_together)


def decode_calls(data: bytes) -> list[Frame]:
    """A call that has a class or a field of a later release gets an Unknown for its message. The others stand."""
    try:
        return _unpack(data, ext_hook=_known_type, list_hook=_put_wholly_together)  # type: ignore[no-any-return]
    except _UnknownError as error:
        if len(frames := _unpack(data)) == 1:
            return [[*frames[0][:-1], Unknown(str(error))]]
    return [call for frame in frames for call in decode_calls(encode([frame]))]


def _known_type(_: int, name: bytes) -> type:
    if name not in _TYPES:
        raise _UnknownError(name.decode())
    return _TYPES[name]


def _taken_apart(value: Any) -> object:
    if (fields := _DEFAULTS.get(kind := type(value))) is not None:
        return [_MARKS[kind], {name: x for name, usual in fields.items() if (x := getattr(value, name)) is not usual}]
    if isinstance(value, tuple):
        return [_MARKS[tuple], list(value)]
    if kind is int:  # of more than 64 bits
        return [_MARKS[int], str(value)]
    return dict(value) if isinstance(value, Mapping) else value.tolist()  # NumPy's


def _put_together(items: list[Any]) -> object:
    if not (items and isinstance(kind := items[0], type)):
        return items
    if kind is tensors.Tensor:
        return tensors.Tensor(items[1]["spec"], memoryview(items[1]["data"]))
    if (fields := _DEFAULTS.get(kind)) is not None:
        return kind(**{name: value for name, value in items[1].items() if name in fields})
    return None if kind is Unknown else kind(items[1])


def _put_wholly_together(items: list[Any]) -> object:
    fields = _DEFAULTS.get(items[0]) if items and isinstance(items[0], type) else None
    if fields is not None and (unknown := items[1].keys() - fields.keys()):
        raise _UnknownError(f"{min(unknown)} of {items[0].__name__}")
    return _put_together(items)
