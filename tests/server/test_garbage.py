"""Cycles do not pile up, and are not walked while many requests wait."""

import asyncio
import gc
import weakref

from substrate.server import garbage
from tests.support.servers import eventually


class Loop:
    def __init__(self):
        self.itself = self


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
