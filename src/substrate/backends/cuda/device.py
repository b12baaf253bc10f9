"""The GPU as a device. A step is one replay of a graph, and a thread waits for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from substrate.backends.contract import Device, Step
from substrate.backends.cuda.steps import CudaStep


class CudaDevice(Device):
    def __init__(self) -> None:
        self._waiter = ThreadPoolExecutor(1, "substrate-gpu")
        self._running: CudaStep | None = None

    async def run_own(self, step: Step) -> bool:
        if not isinstance(step, CudaStep) or step.has_begun:
            raise RuntimeError("the GPU runs its own steps, each once")
        loop, self._running = asyncio.get_running_loop(), step
        step.begin()
        try:
            await loop.run_in_executor(self._waiter, step.finish, lambda: loop.call_soon_threadsafe(step.on_progress))
        finally:
            self._running = None
            step.stop()
        return True

    def pause_own(self) -> None:
        if self._running:
            self._running.stop()

    def close(self) -> None:
        self.pause_own()
        self._waiter.shutdown()
