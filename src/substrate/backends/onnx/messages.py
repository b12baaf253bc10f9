"""What the server and a child say to each other. A message is a header after its length, and then tensors' bytes."""

import asyncio
import itertools
import socket
import struct
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from substrate.core.tensors import DATATYPES, Tensor, TensorSpec

_LENGTH = struct.Struct("<Q")
_ITEM_BYTES = {name: np.dtype(code).itemsize for name, code in DATATYPES.items()}


@dataclass(frozen=True, slots=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    examples: tuple[tuple[TensorSpec, ...], ...] = ()  # inputs that it was seen to run on
    batches: bool = False  # its operator lets requests share a step; the file itself cannot show that they may
    defaults: tuple[TensorSpec, ...] = ()  # further inputs, which a request may leave out


@dataclass(frozen=True, slots=True)
class Feed:
    """One caller's inputs, with the outputs that it wants; or its results, or why it has none."""

    tensors: Sequence[Tensor] = ()
    outputs: tuple[str, ...] = ()
    error: str | None = None


SWEEP = Feed(error="it only ends the step before it")  # which the child sends back as it came
Message = Sequence[Feed]
_Header = list[tuple[list[tuple[TensorSpec, int]], tuple[str, ...], str | None]]


def send(link: socket.socket, message: Message) -> None:
    for part in _parts(message):
        link.sendall(part)


async def send_async(link: socket.socket, message: Message) -> None:
    for part in _parts(message):
        await asyncio.get_running_loop().sock_sendall(link, part)


def receive(link: socket.socket) -> Message:
    reader = _reader(message := list[Feed]())
    room = next(reader, None)
    while room is not None:
        room = room[_counted(link.recv_into(room)) :] or next(reader, None)
    return message


async def receive_async(link: socket.socket) -> Message:
    reader = _reader(message := list[Feed]())
    room = next(reader, None)
    while room is not None:
        room = room[_counted(await asyncio.get_running_loop().sock_recv_into(link, room)) :] or next(reader, None)
    return message


def _parts(message: Message) -> list[bytes | memoryview]:
    header = msgspec.msgpack.encode(
        [([(each.spec, len(each.data)) for each in feed.tensors], feed.outputs, feed.error) for feed in message]
    )
    return [_LENGTH.pack(len(header)) + header, *(each.data for feed in message for each in feed.tensors if each.data)]


def _reader(message: list[Feed]) -> Generator[memoryview]:
    """Yields the buffers that must be filled, one after another, and adds to `message` what they then hold.

    Raises ConnectionError if that is no message."""
    yield (length := memoryview(bytearray(_LENGTH.size)))
    try:
        yield (header := _room(*_LENGTH.unpack(length)))
        for sized, outputs, error in msgspec.msgpack.decode(header, type=_Header):
            tensors = list(itertools.starmap(_unfilled, sized))
            yield from (tensor.data for tensor in tensors if tensor.data)
            message.append(Feed(tensors, outputs, error))
    except (msgspec.DecodeError, ValueError, MemoryError):  # a file can damage the memory of its process
        raise ConnectionError from None


def _unfilled(spec: TensorSpec, size: int) -> Tensor:
    if spec.datatype not in _ITEM_BYTES or min(spec.shape, default=0) < 0:
        raise ValueError
    if spec.datatype != "BYTES" and size != spec.count * _ITEM_BYTES[spec.datatype]:
        raise ValueError
    return Tensor(spec, _room(size))


def _room(size: int) -> memoryview:
    """It takes memory only as it is filled."""
    return np.empty(size, np.uint8).data


def _counted(received: int) -> int:
    if not received:
        raise ConnectionError
    return received
