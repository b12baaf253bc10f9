"""The processor as a device. The event loop hands a step to native threads, and hears through an eventfd when it stops.

No Python runs on those threads, so nothing waits for the GIL, and the scheduler needs no lock.
"""

import asyncio
import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from substrate.backends.contract import Device, Step
from substrate.backends.cpu.libraries import open_library
from substrate.backends.cpu.program import CpuStep, RepeatedCpuStep
from substrate.core.errors import SetupError


class CpuDevice(Device):
    """Its threads start with the first compiled step, whose program brings the pool's library. So a server that has
    only bundles, ONNX files and upstreams needs no compiler."""

    def __init__(self, threads: int, cores: Sequence[int] = ()) -> None:
        """`cores` pins each thread to one."""
        self._threads, self._cores, self._pool = threads, cores, ctypes.c_void_p()
        self._stopped_fd, self._progress_fd = (os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(2))
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running: tuple[CpuStep, asyncio.Future[bool]] | None = None

    async def run_own(self, step: Step) -> bool:
        if not isinstance(step, CpuStep) or step.ended or self._running:
            raise RuntimeError("the processor runs its own unfinished steps, one at a time")
        if not self._pool:
            self._open_pool(step.pool)
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop = loop
            loop.add_reader(self._stopped_fd, self._on_stopped)
            loop.add_reader(self._progress_fd, self._on_progress)
        if isinstance(step, RepeatedCpuStep):
            step.repeats.progress_fd = self._progress_fd if step.is_watched else -1
        stopped: asyncio.Future[bool] = loop.create_future()
        self._running = step, stopped  # also keeps the step alive if the caller is cancelled
        self._library.pool_submit(self._pool, ctypes.byref(step.run))
        return await stopped

    def pause_own(self) -> None:
        if self._pool:
            self._library.pool_pause(self._pool)

    def close(self) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._stopped_fd)
            self._loop.remove_reader(self._progress_fd)
        if self._pool:
            self._library.pool_close(self._pool)
        self._pool = ctypes.c_void_p()
        os.close(self._stopped_fd)
        os.close(self._progress_fd)

    def _open_pool(self, library: Path) -> None:
        self._library = open_library(library)
        self._library.pool_open.restype = ctypes.c_void_p
        self._pool = ctypes.c_void_p(self._library.pool_open(self._threads, self._stopped_fd))
        if not self._pool:
            raise SetupError(f"the system does not allow {self._threads} more threads")
        if hasattr(self._library, "pool_pin"):  # the pool in a bundle of format 1 cannot
            for thread, core in enumerate(self._cores):
                self._library.pool_pin(self._pool, thread, core)

    def _on_progress(self) -> None:
        os.eventfd_read(self._progress_fd)
        if self._running and isinstance(step := self._running[0], RepeatedCpuStep):
            step.on_progress()

    def _on_stopped(self) -> None:
        os.eventfd_read(self._stopped_fd)
        assert self._running
        (step, stopped), self._running = self._running, None
        if not stopped.cancelled():
            stopped.set_result(step.ended)
