"""The GPU as a device. A step is one replay of a graph."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from substrate.backends.contract import Device, Step
from substrate.backends.cuda.program import CudaStep
from substrate.core.clock import now_ms


class CudaDevice(Device):
    def __init__(self) -> None:
        self._waiter = ThreadPoolExecutor(1, "substrate-gpu")

    async def run_own(self, step: Step) -> bool:
        if not isinstance(step, CudaStep) or step.ended:
            raise RuntimeError("the GPU runs its own unfinished steps")
        started_ms, wait = now_ms(), step.begin()

        def finish() -> None:
            wait()
            step.end(now_ms() - started_ms)

        await asyncio.wrap_future(self._waiter.submit(finish))
        return True

    def pause_own(self) -> None:
        """Nothing interrupts a graph."""

    def close(self) -> None:
        self._waiter.shutdown()
