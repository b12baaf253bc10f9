"""The harm that is done to the Grid while it serves, and what its admin asks of it meanwhile."""

import asyncio
import contextlib
import time

import httpx
import psutil

from benchmarks.soak.cases import COUNT, COUNT_FOR_EVER, LARGE_FRAME
from benchmarks.soak.evidence import patiently
from benchmarks.soak.ledger import ChildKill, FullDisk, Kill, Report, Swap
from benchmarks.soak.load import pause
from benchmarks.soak.stage import FILLED, FRONT, HOLDERS, KILLED, PATIENCE_S, STEADY, is_running

_FAILED, _LOST = 'write_failures_total{file="traces"}', 'records_lost_total{kind="traces"}'
_SWAP_EVERY_S = 4
_LONGEST_FULL_S = 60  # a log that SQLite has made room for already takes some time to fill


class Faults:
    def __init__(self, stage, load, ledger, draw):
        self._stage, self._grid, self._load, self._ledger, self._draw = stage, stage.grid, load, ledger, draw

    async def swap(self, model, node=STEADY):
        """To its other version. Every node that computes holds it, so that each has the same models at every rest."""
        source = sum(swap.model == model for swap in self._ledger.swaps) % 2
        swap = Swap(model=model, source=source, node=node, began=time.time())
        body = {"source": str(self._stage.versions[model][source]), "replicas": len(HOLDERS)}
        reply = await self._ask(node, "PUT", f"/v1/admin/models/{model}", json=body)
        if "version" in reply:
            swap.version, swap.nodes, swap.reason = reply["version"], reply["nodes"], reply["error"]
        else:
            swap.error, swap.reason = reply["error"]["code"], reply["error"]["message"]
        swap.ended = time.time()
        self._ledger.swaps.append(swap)

    async def keep_swapping(self, stop):
        while not stop.is_set():
            await self.swap(self._draw.choice(list(self._stage.versions)), self._load.any_node())
            await pause(stop, self._draw.expovariate(1 / _SWAP_EVERY_S))

    async def ask_for_capacity(self):
        """A worker makes the report, so it is asked of a node that loses none."""
        began, reply = time.time(), await self._ask(self._draw.choice((STEADY, FRONT)), "GET", "/v1/capacity")
        counted = sum(row["requests"] for row in reply.get("tenants", ()))
        self._ledger.reports.append(Report(began, time.time(), counted, reply.get("error", {}).get("code")))

    async def kill_node(self, seconds):
        await self._load.renew_keys(KILLED)
        await asyncio.sleep(1)
        family = self._stage.processes(KILLED)
        self._load.down.add(KILLED)
        began = time.time()
        self._grid.kill(KILLED)
        orphans = await _survivors(family)
        await asyncio.sleep(self._draw.uniform(0, seconds))
        await asyncio.to_thread(self._stage.restart, KILLED)
        await self._load.renew_keys(KILLED)
        self._load.down.remove(KILLED)
        self._ledger.kills.append(Kill(KILLED, began, time.time(), orphans))

    async def fill_disk(self, seconds):
        """For so long after the first write has failed."""

        async def rise(name):
            return (await asyncio.to_thread(self._stage.metrics, FILLED))[name] - before[name]

        began, before = time.time(), await asyncio.to_thread(self._stage.metrics, FILLED)
        until = began + _LONGEST_FULL_S
        while time.time() < until:
            await asyncio.to_thread(self._stage.disk.fill)
            await asyncio.sleep(0.5)
            if await rise(_FAILED):
                until = min(until, time.time() + seconds)
        self._stage.disk.free()
        await asyncio.sleep(2)  # the node tries again every second
        failed, dropped = await rise(_FAILED), await rise(_LOST)
        self._ledger.full_disks.append(FullDisk(FILLED, began, time.time(), failed, dropped))

    async def kill_children(self, _):
        """The workers, an ONNX child and the engine, each while it holds a request."""
        await self._kill_under("worker", LARGE_FRAME, LARGE_FRAME, lambda: self._children("worker"))
        for role in ("ONNX child", "engine"):
            name = self._stage.sources["counter"].name
            (counter,) = (x for x in self._children("ONNX child") if name in " ".join(x.cmdline()))
            doomed = _once_it_computes(counter, self._children(role) if role == "engine" else [counter])
            await self._kill_under(role, COUNT_FOR_EVER, COUNT, doomed)

    async def _kill_under(self, role, victim, successor, doomed):
        """Kills what `doomed` gives until the `victim` has failed. Then the node must answer the `successor`."""
        began, family, call = time.time(), [], None
        while not call or call.ending == "answered":  # a worker may be quicker than the next look
            sending = asyncio.create_task(self._load.call(victim, FILLED, is_plain=True))
            while not sending.done():
                with contextlib.suppress(psutil.NoSuchProcess):
                    for process in doomed():
                        family += [process, *process.children()]
                        process.kill()
                await asyncio.wait([sending], timeout=0.1)
            call = sending.result()
        orphans = await _survivors(family)
        serves = (await self._load.call(successor, FILLED, is_plain=True)).ending == "answered"
        self._ledger.child_kills.append(ChildKill(FILLED, role, began, time.time(), serves, orphans))

    def _children(self, role):
        return [process for process, its_role in self._stage.processes(FILLED).items() if its_role == role]

    async def _ask(self, node, method, path, **options):
        try:
            return (
                await asyncio.to_thread(self._grid[node].request, method, path, timeout=PATIENCE_S, **options)
            ).json()
        except httpx.TransportError as fault:
            return {"error": {"code": "hung" if isinstance(fault, httpx.TimeoutException) else "broken", "message": ""}}


def _once_it_computes(child, doomed):
    idle_s = child.cpu_times().user
    return lambda: doomed if child.cpu_times().user > idle_s + 0.05 else []


async def _survivors(processes):
    await asyncio.to_thread(patiently, lambda: not any(map(is_running, processes)))
    return sum(map(is_running, processes))
