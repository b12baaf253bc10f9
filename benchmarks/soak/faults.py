"""The harm that is done to the Grid while it serves."""

import asyncio
import contextlib
import time

import httpx
import psutil

from benchmarks.soak.ledger import FullDisk, Kill, Swap
from benchmarks.soak.stage import FILLED, KILLED, NODES, STEADY
from tests.support.admin import put

_FAILED, _LOST = 'write_failures_total{file="traces"}', 'records_lost_total{kind="traces"}'
_SWAP_EVERY_S = 4
_LONGEST_FULL_S = 60  # a log that SQLite has made room for already takes some time to fill


class Faults:
    def __init__(self, stage, load, ledger, draw):
        self._stage, self._grid, self._load, self._ledger, self._draw = stage, stage.grid, load, ledger, draw

    async def swap(self, model, version, node=STEADY):
        """Every node holds the model with a child process, so that each has as many at every rest."""
        began, source, error = time.time(), self._stage.versions[model][version], None
        replicas = len(NODES) if source.is_file() else None
        try:
            response = await asyncio.to_thread(put, self._grid[node], model, source, replicas=replicas)
            error = None if response.is_success else response.text
        except httpx.TransportError as fault:
            error = "hung" if isinstance(fault, httpx.TimeoutException) else repr(fault)
        self._ledger.swaps.append(Swap(model, began, time.time(), error))

    async def keep_swapping(self, stop):
        while not stop.is_set():
            model = self._draw.choice(list(self._stage.versions))
            version = sum(swap.model == model for swap in self._ledger.swaps) % 2
            await self.swap(model, version, self._draw.choice([x for x in NODES if x not in self._load.down]))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), self._draw.expovariate(1 / _SWAP_EVERY_S))

    async def kill(self, seconds):
        await self._load.renew_keys(KILLED)
        await asyncio.sleep(1)
        children = psutil.Process(self._grid.servers[KILLED].process.pid).children(recursive=True)
        self._load.down.add(KILLED)
        began = time.time()
        self._grid.kill(KILLED)
        await asyncio.sleep(self._draw.uniform(0, seconds))
        await asyncio.to_thread(self._stage.restart, KILLED)
        await self._load.renew_keys(KILLED)
        self._load.down.remove(KILLED)
        self._ledger.kills.append(Kill(KILLED, began, time.time(), sum(map(_is_running, children))))

    async def fill_disk(self, seconds):
        """For so long after the first write has failed."""

        async def rise(name):
            return (await asyncio.to_thread(self._stage.metrics, FILLED))[name] - before[name]

        pid, began, disk = self._grid.servers[FILLED].process.pid, time.time(), self._stage.disk
        before = await asyncio.to_thread(self._stage.metrics, FILLED)
        until = began + _LONGEST_FULL_S
        while time.time() < until:
            await asyncio.to_thread(disk.fill, pid)
            await asyncio.sleep(0.5)
            if await rise(_FAILED):
                until = min(until, time.time() + seconds)
        disk.free(pid)
        await asyncio.sleep(2)  # the node tries again every second
        failed, dropped = await rise(_FAILED), await rise(_LOST)
        self._ledger.full_disks.append(FullDisk(FILLED, began, time.time(), failed, dropped))


def _is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
