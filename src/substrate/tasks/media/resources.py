"""The threads that decode media, and the memory that waiting media may take."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from substrate.core.errors import UnavailableError

T = TypeVar("T")

MAX_HELD_BYTES = 2 * 2**30

# As nice as the threads that run the models. Any less, and a photograph would keep one of those from its core.
_THREADS = ThreadPoolExecutor(8, "substrate-media", initializer=os.nice, initargs=(5,))
# For work that needs hundreds of megabytes while it runs. Small images and recordings do not wait behind it.
_BULKY_THREADS = ThreadPoolExecutor(2, "substrate-bulky", initializer=os.nice, initargs=(5,))


async def in_background(function: Callable[..., T], *arguments: object, bulky: bool = False) -> T:
    return await asyncio.get_running_loop().run_in_executor(_BULKY_THREADS if bulky else _THREADS, function, *arguments)


class Lease:
    """A part of MAX_HELD_BYTES, which is given back when nothing refers to it any more."""

    held = 0
    _lock = threading.RLock()

    def __init__(self, size: int = 0) -> None:
        self._size = 0
        self.grow(size)

    def grow(self, size: int) -> None:
        with self._lock:
            if Lease.held + size > MAX_HELD_BYTES:
                raise UnavailableError(
                    "too many images and recordings are waiting; try again shortly", code="overloaded"
                )
            Lease.held += size
            self._size += size

    def __del__(self) -> None:
        with self._lock:
            Lease.held -= self._size
