"""What another process sends has the type that was expected and lies within what was sent, or else it is an error."""

import asyncio
import contextlib
import typing
from pathlib import Path

import msgspec
import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from substrate.core.errors import Failure, RequestError
from substrate.engine import protocol
from substrate.ipc.channel import Channel, socket_pair
from substrate.ipc.parcels import Parcel, pack, unpack
from tests.support.spoiling import as_msgpack, or_refused, quick_and_long, spoiled, spoiled_bytes


@quick_and_long
def test_a_parcels_arrays_lie_within_it(share):
    whole = pack((np.arange(6, dtype=np.float32).reshape(2, 3), range(3), Path("a"))).content
    arrays, good = whole[:64], msgspec.msgpack.decode(whole[64:-8])
    heads = map(as_msgpack, spoiled(good, 20 * share, ["O", "<U0", "a,(", "(9,)f4", -64], items=None))
    for content in [*(arrays + head + whole[-8:] for head in heads), *spoiled_bytes(whole, 2000 * share)]:
        with or_refused(content, (msgspec.DecodeError, UnicodeError, SyntaxError)):
            array, *_ = unpack(Parcel(content), tuple[NDArray[np.float32], range, Path])
            (first, end), (start, stop) = byte_bounds(array), byte_bounds(np.frombuffer(content, np.uint8))
            assert not array.dtype.hasobject and (start <= first <= end <= stop or not array.size)


@quick_and_long
async def test_a_packet_is_messages_of_the_protocol_or_ends_the_channel_for_both(share):
    failure = Failure.of(RequestError("no"))
    sent = [
        protocol.Progress(1, True, True, b"a", 1, 0, 2.0, None, 0, 0, 0, 0, True, failure),
        protocol.Done(2, 0, None),
    ]
    good = msgspec.msgpack.decode(whole := msgspec.msgpack.encode(sent))
    for packet in [
        whole,
        *map(as_msgpack, spoiled(good, share, ["Refused"], None)),
        *spoiled_bytes(whole, 999 * share),
    ]:
        (ours, theirs), heard, closed = socket_pair(), [], asyncio.Event()
        channel = Channel(ours.dup(), protocol.FromEngine, heard.append, closed.set)  # as a worker's has a copy
        with ours, theirs, contextlib.closing(channel), or_refused(packet, ()):
            theirs.settimeout(60)
            theirs.send(packet)
            channel.poll()
            assert all(isinstance(each, typing.get_args(protocol.FromEngine)) for each in heard)
            assert len(heard) == 2 or packet != whole
            assert not (closed.is_set() and packet) or (not heard and theirs.recv(1) == b"")
