"""Nodes read only what was sealed with their secret. Even so, their codec makes nothing but plain data of any bytes."""

import dataclasses
import zlib

import msgpack

from substrate.core.budget import Budget
from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, GenerateRequest, Message, Sampling
from substrate.core.tensors import Tensor, TensorSpec
from substrate.grid.peers import codec
from substrate.grid.peers.messages import Hello
from substrate.grid.secret import Key
from substrate.grid.shared.stream import decrypted
from tests.support.spoiling import as_msgpack, or_refused, quick_and_long, spoiled, spoiled_bytes

PLAIN = type(None), bool, int, float, str, bytes, memoryview, type, msgpack.Timestamp


@quick_and_long
def test_a_damaged_record_or_notice_never_reaches_a_parser(share):
    key, data = Key("a secret that nobody could guess"), zlib.compress(codec.encode(Hello(3)))
    assert decrypted(key, "nodes", sealed := key.encrypt("nodes", b"topic " + data)) == ("topic", data)
    assert {decrypted(key, "nodes", each) for each in spoiled_bytes(sealed, 5000 * share) if each != sealed} == {None}


def is_plain(value):
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value).__module__.startswith("substrate.")
    if isinstance(value, dict | list | tuple):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, PLAIN)


@quick_and_long
def test_a_damaged_frame_is_plain_data_or_the_error_that_ends_its_link(share):
    request = GenerateRequest("m", (Conversation((Message("user", "a"),)),), Sampling(seed=2**70))
    tensor = Tensor(TensorSpec("x", "UINT8", (1,)), memoryview(b"a"))
    whole = codec.encode(frames := [[1, 0, request], [2, 0, [tensor, Budget(9.0)]]])
    assert codec.decode_calls(whole) == frames
    marks = [msgpack.ExtType(0, name) for name in (b"tuple", b"int", b"Tensor", b"Popen", b"\xff")]
    edited = map(as_msgpack, spoiled(msgpack.unpackb(whole), share, marks, None))
    for data in [*edited, *spoiled_bytes(whole, 2000 * share)]:
        for decode in (codec.decode, codec.decode_calls):
            with or_refused(data, (ValueError, TypeError, LookupError, AttributeError, OverflowError, RequestError)):
                assert is_plain(decode(data))
