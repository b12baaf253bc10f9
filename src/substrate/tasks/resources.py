"""What tenants share to have their inputs read: threads, worker processes, and the memory for inputs that wait."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import ClassVar, TypeVar, TypeVarTuple

# NumPy imports these at their first use. A thread that wants one while another imports it can get a RecursionError.
import numpy.fft
import numpy.ma
import numpy.random  # noqa: F401

from substrate.core.errors import UnavailableError
from substrate.core.shares import SHARE, has_room
from substrate.core.threads import FairThreads
from substrate.ipc import workers

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MAX_HELD_BYTES = 2 * 2**30  # by one tenant

# As nice as the threads that run the models. Any less, and a photograph would keep one of those from its core.
_THREADS = FairThreads(8, "media", niceness=5)
_ABANDONED = ContextVar[threading.Event]("abandoned")


async def in_background(function: Callable[..., T], *arguments: object) -> T:
    """In a thread, which needs no start and no copy, so it suits what is small or mostly lets go of the GIL."""
    before = _ABANDONED.set(abandoned := threading.Event())
    try:
        return await _THREADS.run(function, *arguments)
    finally:
        abandoned.set()
        _ABANDONED.reset(before)


async def in_worker(function: Callable[[*Arguments], T], *arguments: *Arguments, offload: bool = True) -> T:
    """For work that would hold the GIL for long. `function` is `remote`. Without `offload` it runs right here."""
    result: T = await workers.run(function, arguments, Lease().grow) if offload else function(*arguments)
    return result


def stop_if_abandoned() -> None:
    """Long work in the background calls this between its parts. It raises once nobody waits for the result."""
    if (abandoned := _ABANDONED.get(None)) and abandoned.is_set():
        raise asyncio.CancelledError


class Lease:
    """A part of MAX_HELD_BYTES, which is given back when nothing refers to it any more."""

    held = 0
    on_growth: ClassVar[Callable[[], object] | None] = None  # it may be called in any thread
    _held_by: ClassVar[Counter[str]] = Counter()
    _lock = threading.RLock()

    def __init__(self, size: int = 0) -> None:
        self._size, self._share = 0, SHARE.get()
        self.grow(size)

    def grow(self, size: int) -> None:
        with self._lock:
            if size and not has_room(self._held_by[self._share], Lease.held, size, MAX_HELD_BYTES):
                raise UnavailableError(
                    "too many large inputs are waiting; try again shortly", code="overloaded", cause="share"
                )
            self._add(size)
        if size and Lease.on_growth:
            Lease.on_growth()

    def __del__(self) -> None:
        with self._lock:
            self._add(-self._size)

    def _add(self, size: int) -> None:
        Lease.held += size
        self._held_by[self._share] += size
        self._size += size
