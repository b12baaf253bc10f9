"""The processor as a device. The event loop hands a step to native threads, and hears through an eventfd when it stops.

No Python runs on those threads, so nothing waits for the GIL, and the scheduler needs no lock.
"""

import asyncio
import ctypes
import os
from pathlib import Path

from substrate.backends.contract import GuestStep, Step
from substrate.backends.cpu.abi import MAX_THREADS
from substrate.backends.cpu.program import CpuStep, open_library
from substrate.compiler.build import build_library
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent


def build_pool(progress: Progress = silent) -> Path:
    return build_library(Path(__file__).with_name("pool.c").read_text(), progress=progress)


class CpuDevice:
    def __init__(self, threads: int, progress: Progress = silent) -> None:
        self._library = open_library(build_pool(progress))
        self._library.pool_open.restype = ctypes.c_void_p
        self._stopped_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._pool = ctypes.c_void_p(self._library.pool_open(threads, self._stopped_fd))
        if not self._pool:
            os.close(self._stopped_fd)
            raise SetupError(f"cannot start {threads} threads; --threads takes 1 to {MAX_THREADS}")
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running: tuple[CpuStep, asyncio.Future[bool]] | None = None
        self._guest: GuestStep | None = None

    async def run(self, step: Step | GuestStep) -> bool:
        if isinstance(step, GuestStep):
            self._guest = step
            try:
                return await step.run()
            finally:
                self._guest = None
        if not isinstance(step, CpuStep) or step.ended or self._running:
            raise RuntimeError("the processor runs its own unfinished steps, one at a time")
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop = loop
            loop.add_reader(self._stopped_fd, self._on_stopped)
        stopped: asyncio.Future[bool] = loop.create_future()
        self._running = step, stopped  # also keeps the step alive if the caller is cancelled
        self._library.pool_submit(self._pool, ctypes.byref(step.run))
        return await stopped

    def pause(self) -> None:
        if self._guest:
            self._guest.pause()
        elif self._pool:
            self._library.pool_pause(self._pool)

    def close(self) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._stopped_fd)
        self._library.pool_close(self._pool)
        self._pool = ctypes.c_void_p()
        os.close(self._stopped_fd)

    def _on_stopped(self) -> None:
        os.eventfd_read(self._stopped_fd)
        assert self._running
        (step, stopped), self._running = self._running, None
        if not stopped.cancelled():
            stopped.set_result(step.ended)
