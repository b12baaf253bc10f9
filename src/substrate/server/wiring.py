"""The one place where the server's parts are joined."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable

from substrate.accounts.accounts import open_accounts
from substrate.accounts.record_store import RecordStore
from substrate.api.site import Site
from substrate.bridge.bridge import Bridge, watch_bridge
from substrate.core.heap import heap_bytes
from substrate.engine.process import DeviceSpec, EngineProcess, Started
from substrate.evaluation.evaluation import Evaluation
from substrate.evaluation.uptime import Uptime
from substrate.frontend.gate import Gate
from substrate.frontend.node import Node
from substrate.grid.grid import Grid
from substrate.grid.secret import Keyring, secrets_given
from substrate.grid.shared.bus import Bus
from substrate.grid.shared.record_store import SharedRecordStore
from substrate.registry.devices import Devices
from substrate.registry.model_list import FrozenModelList, ModelList
from substrate.server import engine
from substrate.server.settings import Settings


@contextlib.asynccontextmanager
async def assemble(
    settings: Settings, admin_key: str, url: str = "", launch: Callable[[DeviceSpec, bool], Started] = engine.launch
) -> AsyncIterator[Site]:
    """All that lies behind the sockets. Leaving stores what waits."""
    async with contextlib.AsyncExitStack() as stack:
        engines = [
            EngineProcess(each, functools.partial(launch, each, settings.speculates)) for each in settings.devices
        ]
        for each in engines:
            stack.callback(each.close, "the server has shut down")
        await asyncio.gather(*(each.started() for each in engines if each.device.is_gpu))
        devices = Devices(engines, settings.memory, settings.weights)
        joining, grid = settings.grid, None
        bus = joining and Bus(joining.urls, joining.tls, Keyring(*secrets_given(admin_key)))
        evaluation = Evaluation(settings.data_dir, settings.retention, settings.node, settings.trace_store)
        stack.push_async_callback(evaluation.close)
        metrics = evaluation.metrics
        record_store = functools.partial(SharedRecordStore, bus) if bus else RecordStore
        accounts = await stack.enter_async_context(
            open_accounts(settings.data_dir, admin_key, open_records=record_store)
        )
        if evaluation.shipper:
            accounts.ship_usage(evaluation.shipper)
            await stack.enter_async_context(evaluation.shipper.running())
        model_list = (FrozenModelList if joining else ModelList)(settings.data_dir, settings.models, settings.origins)
        allotments = accounts.register.allotments
        node = Node(settings.node, devices, model_list, allotments, settings.data_dir, settings.cache_bytes)
        metrics.watch("jobs", "Jobs that are queued or running.", lambda: sum(each.status.jobs for each in engines))
        metrics.watch(
            "cache_pages_held", "Pages of KV caches that jobs hold.", lambda: sum(x.status.pages_held for x in engines)
        )
        metrics.watch("engine_restarts", "How often an engine has died or hung.", lambda: sum(x.run for x in engines))
        metrics.watch("heap_bytes", "What the front end has allocated and not freed.", heap_bytes)
        uptime = stack.enter_context(contextlib.closing(Uptime(settings.data_dir)))
        stack.push_async_callback((bridge := Bridge(settings.data_dir, accounts.register.record_store)).close)
        watch_bridge(metrics, bridge)
        metrics.watch_stores(evaluation.store, *accounts.stores, bridge.store, uptime.store)
        parts = node, accounts, evaluation, bridge, uptime
        if joining and bus:
            grid = Grid(joining, url, settings.models, settings.data_dir, bus, *parts)
            stack.push_async_callback(grid.close)
        dispatcher, contents = (grid.dispatcher, grid.contents) if grid else (node, accounts.contents)
        gate = Gate(node, dispatcher, accounts, contents, evaluation, bridge, settings.image_hosts, settings.proxies)
        stack.push_async_callback(gate.close)
        site = Site(gate, uptime, grid)
        site.prober.report_to(metrics)
        yield site
