"""Wires the parts together, and sees the server from its first socket to its last request."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Protocol, TypeVar

from aiohttp import web

from substrate.api.app import make_app
from substrate.api.gate import Gate
from substrate.api.grpc.server import make_server
from substrate.backends.cpu.device import CpuDevice
from substrate.core.admin_key import announced, ensure_admin_key
from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.core.progress import Progress
from substrate.core.requests import Kind
from substrate.evaluation.evaluation import Evaluation
from substrate.node.node import Node
from substrate.node.sources import read_source, share_memory
from substrate.server.settings import Settings

T = TypeVar("T")

# How long running requests get after SIGTERM. A second signal ends the wait.
DRAIN_S = 300
DEFAULT_GRPC_PORT = 8001


class Watcher(Protocol):
    """Whoever tells the operator how the start is going."""

    def listening(self, url: str, grpc_address: str, admin_key: str, key_is_new: bool) -> None: ...

    def progress(self, name: str) -> Progress: ...

    def ready(self, kinds: Mapping[str, Kind]) -> None: ...


async def serve(settings: Settings, watcher: Watcher) -> None:
    """Returns after SIGTERM or SIGINT, once the running requests have finished."""
    sys.setswitchinterval(0.0005)  # the longest that a thread with the GIL keeps the event loop waiting
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port, "--port"))
        admin_key, key_is_new = ensure_admin_key(settings.data_dir)
        evaluation = Evaluation(settings.data_dir, settings.retention, settings.node)
        stack.push_async_callback(evaluation.close)
        node = Node(settings.node, settings.models, evaluation.record)
        evaluation.metrics.jobs.set_function(lambda: node.job_count)
        gate = Gate(node, admin_key, settings.image_hosts)
        stack.push_async_callback(gate.close)
        grpc_port = await _start_grpc(gate, settings, listener.getsockname()[0], stack)
        runner = web.AppRunner(
            make_app(gate, evaluation),
            handler_cancellation=True,
            access_log=None,
            logger=_quiet(),
            shutdown_timeout=2,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        host, port = listener.getsockname()[:2]
        stack.enter_context(announced(port, settings.data_dir))
        watcher.listening(f"http://{_address(host, port)}", _address(host, grpc_port), admin_key, key_is_new)

        loading = asyncio.create_task(_load(node, settings, watcher, stack))
        if await _unless_stopped(loading, stop):
            watcher.ready({name: resident.model.kind for name, resident in node.residents.items()})
            await stop.wait()
        stop.clear()
        log.info("stopping once the running requests have finished")
        await _unless_stopped(asyncio.create_task(node.drain()), stop, DRAIN_S)


async def _load(node: Node, settings: Settings, watcher: Watcher, stack: contextlib.AsyncExitStack) -> None:
    blueprints = [
        await _in_thread(read_source, source, settings.weights, settings.threads, watcher.progress(name))
        for name, source in settings.models.items()
    ]
    cache_pages = share_memory(blueprints, settings.memory)
    device = await _in_thread(CpuDevice, settings.threads, watcher.progress("thread pool"))
    await stack.enter_async_context(node.running_on(device))
    for name, blueprint, pages in zip(settings.models, blueprints, cache_pages, strict=True):
        model = await _in_thread(blueprint.load, pages, watcher.progress(name))
        if pages and model.context < (context := blueprint.context):
            log.warning("%s: memory allows a context of %d tokens, not %d", name, model.context, context)
        await node.add(name, model)
    gc.collect()
    gc.freeze()  # all of this lives for good, and walking it again would be a pause in some request
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps what packing the weights freed


async def _start_grpc(gate: Gate, settings: Settings, host: str, stack: contextlib.AsyncExitStack) -> int:
    """Returns its port. That is tried with a socket of our own, since gRPC does not say why it cannot have one."""
    port = settings.grpc_port
    try:
        _listen(host, port := DEFAULT_GRPC_PORT if port is None and settings.port else port or 0, "--grpc-port").close()
    except SetupError:
        if settings.grpc_port is not None:
            raise
        log.warning("port %d is taken, so gRPC gets another; --grpc-port chooses one", port)
        port = 0
    server = make_server(gate)
    port = server.add_insecure_port(_address(host, port))
    await server.start()
    stack.push_async_callback(server.stop, 2)
    return int(port)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise SetupError(f"cannot listen on {host} port {port}: {reason}; see --host and {flag}") from error


def _quiet() -> logging.Logger:
    """aiohttp logs a malformed request by quoting it. Its sender gets a 400, and our own faults are logged by us."""
    logger = logging.getLogger("substrate.http")
    logger.disabled = True
    return logger


async def _unless_stopped(task: asyncio.Task[None], stop: asyncio.Event, limit_s: float | None = None) -> bool:
    """Whether the task ended before a signal came, or the time ran out."""
    stopped = asyncio.create_task(stop.wait())
    await asyncio.wait([task, stopped], timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
    stopped.cancel()
    if task.cancel():
        return False
    task.result()
    return True


def _in_thread(function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    """In a daemon thread, so that a signal need not wait for a download or a compile."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return asyncio.wrap_future(result)
