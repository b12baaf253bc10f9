"""Worker processes, and the way of values to them and back."""

import asyncio
import contextvars
import gc
import json
import mmap
import os
import re
import resource
import signal
import threading
from collections import OrderedDict, defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from substrate.api.http.replies import encode_json
from substrate.api.open_inference.bodies import read_head
from substrate.core.errors import RequestError, SubstrateError, UnavailableError
from substrate.core.generation import Conversation, GenerateRequest, Message
from substrate.core.requests import Image
from substrate.core.shares import SHARE
from substrate.ipc import pieces, turns, workers
from substrate.ipc.channel import Channel, socket_pair
from substrate.tasks import resources
from substrate.tasks.resources import in_worker
from tests.support.cycles import leaving_no_cycles
from tests.support.servers import eventually

TEXTS = st.text(st.characters(exclude_categories=()))
SCALARS = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | TEXTS | st.binary()
VALUES = st.recursive(
    SCALARS | st.builds(Image, st.binary()) | st.lists(st.integers(-(2**64), 2**64), min_size=8),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXTS | st.integers(), inner),
    max_leaves=20,
)


def there_and_back(value):
    return turns.at_once(pieces.read(turns.at_once(pieces.write(value))))


@settings(max_examples=50)
@given(VALUES, st.integers(1, 999))
def test_a_value_comes_back_the_same_wherever_its_pieces_end(value, piece_bytes):
    with mock.patch.multiple(pieces, PIECE_BYTES=piece_bytes, INLINE_BYTES=200, _RUN=3):
        assert repr(there_and_back(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        "é" * 2**22,
        bytes(2**23),
        tuple(range(500_000)),
        GenerateRequest("a", (Conversation((Message("user", "a"),) * 10_000),)),
    ],
    ids=["text", "bytes", "numbers", "messages"],
)
def test_a_large_value_is_written_and_read_in_many_pieces(value):
    written = turns.at_once(pieces.write(value))
    assert min(len(list(pieces.write(value))), len(list(pieces.read(written)))) > 15
    assert there_and_back(value) == value


def test_what_is_in_shared_memory_already_is_not_copied():
    (spool := pieces.SpillBuffer(0)).write(data := os.urandom(2**20))
    written = turns.at_once(pieces.write([spool.content()[5:], np.arange(6.0).reshape(2, 3)]))
    assert len(written.files[0].content) < 200
    view, array = turns.at_once(pieces.read(written))
    assert (view == data[5:], isinstance(view.obj, mmap.mmap), array.tolist()) == (True, True, [[0, 1, 2], [3, 4, 5]])


def test_the_janitor_outlives_a_failed_chore_and_frees_what_was_viewed_from_a_cycle(caplog):
    def catch_up():
        pieces.start_janitor()((done := threading.Event()).set)
        assert done.wait(30)

    class Slow:
        def __del__(self):  # which lets the janitor run in the middle of a collection
            catch_up()

    pieces.start_janitor()(lambda: 1 / 0)
    (spool := pieces.SpillBuffer(0)).write(b"x" * 100_000)
    inode = (file := Path(f"/proc/self/fd/{spool.parcel().content}")).stat().st_ino
    cycle = [spool.content(), Slow()]
    cycle.append(cycle)
    del spool, cycle
    gc.collect()
    catch_up()
    assert ("ZeroDivisionError" in caplog.text, "BufferError" in caplog.text) == (True, False)
    assert not file.exists() or file.stat().st_ino != inode
    assert not re.search(f" {inode} +/memfd:substrate", Path("/proc/self/maps").read_text())


@pytest.mark.parametrize("value", [OrderedDict, RequestError, np.array([None])])
def test_only_our_own_plain_classes_travel(value):
    with pytest.raises(TypeError):
        there_and_back(value)


def as_tenant(name, work):
    (context := contextvars.copy_context()).run(SHARE.set, name)
    return asyncio.create_task(work, context=context)


async def spelled(value):
    return json.loads(bytes(await in_worker(encode_json, value)))


async def test_a_value_of_more_pieces_than_a_message_could_list_travels(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    assert await spelled(value := ["abcdefgh"] * 10_000) == value


async def test_a_call_leaves_no_cycle_that_would_keep_its_files():
    with leaving_no_cycles():
        assert await spelled(value := "a prompt" * 10_000) == value


async def frozen_worker():
    await spelled(0)
    (process := workers._idle[-1].process).send_signal(signal.SIGSTOP)
    return process


async def test_an_error_comes_back_and_a_fault_is_logged_without_its_words(caplog):
    with pytest.raises(RequestError, match="missing required field `inputs`"):
        await in_worker(read_head, memoryview(b"{}"))
    with pytest.raises(SubstrateError, match="its log says where"):
        await in_worker(encode_json, "secret\ud800")
    assert ("UnicodeEncodeError" in caplog.text, "secret" in caplog.text) == (True, False)
    pid = workers._idle[-1].process.pid
    assert os.getpriority(os.PRIO_PROCESS, pid) == min(os.nice(0) + 10, 19)
    assert resource.prlimit(pid, resource.RLIMIT_CORE) == (0, 0)


async def test_a_tenant_waits_only_for_its_own_calls_and_a_death_at_rest_fails_none(monkeypatch):
    monkeypatch.setattr(workers, "EACH_TENANT", 1)
    process = await frozen_worker()
    first, second = (as_tenant("loud", spelled(number)) for number in (1, 2))
    assert await as_tenant("quiet", spelled(3)) == 3
    assert not (first.done() or second.done())
    process.kill()
    assert (await first, await second) == (1, 2)
    (process := workers._idle[-1].process).kill()
    process.wait()
    assert await spelled(4) == 4


async def test_a_channel_that_ends_before_it_has_written_was_unheard():
    ours, theirs = socket_pair()
    theirs.close()
    (channel := Channel(ours, int, print, print)).send(1)
    assert not channel.poll() and channel.was_unheard


async def test_a_worker_that_dies_at_work_fails_only_its_own_call(monkeypatch):
    monkeypatch.setattr(workers, "EACH_TENANT", 1)
    await spelled(0)
    process = psutil.Process(workers._idle[-1].process.pid)
    resident = process.memory_info().rss
    first, second = (as_tenant("a", spelled(value)) for value in ([[0.1] * 10**6] * 30, 2))
    await eventually(lambda: process.memory_info().rss > resident + 2**22)
    process.kill()
    with pytest.raises(SubstrateError, match="has ended"):
        await first
    assert await second == 2


async def test_a_worker_ends_once_its_caller_has_left_or_it_has_long_been_idle(monkeypatch, caplog):
    monkeypatch.setattr(workers, "GRACE_S", 0.01)
    process = await frozen_worker()
    left = asyncio.create_task(spelled(1))
    await eventually(lambda: all(each.process is not process for each in workers._idle))
    left.cancel()
    await eventually(lambda: process.returncode == -signal.SIGKILL)
    monkeypatch.setattr(workers, "IDLE_S", 0.01)
    assert await spelled(2) == 2
    process = workers._idle[-1].process
    await eventually(lambda: process.returncode is not None)
    assert not caplog.text


async def test_a_call_counts_against_its_tenants_memory(monkeypatch):
    monkeypatch.setattr(resources, "MAX_HELD_BYTES", 2**20)
    with pytest.raises(UnavailableError, match="too many large inputs"):
        await spelled("a" * 2**19)


async def test_a_tenant_gets_one_piece_in_a_turn_of_the_loop_however_many_it_wants():
    order = []

    async def work(name):
        await turns.take_turn()
        order.append(name)

    await asyncio.gather(*(as_tenant(name, work(name)) for name in ["loud"] * 20 + ["quiet"]))
    assert order.index("quiet") == 1


async def test_a_tenants_pieces_are_spaced_out_only_while_another_is_about(monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(turns, "now_ms", lambda: 1e12)
    monkeypatch.setattr(turns, "_latest", {})
    monkeypatch.setattr(turns, "_due_ms", defaultdict(float))
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    for tenants, unspaced in ((["loud"], 100), (["quiet", "loud", "loud"], 64)):
        waits.clear()
        for tenant in tenants:
            turns.note_request(tenant)
        await asyncio.gather(*(as_tenant("loud", turns.take_turn()) for _ in range(100)))
        assert waits.count(0) == unspaced
