"""Sees the server from its first socket to its last request."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import sys
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import urlsplit

from substrate.api.app import make_app
from substrate.api.connections import MAX_CONNECTIONS, serving_http
from substrate.api.grpc.server import make_server
from substrate.api.site import Site
from substrate.core.admin_key import announced, ensure_admin_key
from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.core.locks import end_starting, sole_use_of
from substrate.core.machine import usable_threads
from substrate.core.progress import Progress
from substrate.core.requests import Kind
from substrate.core.threads import thread_pool
from substrate.server import garbage
from substrate.server.settings import Settings
from substrate.server.wiring import assemble

# How long running requests get after SIGTERM. A second signal ends the wait.
DRAIN_S = 300
DEFAULT_GRPC_PORT = 8001


class Watcher(Protocol):
    """Whoever tells the operator how the start is going."""

    def listening(self, url: str, grpc_address: str, admin_key: str, key_is_new: bool) -> None: ...

    def progress(self, name: str) -> Progress: ...

    def ready(self, kinds: Mapping[str, Kind], device: str) -> None: ...


async def serve(settings: Settings, watcher: Watcher) -> None:
    """Returns after SIGTERM or SIGINT, once the running requests have finished."""
    sys.setswitchinterval(0.0005)  # the longest that a thread with the GIL keeps the event loop waiting
    _set_limits()
    asyncio.get_running_loop().set_default_executor(thread_pool(min(usable_threads() + 4, 32), "errands"))
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(sole_use_of(settings.data_dir))
        listener = stack.enter_context(_listen(settings.host, settings.port, "--port"))
        admin_key, key_is_new = ensure_admin_key(settings.data_dir)
        (host, port), tls = listener.getsockname()[:2], settings.tls
        scheme = "https" if tls else "http"
        reachable = settings.grid and f"{scheme}://{_host_and_port(_own_host(host, settings.grid.urls[0]), port)}"
        site = await stack.enter_async_context(assemble(settings, admin_key, reachable or ""))
        node, grid = site.node, site.grid
        if grid and not await _unless_stopped(asyncio.create_task(grid.join()), stop):
            return
        grpc_address = await _start_grpc(site, settings, host, stack)
        await _start_lerobot(site, settings, stack)
        stack.enter_context(announced(port, settings.data_dir))
        app = make_app(site, settings.cors_origins)
        await stack.enter_async_context(serving_http(app, listener, tls.for_http if tls else None))
        end_starting()
        watcher.listening(f"{scheme}://{_host_and_port(host, port)}", grpc_address, admin_key, key_is_new)

        stack.push_async_callback(node.aclose)
        loading = asyncio.create_task(_load(site, watcher))
        if await _unless_stopped(loading, stop):
            devices = " and ".join(each.hardware.name for each in node.engines) or "no device"
            watcher.ready({name: served.model.kind for name, served in node.catalog.served.items()}, devices)
            probing = asyncio.create_task(site.prober.run())
            collecting = asyncio.create_task(garbage.collect_when_quiet(lambda: node.request_count))
            await stop.wait()
            probing.cancel()
            collecting.cancel()
        stop.clear()
        log.info("stopping once the running requests have finished")
        await _unless_stopped(asyncio.create_task(_drain(site)), stop, DRAIN_S)


async def _drain(site: Site) -> None:
    if site.grid:
        await site.grid.leave()
    await site.node.drain()


async def _load(site: Site, watcher: Watcher) -> None:
    await asyncio.gather(*(each.started() for each in site.node.engines))
    async with site.node.catalog.storage.loading(), site.grid.loading() if site.grid else contextlib.nullcontext():
        await site.node.catalog.start(watcher.progress, garbage.set_aside_what_is_loaded)


async def _start_grpc(site: Site, settings: Settings, host: str, stack: contextlib.AsyncExitStack) -> str:
    """Returns its address. The port is tried with a socket of our own, since gRPC does not say why it fails."""
    if (port := settings.grpc_port) is None:
        port = DEFAULT_GRPC_PORT if settings.port else 0
    try:
        _listen(host, port, "--grpc-port").close()
    except SetupError:
        if settings.grpc_port is not None:
            raise
        log.warning("port %d is taken, so gRPC gets another; --grpc-port chooses one", port)
        port = 0
    server = make_server(site.gate)
    address = _host_and_port(host, port)
    port = server.add_secure_port(address, settings.tls.for_grpc) if settings.tls else server.add_insecure_port(address)
    await server.start()
    stack.push_async_callback(server.stop, 2)
    return _host_and_port(host, port)


async def _start_lerobot(site: Site, settings: Settings, stack: contextlib.AsyncExitStack) -> None:
    for name, deployment in settings.lerobot.items():
        from substrate.api.lerobot.transport import serving_lerobot  # it needs the extra, which `settle` has found

        pems = settings.tls.pems if settings.tls else None
        await stack.enter_async_context(serving_lerobot(site.gate, name, deployment, pems))


def _host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise SetupError(f"cannot listen on {host} port {port}: {reason}; see --host and {flag}") from error


def _own_host(bound: str, nats_url: str) -> str:
    """A node that listens on all of its addresses gives out the one by which it reaches NATS. No packet is sent."""
    if bound not in ("0.0.0.0", "::"):
        return bound
    try:
        with socket.socket(socket.AF_INET6 if bound == "::" else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((urlsplit(nats_url).hostname, 1))
            return str(probe.getsockname()[0])
    except OSError:
        return socket.gethostname()


def _set_limits() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold prompts
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * MAX_CONNECTIONS)), hard))


async def _unless_stopped(task: asyncio.Task[None], stop: asyncio.Event, limit_s: float | None = None) -> bool:
    """Whether the task ended before a signal came, or the time ran out."""
    stopped = asyncio.create_task(stop.wait())
    await asyncio.wait([task, stopped], timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
    stopped.cancel()
    if task.cancel():
        return False
    task.result()
    return True
