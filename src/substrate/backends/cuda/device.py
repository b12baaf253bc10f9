"""The card as a device. A step is one replay of a graph, so it pauses only by ending."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from substrate.backends.contract import GuestStep, Step
from substrate.backends.cuda.program import CudaStep
from substrate.core.clock import now_ms


class CudaDevice:
    """A guest computes on the processor, and takes turns with the card's steps all the same."""

    def __init__(self) -> None:
        self._waiter = ThreadPoolExecutor(1, "substrate-card")
        self._guest: GuestStep | None = None

    async def run(self, step: Step | GuestStep) -> bool:
        if isinstance(step, GuestStep):
            self._guest = step
            try:
                return await step.run()
            finally:
                self._guest = None
        if not isinstance(step, CudaStep) or step.ended:
            raise RuntimeError("the card runs its own unfinished steps")
        started_ms, wait = now_ms(), step.begin()

        def finish() -> None:
            wait()
            step.end(now_ms() - started_ms)

        await asyncio.wrap_future(self._waiter.submit(finish))
        return True

    def pause(self) -> None:
        if self._guest:
            self._guest.pause()

    def close(self) -> None:
        self._waiter.shutdown()
