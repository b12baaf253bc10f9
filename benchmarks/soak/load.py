"""The clients. They are made anew for each round, so that between rounds nothing is connected."""

import asyncio
import contextlib
import itertools
import sys
import time

import aiohttp
import grpc

from benchmarks.soak.ledger import ROBOTS, Call
from benchmarks.soak.protocols import Line, RefusalError
from benchmarks.soak.stage import FRONT, NODES, PATIENCE_S
from substrate import AsyncClient
from tests.support import rpc
from tests.support.admin import new_key, ok

_TENANTS = "north", "south", "west"
_ROBOTS = "robots"
_BUDGETS_MS = None, None, None, 3, 30, 300, 30_000
_LEAVING = 0.1  # of calls
_MOST_OPEN = 32  # so that on a slow machine the rate falls, and no queue grows until it looks like a hang
_BURST_EVERY_S, _BURST_COPIES = 10, 16


class Load:
    def __init__(self, stage, ledger, cases, draw):
        self.down = set()  # nodes that get no calls
        self._stage, self._grid, self._ledger, self._draw = stage, stage.grid, ledger, draw
        self._light = [case for case in cases if not case.is_heavy]
        self._heavy = itertools.cycle([case for case in cases if case.is_heavy])
        self._numbers, self._keys, self._robots_turn = itertools.count(), {}, asyncio.Lock()
        with rpc.connected(self._grid.servers[NODES[0]]) as channel:
            self._methods = {**channel.methods(rpc.OURS), **channel.methods(rpc.TENSORS)}

    async def renew_keys(self, node):
        """A key is used at one node. With new ones around a kill, what that may lose blurs only their usage."""
        for tenant in (*_TENANTS, _ROBOTS):
            self._keys[node, tenant] = ok(await asyncio.to_thread(new_key, self._grid[node], tenant))

    @contextlib.asynccontextmanager
    async def connected(self):
        async with contextlib.AsyncExitStack() as self._clients:
            unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
            self._http = await self._clients.enter_async_context(aiohttp.ClientSession(**unlimited))
            self._channels, self._sdks = {}, {}
            yield

    def any_node(self):
        return self._draw.choice([each for each in NODES if each not in self.down])

    async def take_references(self, cases):
        """A light case goes to every node, which warms them all."""
        for case in cases:
            for node in NODES[: 1 if case.is_heavy else None]:
                await self.call(case, node, is_plain=True, is_reference=True)

    async def run(self, rate, stop):
        """Calls come at random moments. Returns when all have ended."""
        room, loop = asyncio.Semaphore(_MOST_OPEN), asyncio.get_running_loop()
        async with asyncio.TaskGroup() as calls:
            calls.create_task(self._run_heavy(stop))
            calls.create_task(self._run_bursts(stop))
            due = loop.time()
            while not stop.is_set():
                for case in self._draw.sample(self._light, len(self._light)):
                    await room.acquire()
                    calls.create_task(self.call(case)).add_done_callback(lambda _: room.release())
                    due = max(due, loop.time() - 1) + self._draw.expovariate(rate)
                    await asyncio.sleep(due - loop.time())

    async def _run_heavy(self, stop):
        """One at a time, and for a third of the time, or the real models would leave no processor for the rest."""
        while not stop.is_set() and (case := next(self._heavy, None)):
            began = time.monotonic()
            await self.call(case)
            await pause(stop, 2 * (time.monotonic() - began))

    async def _run_bursts(self, stop):
        """At one instant and one node: many frames of one camera, and many copies of two other cases."""
        cameras = [case for case in self._light if "camera" in case.name]
        while not stop.is_set():
            cases, node = [self._draw.choice(cameras), *self._draw.sample(self._light, 2)], self.any_node()
            await asyncio.gather(*(self.call(case, node) for case in cases * _BURST_COPIES))
            await pause(stop, self._draw.expovariate(1 / _BURST_EVERY_S))

    async def call(self, case, node=None, is_plain=False, is_reference=False):
        """One that `is_plain` has no budget, and waits for its answer."""
        draw, is_robot, is_plain = self._draw, case.name.startswith(ROBOTS), is_plain or case.due_error
        async with self._robots_turn if is_robot else contextlib.nullcontext():
            node = node if node and node not in self.down else self.any_node()
            key = self._keys[node, _ROBOTS if is_robot else draw.choice(_TENANTS)]
            if case.name.startswith("lerobot"):  # its deployment has the key
                node, key = FRONT, self._stage.lerobot_key
            call = Call(
                id=f"soak-{next(self._numbers)}",
                case=case.name,
                model=case.model,
                node=node,
                key=key["id"],
                began=time.time(),
                budget_ms=None if is_plain else draw.choice(_BUDGETS_MS),
                is_reference=is_reference,
                due_error=case.due_error,
            )
            try:
                async with asyncio.timeout(PATIENCE_S):
                    await case.send(self._line(call, key["key"], not is_plain and draw.random() < _LEAVING))
            except RefusalError as refusal:
                call.ending, call.error = "error", str(refusal)
            except TimeoutError:
                call.ending = "hung"
            except (aiohttp.ClientError, ConnectionError):
                call.ending = "broken"
            call.ended, call.answer = time.time(), sys.intern(call.answer)
            self._ledger.calls.append(call)
            return call

    def _line(self, call, secret, leaves):
        server = self._grid.servers[call.node]
        if not (channel := self._channels.get(server.grpc_address)):
            channel = self._channels[server.grpc_address] = grpc.aio.insecure_channel(server.grpc_address)
            self._clients.push_async_callback(channel.close)
        if not (sdk := self._sdks.get(secret)):
            sdk = self._sdks[secret] = AsyncClient(api_key=secret, base_url=server.url)
            self._clients.push_async_callback(sdk.close)
        ways = server.url, self._http, channel, self._methods, sdk, self._stage.lerobot_address
        return Line(call, leaves, self._draw, secret, *ways)


async def pause(stop, seconds):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), seconds)
