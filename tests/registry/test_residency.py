"""Which models are in memory under --memory, and how they come back."""

import asyncio
import mmap

import hypothesis
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.registry import residency
from substrate.registry.blueprints.contract import Footprint
from substrate.registry.blueprints.sources import Source
from substrate.registry.listing import Listing
from substrate.registry.memory import SERVER_BYTES, MemoryBudget
from substrate.registry.served import Served
from tests.support import graphs
from tests.support.adapters import make_adapter
from tests.support.admin import cached_tokens, complete, ok, put, refusal, rows, scores
from tests.support.checkpoints import make_checkpoint
from tests.support.servers import eventually, serving_here


def memory_for(source, count, known, pages="fair_pages"):
    """Enough for so many to be resident, and no more."""
    x = Source(str(source)).read().footprint()
    return SERVER_BYTES + known * x.kept_bytes + count * (x.fixed_bytes + getattr(x, pages) * x.page_bytes)


def resident(inside):
    return "".join(name for name, served in inside.node.catalog.served.items() if served.resident)


async def test_the_least_recently_used_leaves_and_a_pinned_one_stays(tiny):
    pinned = Listing(str(tiny), pinned=True)
    async with serving_here(memory=memory_for(tiny, 3, 4), p=pinned, a=tiny, b=tiny, c=tiny) as inside:
        assert resident(inside) == "pbc"
        expected = scores(await complete(inside.http, "b"))
        for name, staying in [("a", "pab"), ("c", "pac"), ("a", "pac"), ("b", "pab")]:
            assert (scores(await complete(inside.http, name)), resident(inside)) == (expected, staying)
        row = rows(await inside.http.get("/v1/admin/models"))["c"]
        assert (row["resident"], row["nodes"], (await inside.http.get("/readyz")).status_code) == (False, [], 200)


async def test_a_budget_too_short_for_the_load_is_refused_and_starts_it(tiny):
    async with serving_here(memory=memory_for(tiny, 1, 2), a=tiny, b=tiny) as inside:
        inside.node.catalog.served["a"].load_ms = 100_000
        response = await complete(inside.http, "a", budget_ms=60_000)
        assert refusal(response)[:2] == (503, "budget_unmeetable")
        assert "not resident; its load has begun" in refusal(response)[2]
        assert (await inside.trace(response.headers["x-request-id"]))["outcome"] == "refused"
        await eventually(lambda: resident(inside) == "a")
        for name in "ab":
            ok(await complete(inside.http, name, budget_ms=60_000))


async def test_an_idle_model_gives_its_memory_back_and_returns_as_it_was(tmp_path):
    def resident_bytes():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(weights))

    folder = make_checkpoint(tmp_path, seed=9)
    async with serving_here(m=Listing(str(folder), idle=0.3)) as inside:
        weights, before = inside.node.catalog.served["m"].built.files["weights-0"], await complete(inside.http, "m")
        assert resident_bytes() > 10 * mmap.PAGESIZE
        await eventually(lambda: not resident(inside) and resident_bytes() <= mmap.PAGESIZE)
        (folder / "model.safetensors").unlink()
        after = await complete(inside.http, "m")
        assert (scores(after), cached_tokens(after)) == (scores(before), 0)


async def test_an_idle_onnx_model_ends_its_process_and_an_adapter_brings_back_its_base(tiny, tmp_path):
    sources = {"m": tiny, "o": graphs.saved(tmp_path, graphs.LOOKUP), "a": make_adapter(tmp_path / "a", tiny)}
    listings = {name: Listing(str(x), base="m" if name == "a" else None, idle=0.3) for name, x in sources.items()}
    others = set(psutil.Process().children())
    async with serving_here(**listings) as inside:
        before = scores(await complete(inside.http, "a"))
        await eventually(lambda: not resident(inside) and set(psutil.Process().children()) <= others)
        assert scores(await complete(inside.http, "a")) == before
        assert graphs.values(await graphs.infer(inside.http, "o", index=np.array([1]))) == [20]


async def test_a_busy_model_is_never_evicted(tiny, monkeypatch):
    async with serving_here(memory=memory_for(tiny, 1, 2), a=tiny, b=tiny) as inside:
        inside.device.gate.clear()
        busy = asyncio.create_task(complete(inside.http, "b"))
        await eventually(lambda: inside.device.waiting)
        with monkeypatch.context() as patch:
            patch.setattr(residency, "PATIENCE_S", 0.05)
            assert refusal(await complete(inside.http, "a"))[:2] == (503, "overloaded")
        waiting = asyncio.create_task(complete(inside.http, "a"))
        await eventually(lambda: inside.node.catalog.served["a"].loading)
        assert resident(inside) == "b"
        inside.device.gate.set()
        assert scores(await busy) == scores(await waiting)


async def test_callers_of_more_models_than_fit_all_get_their_answers(tiny):
    async with serving_here(memory=memory_for(tiny, 2, 4, "least_pages"), a=tiny, b=tiny, c=tiny, d=tiny) as inside:
        answers = await asyncio.gather(*(complete(inside.http, name, max_tokens=60) for name in "abcd" * 6))
        assert len({str(scores(answer)) for answer in answers}) == 1


async def test_a_model_that_cannot_fit_is_refused_before_anything_is_evicted(tiny, tmp_path):
    large = make_checkpoint(tmp_path, num_hidden_layers=200)
    async with serving_here(memory=memory_for(tiny, 2, 3), a=tiny, b=tiny) as inside:
        status, code, message = refusal(await put(inside.http, "large", large))
        assert (status, code, resident(inside)) == (400, "insufficient_memory", "ab")
        assert "large needs" in message


async def test_a_pin_that_would_lock_another_model_out_is_refused(tiny):
    async with serving_here(memory=memory_for(tiny, 1, 2), a=tiny) as inside:
        assert "b with a needs" in refusal(await put(inside.http, "b", tiny, pinned=True))[2]
        ok(await put(inside.http, "b", tiny))


async def test_two_swaps_at_once_take_turns_with_the_room(tiny, monkeypatch):
    monkeypatch.setattr(residency, "PATIENCE_S", 5)
    async with serving_here(memory=memory_for(tiny, 2, 4, "least_pages"), a=tiny, b=tiny) as inside:
        ok(await complete(inside.http, "a"))
        for response in await asyncio.gather(*(put(inside.http, name, tiny) for name in "ab")):
            ok(response)


@pytest.mark.parametrize(("count", "pages", "status"), [(2, "least_pages", 503), (1, "fair_pages", 200)])
async def test_a_swap_in_tight_memory_blames_no_caller_for_a_long_prompt(tiny, count, pages, status):
    twin = memory_for(tiny, 1, 0, "least_pages") - SERVER_BYTES if count == 1 else 0
    async with serving_here(memory=memory_for(tiny, count, 2, pages) + twin, m=tiny) as inside:
        prompt = "x" * (inside.node.catalog.served["m"].model.context - 10)
        inside.device.gate.clear()
        swap = asyncio.create_task(put(inside.http, "m", tiny))
        await eventually(lambda: inside.device.waiting)
        during = asyncio.create_task(complete(inside.http, "m", prompt=prompt))
        await eventually(lambda: during.done() or inside.node.catalog.served["m"].holders > 1)
        inside.device.gate.set()
        assert ((await during).status_code, (await swap).status_code) == (status, 200)
        ok(await complete(inside.http, "m", prompt=prompt))


@given(st.lists(st.tuples(*[st.integers(1, 1000)] * 4), min_size=1, max_size=6), st.integers(0, 10**6))
def test_caches_share_what_the_weights_leave(shapes, spare):
    footprints = [Footprint(0, fixed, page, least, least, least + more) for fixed, page, least, more in shapes]
    models = [Served("m", Listing("x"), footprint=each) for each in footprints]
    room = MemoryBudget(SERVER_BYTES + sum(x.fixed_bytes + x.least_pages * x.page_bytes for x in footprints) + spare)
    pages = room.share(models)
    assert all(each.footprint.least_pages <= pages[each] <= each.footprint.most_pages for each in models)
    used = sum((pages[each] - each.footprint.least_pages) * each.footprint.page_bytes for each in models)
    assert used <= spare
    if all(pages[each] < each.footprint.most_pages for each in models):
        assert used == pytest.approx(spare, abs=1000)


@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 400), st.integers(1, 4)), min_size=1, max_size=5), st.integers(0, 3000)
)
def test_rigid_caches_are_sized_so_that_every_pinned_model_still_fits(sizes, spare):
    footprints = [Footprint(0, fixed, page, 2, 2, 500, is_rigid=True) for fixed, page in sizes]
    room = MemoryBudget(SERVER_BYTES + spare + sum(x.fixed_bytes + 2 * x.page_bytes for x in footprints))
    models = [Served(str(i), Listing("", pinned=True), footprint=x) for i, x in enumerate(footprints)]
    room.known.update(models)
    for each in models:
        each.footprint = room.settle(each, None)
    assert room.fits(models)
    assert models[0].footprint.most_pages == min(2 + spare // sizes[0][1] // 2, 500)
    assert room.share(models) == {each: each.footprint.least_pages for each in models}
