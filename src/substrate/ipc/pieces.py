"""Values of any size on their way to or from a worker, written and read in pieces so that the event loop never stalls.

A value is a series of steps for a stack: each puts plain values on it, or replaces the last few by their container.
The only classes that are ever made are our own dataclasses and structs. Long texts and bytes lie beside the steps.
A memoryview or an array is read where it lies, and one that is in shared memory already is not even copied.
"""

import codecs
import contextlib
import dataclasses
import functools
import importlib
import io
import mmap
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, cast

import msgspec
import numpy as np

from substrate.core.faults import log_fault
from substrate.core.memory_files import new_memory_file
from substrate.ipc.parcels import ALIGNMENT, INLINE_BYTES, Parcel, bytes_of
from substrate.ipc.turns import PIECE_BYTES

_ITEM_BYTES = 512  # the work on a container, counted as that of copying so many bytes
_SCALAR_BYTES = 128
_RUN = 4096  # numbers that make one step
_SHORT = 2**12  # a text or bytes that can be a step
_AS_IS = "surrogatepass"
_END: Any = object()

_chores: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()


@functools.cache
def start_janitor() -> Callable[[Callable[[], object]], None]:
    """Returns what gives a thread a chore. That may be called while an object is being freed."""

    def work() -> None:
        while True:
            try:
                _chores.get()()
            except Exception as fault:
                log_fault("the janitor failed at a chore", fault)

    threading.Thread(target=work, name="substrate-janitor", daemon=True).start()
    return _chores.put


class _Shared(mmap.mmap):
    """Freeing 60 MB takes over 10 ms, so the janitor does it, without the GIL."""

    parcel: Parcel

    def __del__(self) -> None:
        _chores.put(self._free)

    def _free(self) -> None:
        with contextlib.suppress(BufferError):  # a view in a cycle is still being collected, and this goes with it
            self.close()
            del self.parcel


def view_of(parcel: Parcel) -> memoryview:
    if isinstance(parcel.content, bytes):
        return memoryview(parcel.content)
    start_janitor()
    (shared := _Shared(parcel.content, 0, access=mmap.ACCESS_READ)).parcel = parcel
    return memoryview(shared)


class SpillBuffer:
    """Gathers bytes: up to `private_bytes` in this process's memory, and if more come, all in shared memory."""

    def __init__(self, private_bytes: int) -> None:
        self.size, self._private_bytes, self._private = 0, private_bytes, io.BytesIO()
        self._file: list[Parcel] = []

    def write(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        if self.size <= self._private_bytes:
            self._private.write(data)
            return
        if not self._file:
            start_janitor()
            self._file.append(Parcel(new_memory_file("substrate-spool")))
            data, self._private = self._private.getvalue() + data, io.BytesIO()
        while data := data[os.write(int(self._file[0].content), data) :]:
            pass

    def parcel(self) -> Parcel:
        return self._file[0] if self._file else Parcel(self._private.getvalue())

    def content(self) -> bytes | memoryview:
        return view_of(self._file[0]) if self._file else self._private.getvalue()

    def __del__(self) -> None:
        if self._file:
            _chores.put(self._file.clear)


class Serialized(msgspec.Struct):
    files: list[Parcel]  # the value's own, and then those that it points into
    table_at: int  # its own file ends with a table of where each piece of its steps starts and ends
    size: int  # of all that it holds


class _Numbers(list[Any]):
    """A part of a long list."""


def write(value: object) -> Generator[None, None, Serialized]:
    buffer, others, pieces, steps = SpillBuffer(INLINE_BYTES), list[Parcel](), list[tuple[int, int]](), list[object]()
    work = lent = 0

    def add_steps() -> None:
        start = buffer.size
        buffer.write(msgspec.msgpack.encode(steps))
        pieces.append((start, buffer.size))
        steps.clear()

    def lend(parcel: Parcel) -> int:
        if parcel not in others:
            others.append(parcel)
        return 1 + others.index(parcel)

    def add_bytes(data: str | bytes | memoryview) -> Generator[None, None, list[int]]:
        nonlocal work, lent
        if isinstance(data, memoryview) and isinstance(data.obj, _Shared) and len(data) > INLINE_BYTES:
            start, lent = _address(data) - _address(data.obj), lent + len(data)
            return [lend(data.obj.parcel), start, start + len(data)]
        buffer.write(bytes(-buffer.size % ALIGNMENT))
        start = buffer.size
        for at in range(0, len(data), PIECE_BYTES):
            if at:
                yield
            part = data[at : at + PIECE_BYTES]
            buffer.write(part.encode(errors=_AS_IS) if isinstance(part, str) else part)
        work += _ITEM_BYTES + min(len(data), PIECE_BYTES)
        return [0, start, buffer.size]

    open_ones: list[tuple[Iterator[Any], object]] = [(iter([value]), None)]  # each container's items, and its step
    while open_ones:
        if work > PIECE_BYTES:
            work = 0
            add_steps()
            yield
        item: Any = next(open_ones[-1][0], _END)
        kind, work = type(item), work + _SCALAR_BYTES
        if item is _END:
            steps.append(open_ones.pop()[1])
        elif item is None or kind in (bool, float) or (kind is int and item.bit_length() < 64):
            steps.append(item)
        elif (kind is bytes or (kind is str and item.isascii())) and len(item) < _SHORT:
            steps.append(item)
            work += len(item)
        elif kind in (str, bytes, memoryview):
            steps.append([kind.__name__, *(yield from add_bytes(item))])
        elif isinstance(item, np.ndarray | np.generic):
            place = yield from add_bytes(bytes_of(item))
            steps.append(["array", *place, item.dtype.str, item.shape])
        elif kind is Parcel:
            steps.append(["parcel", item.content if isinstance(item.content, bytes) else lend(item)])
        elif kind is _Numbers:
            steps.append(["numbers", item])
            work += 32 * len(item)
        elif kind is int:
            steps.append(["int", hex(item)])
        elif item is msgspec.UNSET:
            steps.append(["unset"])
        elif isinstance(item, type):
            steps.append(["class", _name_of(item)])
        else:
            open_ones.append(_opened(item))
            work += _ITEM_BYTES
    steps.pop()
    add_steps()
    table_at = buffer.size
    buffer.write(msgspec.msgpack.encode(pieces))
    return Serialized([buffer.parcel(), *others], table_at, buffer.size + lent)


def read(written: Serialized) -> Generator[None, None, Any]:
    files, stack = [view_of(each) for each in written.files], list[Any]()
    written.files.clear()  # which leaves their freeing to the janitor
    for number, (start, end) in enumerate(msgspec.msgpack.decode(files[0][written.table_at :])):
        if number:
            yield
        for step in msgspec.msgpack.decode(files[0][start:end]):
            if type(step) is not list:
                stack.append(step)
            elif (what := step[0]) in ("str", "bytes", "memoryview", "array"):
                data = files[step[1]][step[2] : step[3]]
                if what == "array":
                    stack.append(np.frombuffer(data, step[4]).reshape(step[5]))  # which makes no array of objects
                else:
                    stack.append(data if what == "memoryview" else (yield from _copied(data, what == "str")))
            elif what == "parcel":
                stack.append(
                    Parcel(step[1]) if isinstance(step[1], bytes) else cast(_Shared, files[step[1]].obj).parcel
                )
            elif what == "numbers":
                stack += step[1]
            elif what == "unset":
                stack.append(msgspec.UNSET)
            elif what in ("int", "class"):
                stack.append(int(step[1], 16) if what == "int" else _class_named(step[1]))
            else:
                first = len(stack) - step[1]
                stack[first:] = [_closed(what, stack[first:])]
    return stack.pop()


def _copied(data: memoryview, is_text: bool) -> Generator[None, None, str | bytes]:
    if len(data) <= PIECE_BYTES:
        return str(data, "utf-8", _AS_IS) if is_text else bytes(data)
    text, file, decoder = "", io.BytesIO(), codecs.getincrementaldecoder("utf-8")(_AS_IS)
    for at in range(0, len(data), PIECE_BYTES):
        yield
        if is_text:
            text += decoder.decode(data[at : at + PIECE_BYTES])  # CPython extends it in place, as it does the file
        else:
            file.write(data[at : at + PIECE_BYTES])
    return text if is_text else file.getvalue()


def _opened(value: Any) -> tuple[Iterator[Any], object]:
    kind: Any = type(value)
    if kind in (list, tuple):
        return iter(value) if len(value) < 8 else _in_runs(value), [kind.__name__, len(value)]
    if kind is dict:
        return (each for pair in value.items() for each in pair), ["dict", 2 * len(value)]
    return (getattr(value, name) for name in _fields_of(kind)), [_name_of(kind), len(_fields_of(kind))]


def _in_runs(values: Sequence[Any]) -> Iterator[Any]:
    for at in range(0, len(values), _RUN):
        kinds = set(map(type, run := values[at : at + _RUN]))
        are_numbers = kinds == {float} or (kinds == {int} and max(max(run), -min(run)).bit_length() < 64)
        yield from [_Numbers(run)] if are_numbers else run


def _closed(name: str, items: list[Any]) -> object:
    if name in ("list", "tuple"):
        return items if name == "list" else tuple(items)
    if name == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    kind = _class_named(name)
    return kind(**dict(zip(_fields_of(kind), items, strict=True)))


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}"


@functools.cache
def _class_named(name: str) -> type:
    module, _, own = name.partition(":")
    if not module.startswith("substrate."):
        raise TypeError(f"{name} cannot travel")
    kind: type = getattr(importlib.import_module(module), own)
    _fields_of(kind)
    return kind


@functools.cache
def _fields_of(kind: Any) -> tuple[str, ...]:
    """Raises TypeError for anything but a struct or a dataclass."""
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    return tuple(each.name for each in dataclasses.fields(kind) if each.init)


def _address(data: Any) -> int:
    return int(np.frombuffer(data, np.uint8).ctypes.data)
