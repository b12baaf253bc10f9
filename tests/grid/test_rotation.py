"""The secret is changed while the Grid serves."""

import asyncio
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from substrate.core.errors import SetupError, UnavailableError
from substrate.grid.models.bucket import CHUNK_BYTES, Bucket
from substrate.grid.peers.link import dial
from substrate.grid.secret import Key, Keyring
from tests.support.admin import bearer, complete, new_key, ok, put
from tests.support.grids import computed_by, grid_of
from tests.support.members import start_member
from tests.support.servers import KEY, eventually, until

NEW = "sk-other"
CHANGING = {"SUBSTRATE_GRID_SECRET": NEW, "SUBSTRATE_GRID_OLD_SECRET": KEY}
FILE = [bytes([number]) * CHUNK_BYTES for number in range(20)] + [b"end"]


def is_changed(grid):
    return Key(KEY).id not in " ".join(grid.nats.streams())


async def test_no_request_fails_all_is_kept_and_the_old_secret_is_then_of_no_use(monkeypatch):
    async def start(name, **options):
        members[name] = await start_member(name, grid.nats.url, grid.folder, name == "front", **options)
        return members[name]

    async def stop_all():
        while members:
            await members.popitem()[1].stop()

    async def load(front):
        while True:
            answers.append(await front.embed("m"))

    async def change(front):
        async with front.http() as http:
            for number in itertools.count():
                ok(await http.post("/v1/admin/keys", json={"tenant": f"t{number}"}))
                made.append(f"t{number}")
                await asyncio.sleep(0.03)

    members, answers, made, regions = {}, [], [], {"front": "default", "back": "default", "far": "far"}
    with grid_of() as grid:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(stop_all)
            for name, region in (regions | {"gone": "default"}).items():
                bus = (await start(name, region=region)).grid.bus
            await members["back"].add_model("m", 1)
            await (await Bucket.open(bus, bus.keyring.current, "far")).put("digest", iter(FILE))
            await stop_all()
            for name, value in CHANGING.items():
                monkeypatch.setenv(name, value)
            for name, region in regions.items():
                await start(name, region=region)
            front = members["front"]
            await eventually(lambda: front.grid.cards.regions("m", "admin"))
            tasks = [asyncio.create_task(each(front)) for each in (load, change)]
            await eventually(lambda: "waits for gone" in front.grid._rotation._said)
            await front.grid.remove_node("gone")
            await eventually(
                lambda: is_changed(grid) and all(len(x.grid.bus.keyring.keys) == 1 for x in members.values())
            )
            assert all([each.cancel() for each in tasks])  # noqa: C419
            await asyncio.wait(tasks)
            assert (set(answers), Key(KEY).id.encode() in grid.nats.stored()) == ({"back"}, False)

            async with aiohttp.ClientSession() as session:
                with pytest.raises(UnavailableError, match="another secret"):
                    await dial(session, Key(KEY), "x", "front", front.url).__aenter__()
            await stop_all()
            monkeypatch.delenv("SUBSTRATE_GRID_OLD_SECRET")
            bus = (new := await start("new")).grid.bus
            assert {*made} <= new.site.gate.accounts.register.tenants.keys()
            async with (await Bucket.find(bus, bus.keyring.current, "far")).get("digest") as chunks:
                assert await asyncio.to_thread(list, chunks) == FILE
            bus.keyring = Keyring(KEY)
            with pytest.raises(SetupError, match="another secret"):
                await new.grid._notices.stream.open()


@pytest.mark.full
def test_nodes_restart_one_at_a_time_with_a_new_secret_and_no_request_fails(tiny):
    def load():
        for name in itertools.takewhile(lambda _: is_running, itertools.cycle("abc")):
            if name in entries:
                computed_by(complete(grid[name], "m", key))

    is_running, entries = True, {"a", "b", "c"}
    with grid_of(nats_servers=3, a=[], b=[], c=[]) as grid, ThreadPoolExecutor() as pool:
        key = bearer(new_key(grid["a"], "acme"))
        ok(put(grid["a"], "m", tiny, tenant="acme"))
        first, loading = complete(grid["a"], "m", key), pool.submit(load)
        try:
            for variables in CHANGING, {"SUBSTRATE_GRID_SECRET": NEW}:
                for name in "abc":
                    entries.remove(name)
                    grid.stop(name)
                    grid.start(name, **variables)
                    grid.wait_for_health()
                    entries.add(name)
                if variables is CHANGING:
                    grid.servers["a"].wait_for("secret is changed")
        finally:
            is_running = False
        loading.result()
        for name in "abc":
            grid.stop(name)
        grid.start("new", SUBSTRATE_GRID_SECRET=NEW)
        assert until(lambda: is_changed(grid))
        assert (computed_by(complete(grid["new"], "m", key)), grid.servers["new"].trace(first)["model"]) == ("new", "m")
