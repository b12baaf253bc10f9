"""A Grid in which no node follows all: of real members with stand-ins for devices, and of ranks alone."""

import asyncio
import contextlib
from collections import Counter

import pytest

from substrate.grid.peers import following
from substrate.grid.peers.following import Known, choose
from tests.support.grids import Nats
from tests.support.members import StandInNode, start_member
from tests.support.servers import eventually

POOL = "m", "r", ""


@pytest.mark.parametrize("count", [8, 64, 400])
def test_each_node_follows_few_and_is_watched_by_two(count):
    nodes = [Known(f"n{n}", [(POOL, False)] + [(("rare", "r", ""), False)] * (n == 5)) for n in range(count)]
    chosen = {me.name: choose(me.name, "r", [x for x in nodes if x is not me], {}) for me in nodes}
    assert {len(followed) for followed, _ in chosen.values()} <= {7, 8, 9, 10}
    assert all("n5" in followed for me, (followed, _) in chosen.items() if me != "n5")
    assert Counter(x for _, watched in chosen.values() for x in watched) == dict.fromkeys(chosen, 2)


def test_a_node_that_is_down_or_leaving_makes_way_for_the_next():
    def followed(**changes):
        return choose(
            "me", "r", [changes.get(f"n{n}") or Known(f"n{n}", [(POOL, False)]) for n in range(99)], {POOL: 20}
        )[0]

    last = max(followed() - choose("me", "r", [Known(f"n{n}") for n in range(99)], {})[0])
    down, lost = (followed(**{last: Known(last, [(POOL, False)], False, x)}) for x in (False, True))
    assert down > followed() and lost == down - {last} == followed(**{last: Known(last, [(POOL, True)])})


def test_a_lasting_load_widens_a_pool_for_a_minute_and_a_stall_does_not():
    def after(ticks, more):
        widths.note(POOL, more)
        for _ in range(ticks):
            widths.tick()
        return widths.by_pool.get(POOL, 0)

    widths = following.Widths()
    assert [after(1, 10), after(700, -10), after(30, 40), after(590, -40), after(30, 0)] == [4, 0, 64, 64, 0]


async def test_a_large_grid_routes_places_limits_and_notices_losses(tmp_path, monkeypatch):
    async def ask(member, count, model="m", **key):
        return Counter(await asyncio.gather(*(member.embed(model, **key) for _ in range(count))))

    def holders(member, model):
        return {x.name for x, holding in member.grid.cards.holdings(model) if x.healthy and holding.card}

    for name, value in {"NEIGHBOURS": 1, "NEAR": 2}.items():  # so that a few nodes are a large Grid
        monkeypatch.setattr(following, name, value)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback((nats := Nats(tmp_path / "nats", 1)).kill)
        nats.start()
        nodes = [await start_member(f"n{n}", nats.url, tmp_path, is_front=not n) for n in range(10)]
        for each in nodes:
            stack.push_async_callback(each.stop)
        (front, *others), http = nodes, await stack.enter_async_context(nodes[0].http())
        await front.add_model("m", 9)
        await front.add_model("rare", 1)
        await eventually(lambda: all((len(holders(x, "m")), len(holders(x, "rare"))) == (9, 1) for x in nodes))
        await eventually(lambda: all(x.grid.cards.regions("rare", "admin") for x in nodes))
        await eventually(lambda: all(len(x.members.linked) <= 7 for x in nodes))  # once the admin's links have gone
        assert {await x.embed("rare") for x in nodes} == holders(front, "rare")
        rows = (await http.get("/v1/admin/nodes")).json()["data"]
        assert [(x["state"], "m" in x["models"]) for x in rows] == [("ready", False)] + [("ready", True)] * 9

        assert "--trace-store" in (await http.get("/v1/admin/nodes")).json()["advice"]
        assert "substrate_grid_needs_trace_store 1.0" in (await http.get("/metrics")).text

        # A key is known at once at nodes that are not followed, and its rate holds over them all.
        key = (await http.post("/v1/admin/keys", json={"tenant": "t", "requests_per_minute": 3})).json()
        far, other, *_ = [x for x in others if x.name not in front.members.followed]
        assert "rate_limit_exceeded" not in await ask(far, 3, key=key["key"])
        await eventually(lambda: any(key["id"] in x.grid._rates._tallies for x in nodes))
        assert "rate_limit_exceeded" not in await ask(other, 1, key=key["key"])
        await eventually(lambda: other.site.gate.accounts.allowances[key["id"]]._requests.level > 3)
        assert await other.embed("m", key["key"]) == "rate_limit_exceeded"

        # A front end follows more nodes while it keeps them busy, and a busy model gains replicas.
        monkeypatch.setattr(StandInNode, "seats", 1)
        monkeypatch.setattr(StandInNode, "work_s", 0.2)
        monkeypatch.setattr("substrate.grid.peers.heartbeat._BUSY_RISE_MS", 300)
        async with asyncio.timeout(60):
            while len(await ask(front, 40)) < 9:
                pass
            while len(holders(front, "rare")) < 2:
                await ask(front, 4, "rare")

        # Even a node that does not follow a lost one learns of it, and its model is placed again.
        lost = next(x for x in others if x.name in holders(front, "rare"))
        await lost.stop()
        await eventually(lambda: not any(x.members.peers[lost.name].healthy for x in nodes if x is not lost))
        back = await start_member(lost.name, nats.url, tmp_path)
        stack.push_async_callback(back.stop)
        await eventually(lambda: all(back.name in holders(x, "m") for x in nodes if x is not lost))
