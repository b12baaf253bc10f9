"""A key's use at one node counts at the others, whichever node stops and whatever the links carry."""

import asyncio
import contextlib
from unittest import mock

import pytest

from substrate.grid import rates
from substrate.grid.peers import following, heartbeat
from tests.support.grids import Nats
from tests.support.members import start_member
from tests.support.servers import eventually


@contextlib.asynccontextmanager
async def three_members(folder):
    """With a key that has too small a rate for any of its use to fade during a test."""
    async with contextlib.AsyncExitStack() as stack:
        stack.callback((nats := Nats(folder / "nats", 1)).kill)
        nats.start()
        nodes = [await start_member(f"n{n}", nats.url, folder) for n in range(3)]
        for each in nodes:
            stack.push_async_callback(each.stop)
        await nodes[0].add_model("m", 3)
        await eventually(lambda: all("m" in each.node.catalog.served for each in nodes))
        async with nodes[0].http() as http:
            key = (await http.post("/v1/admin/keys", json={"tenant": "t", "requests_per_minute": 1})).json()
        yield nats, nodes, key


def has_counted(node, key):
    tallies = node.grid._rates._tallies if node.members.is_large else node.site.gate.accounts.allowances
    return tallies[key["id"]]._requests.level > 0


@pytest.mark.parametrize("neighbours", [1, following.NEIGHBOURS], ids=["large", "small"])
async def test_a_node_that_stops_tells_of_its_last_use(tmp_path, monkeypatch, neighbours):
    monkeypatch.setattr(following, "NEIGHBOURS", neighbours)
    async with three_members(tmp_path) as (_, nodes, key):
        (keeper,) = (each for each in nodes if each.name == nodes[0].members.keeper_of(key["id"]).name)
        entry, beat_s = next(each for each in nodes if each is not keeper), heartbeat.BEAT_MS / 1000
        for module in (heartbeat, rates):  # so that nothing else would tell of it
            monkeypatch.setattr(module, "BEAT_MS", 10**9)
        await asyncio.sleep(2 * beat_s)
        assert await entry.embed("m", key["key"]) in {each.name for each in nodes}
        entry.grid._heartbeat.state, entry.node.fault = "leaving", "the server is shutting down"
        await entry.stop()
        await eventually(lambda: has_counted(keeper, key))
        if not keeper.members.is_large:
            assert keeper.members.peers[entry.name].beat.state == "leaving"


async def test_a_key_gets_no_new_allowance_when_the_node_that_tallies_it_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "NEIGHBOURS", 1)
    async with three_members(tmp_path) as (_, nodes, key):
        named, id = {each.name: each for each in nodes}, key["id"]
        keeper = named.pop(nodes[0].members.keeper_of(id).name)
        entry, other = named.values()

        def level_at(node):
            return node.site.gate.accounts.allowances[id]._requests.level

        for _ in range(5):
            entry.grid._rates.note_use(id, 1, 0)
        await eventually(lambda: level_at(entry) > 3)
        await keeper.stop()
        await eventually(lambda: not any(each.members.peers[keeper.name].healthy for each in (entry, other)))
        entry.grid._rates.note_use(id, 1, 0)
        await eventually(lambda: has_counted(named[entry.members.keeper_of(id).name], key))
        assert await other.embed("m", key["key"]) != "rate_limit_exceeded"  # its first, which it lets pass unchecked
        await eventually(lambda: level_at(other) > 4)
        assert level_at(other) <= 7


async def test_without_nats_use_reaches_a_node_whose_link_is_never_silent(tmp_path, monkeypatch):
    monkeypatch.setattr("substrate.grid.peers.member._ROUND_TRIP_EVERY_MS", (10**9, 10**9))
    monkeypatch.setattr("substrate.grid.grid._LAST_RECORDS_S", 0)
    async with three_members(tmp_path) as (nats, (entry, other, _), key):
        await (peer := other.members.peers[entry.name]).reach()
        tick = peer.tick

        def tick_after_a_frame():
            peer._link.heard += 1
            tick()

        nats.kill()
        with mock.patch.object(peer, "tick", tick_after_a_frame):
            await asyncio.sleep(0.2)  # for a greeting that was under way
            assert await entry.embed("m", key["key"]) != "rate_limit_exceeded"
            await eventually(lambda: has_counted(other, key))
