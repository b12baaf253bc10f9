"""Cycles and free memory do not pile up, and are not walked while many requests wait."""

import asyncio
import contextlib
import gc
import io
import subprocess
import sys
import tracemalloc
import weakref

import grpc
import pytest
from PIL import Image

from substrate.api.grpc.messages import class_named
from substrate.registry.catalog import Catalog
from substrate.server import garbage
from substrate.tasks.resources import Lease
from tests.support.servers import KEY, eventually, serving_here
from tests.support.vision_models import make_vit

# In a process of its own, since it changes the allocator. It prints how many MiB stayed resident.
AFTER_WORK = """
import asyncio, concurrent.futures, contextlib, sys, threading, psutil
from substrate.core.threads import thread_pool
from substrate.server import garbage

def pictures_in_a_thread():
    for _ in range(3):
        concurrent.futures.ThreadPoolExecutor().submit(lambda: len(b"x" * 30 * 2**20)).result()

def frames_in_every_thread_of_a_pool():
    pool, together = thread_pool(8, "media"), threading.Barrier(8)
    list(pool.map(lambda _: together.wait(), range(8)))
    list(pool.map(lambda _: (b"x" * 3 * 2**20, together.wait())[1], range(8)))
    return pool

def bodies_between_what_stays():
    pairs = [(b"x" * size, b"y" * 1000) for size in [100_000] * 500]
    return [small for _, small in pairs]

garbage.EVERY_S = 0
garbage.set_aside_what_is_loaded()
before = psutil.Process().memory_info().rss
kept = globals()[sys.argv[1]]()
with contextlib.suppress(IndexError):
    asyncio.run(garbage.collect_when_quiet([0].pop))
print((psutil.Process().memory_info().rss - before) // 2**20)
"""


class Loop:
    def __init__(self):
        self.itself = self


async def test_the_pause_after_loading_comes_before_the_server_is_ready(tiny, monkeypatch):
    events, start = [], Catalog.start

    async def watched(catalog, progress_of):
        starting = asyncio.create_task(start(catalog, progress_of, lambda: events.append("paused")))
        while catalog.expected and not starting.done():  # noqa: ASYNC110 - it must see the very first moment
            await asyncio.sleep(0)
        events.append("ready")
        await starting

    monkeypatch.setattr(Catalog, "start", watched)
    async with serving_here(tiny=tiny):
        assert events == ["paused", "ready"]


async def test_a_cycle_is_collected_once_the_server_is_quiet(monkeypatch):
    monkeypatch.setattr(garbage, "EVERY_S", 0.01)
    counts = iter([garbage.FEW_REQUESTS + 1] * 3)
    gc.disable()
    cycle, was_there = weakref.ref(Loop()), []
    task = asyncio.create_task(garbage.collect_when_quiet(lambda: was_there.append(bool(cycle())) or next(counts, 0)))
    try:
        await eventually(lambda: cycle() is None)
    finally:
        task.cancel()
        gc.enable()
    assert was_there[:4] == [True] * 4


async def test_the_heap_is_trimmed_once_after_large_inputs_have_gone(monkeypatch):
    trims = []
    monkeypatch.setattr(garbage, "LULL_S", 0)
    monkeypatch.setattr(garbage, "trim_heap", lambda: trims.append(Lease.held))
    monkeypatch.setattr(Lease, "held", 0)
    task = asyncio.create_task(garbage.collect_when_quiet(lambda: 0))
    await asyncio.sleep(0.01)
    lease = Lease(2**20)
    await asyncio.sleep(0.01)
    del lease
    await eventually(lambda: trims)
    await asyncio.sleep(0.01)
    task.cancel()
    assert trims == [0]


@pytest.mark.parametrize(
    "work", ["pictures_in_a_thread", "frames_in_every_thread_of_a_pool", "bodies_between_what_stays"]
)
def test_memory_that_requests_have_freed_goes_back(work):
    assert int(subprocess.check_output([sys.executable, "-c", AFTER_WORK, work])) < 12


@pytest.mark.parametrize(("model", "budget_ms"), [("label", None), ("label", 1), ("missing", None)])
async def test_a_grpc_calls_message_goes_without_a_collection(tmp_path, model, budget_ms):
    """It is answered, refused or invalid."""
    Image.new("RGB", (32, 32)).save(picture := io.BytesIO(), "PNG")
    fields = {"model": model, "image": picture.getvalue() + bytes(2**23), "budget_ms": budget_ms}
    message = class_named("substrate.v1.ClassifyRequest")(**fields).SerializeToString()
    async with serving_here(label=make_vit(tmp_path)) as inside, grpc.aio.insecure_channel(inside.grpc_address) as link:
        gc.disable()
        tracemalloc.start()
        try:
            with pytest.raises(grpc.RpcError) if budget_ms or model == "missing" else contextlib.nullcontext():
                await link.unary_unary("/substrate.v1.Inference/Classify")(
                    message, metadata=[("authorization", f"Bearer {KEY}")]
                )
            await eventually(lambda: tracemalloc.get_traced_memory()[0] < 2**22)
        finally:
            tracemalloc.stop()
            gc.enable()
