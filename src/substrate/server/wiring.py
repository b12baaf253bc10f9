"""The one place where the server's parts are joined."""

import contextlib
import functools
from collections.abc import AsyncIterator

from substrate.accounts.accounts import open_accounts
from substrate.accounts.book import Book
from substrate.api.gate import Gate
from substrate.bridge.bridge import Bridge
from substrate.bridge.gauges import watch_bridge
from substrate.evaluation.evaluation import Evaluation
from substrate.evaluation.uptime import Uptime
from substrate.grid.grid import Grid
from substrate.grid.secret import Secret
from substrate.grid.shared.book import SharedBook
from substrate.grid.shared.bus import Bus
from substrate.node.means import Means
from substrate.node.model_list import FrozenModelList, ModelList
from substrate.node.node import Node
from substrate.server.settings import Settings


@contextlib.asynccontextmanager
async def assemble(settings: Settings, means: Means, admin_key: str, url: str = "") -> AsyncIterator[Gate]:
    """All that lies behind the sockets. Leaving stores what waits."""
    async with contextlib.AsyncExitStack() as stack:
        joining, grid = settings.grid, None
        bus = joining and Bus(joining.urls, joining.tls, Secret(admin_key))
        evaluation = Evaluation(settings.data_dir, settings.retention, settings.node)
        stack.push_async_callback(evaluation.close)
        metrics = evaluation.metrics
        book = functools.partial(SharedBook, bus) if bus else Book
        accounts = await stack.enter_async_context(open_accounts(settings.data_dir, admin_key, open_book=book))
        model_list = (FrozenModelList if joining else ModelList)(settings.data_dir, settings.models, settings.origins)
        node = Node(settings.node, means, model_list, accounts.register.allotments)
        metrics.jobs.set_function(lambda: node.job_count)
        metrics.watch("cache_pages_held", "Pages of KV caches that jobs hold.", lambda: node.pages_held)
        uptime = stack.enter_context(contextlib.closing(Uptime(settings.data_dir)))
        stack.push_async_callback((bridge := Bridge(settings.data_dir, accounts.register.book)).close)
        watch_bridge(metrics, bridge)
        metrics.watch_stores(evaluation.store, *accounts.stores, bridge.store, uptime.store)
        parts = node, accounts, evaluation, bridge, uptime
        if joining and bus:
            grid = Grid(joining, url, settings.models, settings.data_dir, bus, *parts)
            stack.push_async_callback(grid.close)
        gate = Gate(*parts, settings.image_hosts, settings.proxies, grid)
        gate.prober.report_to(metrics)
        stack.push_async_callback(gate.close)
        yield gate
