"""What comes at a bad moment in a Grid: while a notice is posted, or a link is closed."""

import asyncio
import contextlib
import zlib
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from substrate.grid.peers import codec
from substrate.grid.peers.heartbeat import Heartbeat
from substrate.grid.peers.member import Member, Peer
from substrate.grid.peers.members import Members
from substrate.grid.peers.messages import Beat, Notice
from substrate.grid.peers.notices import Notices
from substrate.grid.shared.records import NodeRecord

BEAT = Beat(name="far", run="1", number=1, state="ready", stock=1)


@contextlib.asynccontextmanager
async def two_members(monkeypatch):
    """Of which the one other node is linked only for a call."""

    @contextlib.asynccontextmanager
    async def dial(*_):
        try:
            yield mock.Mock(heard=0, run=lambda *_: asyncio.Event().wait())
        finally:
            await asyncio.sleep(0)

    async def greet(peer):
        peer._has_greeted, peer._stock_number = True, BEAT.stock
        peer.tried.set()

    monkeypatch.setattr("substrate.grid.peers.member.dial", dial)
    monkeypatch.setattr("substrate.grid.peers.member.Peer.greet", greet)
    monkeypatch.setattr("substrate.grid.peers.following.choose", lambda *_: (set(), set()))
    nodes = {name: NodeRecord(name=name, url="", region="r", run="1") for name in ("me", "far")}
    members = Members(nodes["me"], mock.Mock(nodes=nodes), mock.Mock(), mock.Mock())
    running = asyncio.create_task(members.run(False))
    await asyncio.sleep(0)
    yield members
    running.cancel()
    await asyncio.wait([running])


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_call_gets_a_new_link_while_the_last_is_being_closed(monkeypatch, turns):
    async with two_members(monkeypatch) as members:
        members.read(Notice(BEAT, {}))
        await (peer := members.peers["far"]).reach()
        members._stop(peer)
        for _ in range(turns):
            await asyncio.sleep(0)
        async with asyncio.timeout(5):
            await peer.reach()
        assert peer.caller


async def test_a_notice_that_comes_just_before_a_link_is_closed_holds(monkeypatch):
    async with two_members(monkeypatch) as members:
        members.read(Notice(BEAT, {}))
        await (peer := members.peers["far"]).reach()
        members.read(Notice(replace(BEAT, number=2, stock=2, state="leaving"), stock := {"m": mock.Mock()}))
        members._stop(peer)
        await asyncio.wait([members._tasks[peer]])
        assert (peer.stock, peer.beat.state) == (stock, "leaving")


async def test_a_beat_that_a_reply_overtook_does_not_make_an_idle_node_look_busy(monkeypatch):
    monkeypatch.setattr("substrate.grid.peers.member.now_ms", clock := mock.Mock(return_value=0))
    async with two_members(monkeypatch) as members:
        members.read(Notice(BEAT, {}))
        await (peer := members.peers["far"]).reach()
        peer.caller.receive([0, 0, True, None])
        peer.hear(replace(BEAT, number=2, requests=1))
        assert peer.requests == 0
        clock.return_value = 300
        peer.hear(replace(BEAT, number=3, requests=2))
        assert peer.requests == 2


async def test_a_node_without_a_notice_gives_up_its_place_once_it_has_been_tried(monkeypatch):
    async with two_members(monkeypatch) as members:
        monkeypatch.setattr("substrate.grid.peers.member.dial", mock.Mock(side_effect=TimeoutError))
        changes, peer = members.changes, members.peers["far"]
        members._start(peer)
        await peer.tried.wait()
        assert members.changes > changes


async def test_a_node_that_is_called_lost_while_it_posts_says_again_that_it_lives(monkeypatch):
    async with two_members(monkeypatch) as members:

        async def post(notice):
            posted.put_nowait(notice)
            await notices._take([("", zlib.compress(codec.encode(replace(notice, is_lost=True))))], 1)

        notices, posted = Notices(mock.Mock(), members), asyncio.Queue()
        notices._post = post
        posting = asyncio.create_task(notices.keep_posting())
        async with asyncio.timeout(5):
            assert await posted.get() == await posted.get()
        posting.cancel()


@given(st.lists(st.sampled_from(["use", "renew", "send", "lose", "post", "read", "stale"]), max_size=30))
@example(["use", "renew", "post", "read"])
@example(["use", *["renew"] * 5])
@example(["use", "send", "stale", "send"])
def test_a_keys_use_counts_once_whatever_comes_between_two_heartbeats(events):
    """A notice has no use, and may be of the last run of its node. No two beats in a row are lost."""
    record, counted, notices, is_lost = NodeRecord(name="far", url="", region="r", run="1"), [], [], [False]
    peer = Peer(record, mock.Mock(), lambda *use: counted.append(use), mock.Mock())
    node = mock.MagicMock(fault=None, request_count=0, free_bytes=0)
    members = mock.Mock(me=(far := Member(record)))
    heartbeat = Heartbeat(node, members, [], dict, dict, mock.Mock(waiting=0))

    async def tell(_, data):
        if not is_lost[-1]:
            peer.hear(codec.decode(data))

    async def play():
        for number, event in enumerate([*events, "send"]):
            if event == "use":
                heartbeat.note_use(str(number), 1, 7)
            elif event == "renew":
                heartbeat.renew()
            elif event == "post":
                notices.append(Notice(replace(far.beat, used=()), {}))
            elif event == "read" and notices:
                peer.read(notices.pop(0))
            elif event == "stale":
                peer.read(Notice(replace(BEAT, run="0", number=999), {}))
            elif event in ("send", "lose"):
                is_lost.append(event == "lose" and not is_lost[-1])
                await heartbeat.send(mock.Mock(tell=tell))

    asyncio.run(play())
    assert counted == [(str(number), 1, 7) for number, event in enumerate(events) if event == "use"]
