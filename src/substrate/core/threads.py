"""Runs what blocks off the event loop, and keeps one tenant's slow work from filling the threads that all use."""

import asyncio
import contextlib
import contextvars
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from substrate.core.heap import anchor_this_thread
from substrate.core.shares import SHARE

T = TypeVar("T")

_SET_NAME = 15


def thread_pool(size: int, name: str, niceness: int = 0) -> ThreadPoolExecutor:
    """Its threads are started as they are needed, and stay. `top -H` shows each as NAME/SIZE, in 15 bytes."""

    def begin() -> None:
        ctypes.CDLL(None).prctl(_SET_NAME, f"{name[:12]}/{size}".encode())
        os.nice(niceness)
        anchor_this_thread()

    return ThreadPoolExecutor(size, name, initializer=begin)


class TenantSemaphore:
    """Each share may have `count` things under way. Its next waits for one of its own to end."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._places = weakref.WeakValueDictionary[tuple[object, str], asyncio.Semaphore]()

    async def run(self, start: Callable[[], Future[T]]) -> T:
        """The place is held until the work has ended, though its caller may have hung up."""
        loop = asyncio.get_running_loop()
        places = self._places.setdefault((loop, SHARE.get()), asyncio.Semaphore(self._count))

        def leave(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(places.release)

        await places.acquire()
        (future := start()).add_done_callback(leave)
        return await asyncio.wrap_future(future)


class FairThreads:
    """A share gets `count` threads, and as many again are there for the others."""

    def __init__(self, count: int, name: str, niceness: int = 0) -> None:
        self._pool = thread_pool(2 * count, name, niceness)
        self._semaphore = TenantSemaphore(count)

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._semaphore.run(
            lambda: self._pool.submit(contextvars.copy_context().run, function, *arguments)
        )

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(start_in_thread(function))


def start_in_thread(function: Callable[[], T]) -> Future[T]:
    """In a daemon thread, so that a signal need not wait for it."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return result
