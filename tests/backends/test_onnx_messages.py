"""A message arrives as it was sent; and what is no message ends the link."""

import asyncio
import contextlib
import socket
import struct

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from substrate.backends.arrays import as_array, as_tensor
from substrate.backends.onnx import messages
from substrate.backends.onnx.files import OnnxFile
from substrate.backends.onnx.memory import Allowance, Pool
from substrate.backends.onnx.messages import Feed
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.tensors import DATATYPES
from tests.support import graphs
from tests.support.servers import eventually
from tests.support.spoiling import quick_and_long, spoiled, spoiled_bytes

SHAPES = numpy_st.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
NUMBERS = numpy_st.arrays(st.sampled_from([code for code in DATATYPES.values() if code != "O"]), SHAPES)
TENSORS = st.builds(as_tensor, st.text(), NUMBERS | numpy_st.arrays(object, SHAPES, elements=st.text()))
FEEDS = st.builds(Feed, st.lists(TENSORS, max_size=3), st.lists(st.text()).map(tuple), st.none() | st.text())
HEADER = [[[[{"name": "y", "datatype": "FP32", "shape": [2, 3]}, 24]], ["y"], None]]


def received(send):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            send(theirs)
        return messages.receive(ours)


def framed(header):
    return struct.pack("<Q", len(packed := msgspec.msgpack.encode(header))) + packed + bytes(24)


@settings(max_examples=30)
@given(st.lists(FEEDS, max_size=3))
def test_a_message_arrives_as_it_was_sent(message):
    assert received(lambda link: messages.send(link, message)) == message


@quick_and_long
def test_a_spoiled_message_is_whole_tensors_or_ends_the_link(share):
    sent = list(spoiled_bytes(framed(HEADER), 8000 * share))
    for header in spoiled(HEADER, 1, ["FP16", "INT32"]):
        with contextlib.suppress(OverflowError, UnicodeError):  # MessagePack has no such value
            sent.append(framed(header))
    for content in sent:
        with contextlib.suppress(ConnectionError):
            for tensor in (x for feed in received(lambda link, c=content: link.sendall(c)) for x in feed.tensors):
                assert as_array(tensor).shape == tensor.spec.shape


@pytest.mark.parametrize("answer", [[], [[[[{"name": "y", "datatype": "FP32", "shape": [7]}, 24]], [], None]]])
async def test_a_process_that_talks_nonsense_fails_its_step_and_is_replaced(tmp_path, monkeypatch, answer):
    async def nonsense(_):
        return received(lambda link: link.sendall(framed(answer)))

    program = OnnxProgram(
        OnnxFile.at(graphs.saved(tmp_path, graphs.LOOKUP)), 1, Allowance(2**25, Pool(0)), examine=False
    )
    feeds = [Feed([as_tensor("index", np.array([1]))])]
    with monkeypatch.context() as patch:
        patch.setattr(messages, "receive_async", nonsense)
        await asyncio.wait_for((step := program.prepare(feeds)).run(), 60)
    assert step.result.code == "model_crashed"
    await asyncio.wait_for((step := program.prepare(feeds)).run(), 60)
    assert as_array(step.result[0].tensors[0]) == [20]

    step.pause()  # just too late, which must not leave the process unable to give its memory back
    process = psutil.Process(program._keeper.state[0].process.pid)
    await eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    monkeypatch.setattr("substrate.backends.onnx.program.IDLE_S", 0)
    step.free()
    await eventually(lambda: process.status() != psutil.STATUS_STOPPED)
    program.unload()
