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
from substrate.backends.cpu.device import CpuDevice
from substrate.core.admin_key import announced, ensure_admin_key
from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.core.progress import Progress
from substrate.core.requests import Kind
from substrate.evaluation.evaluation import Evaluation
from substrate.node.loading import Blueprint, share_memory
from substrate.node.node import Node
from substrate.server.settings import Settings

T = TypeVar("T")

# How long running requests get after SIGTERM. A second signal ends the wait.
DRAIN_S = 300


class Watcher(Protocol):
    """Whoever tells the operator how the start is going."""

    def listening(self, url: str, admin_key: str, key_is_new: bool) -> None: ...

    def progress(self, name: str) -> Progress: ...

    def ready(self, kinds: Mapping[str, Kind]) -> None: ...


async def serve(settings: Settings, watcher: Watcher) -> None:
    """Returns after SIGTERM or SIGINT, once the running requests have finished."""
    sys.setswitchinterval(0.0005)  # the longest that a thread with the GIL keeps the event loop waiting
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        admin_key, key_is_new = ensure_admin_key(settings.data_dir)
        evaluation = Evaluation(settings.data_dir, settings.retention, settings.node)
        stack.push_async_callback(evaluation.close)
        node = Node(settings.node, settings.models, evaluation.record)
        evaluation.metrics.jobs.set_function(lambda: node.job_count)
        runner = web.AppRunner(
            make_app(node, evaluation, admin_key, settings.image_hosts),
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
        watcher.listening(f"http://{f'[{host}]' if ':' in host else host}:{port}", admin_key, key_is_new)

        loading = asyncio.create_task(_load(node, settings, watcher, stack))
        if await _unless_stopped(loading, stop):
            watcher.ready({name: resident.model.kind for name, resident in node.residents.items()})
            await stop.wait()
        stop.clear()
        log.info("stopping once the running requests have finished")
        await _unless_stopped(asyncio.create_task(node.drain()), stop, DRAIN_S)


async def _load(node: Node, settings: Settings, watcher: Watcher, stack: contextlib.AsyncExitStack) -> None:
    blueprints = [
        await _in_thread(Blueprint.read, source, settings.weights, watcher.progress(name))
        for name, source in settings.models.items()
    ]
    cache_pages = share_memory(blueprints, settings.memory)
    device = await _in_thread(CpuDevice, settings.threads, watcher.progress("thread pool"))
    await stack.enter_async_context(node.running_on(device))
    for name, blueprint, pages in zip(settings.models, blueprints, cache_pages, strict=True):
        model = await _in_thread(blueprint.load, pages, watcher.progress(name))
        if model.context < (context := blueprint.network.graph.context):
            log.warning("%s: memory allows a context of %d tokens, not %d", name, model.context, context)
        await node.add(name, model)
    gc.collect()
    gc.freeze()  # all of this lives for good, and walking it again would be a pause in some request
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps what packing the weights freed


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise SetupError(f"cannot listen on {host} port {port}: {reason}; see --host and --port") from error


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
