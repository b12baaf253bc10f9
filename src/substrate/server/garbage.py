"""When the cycle collector walks everything and free memory goes back to Linux, which is a pause for every request.

Our own code leaves next to no cycles, but libraries do: aiohttp one for each WebSocket, and gRPC one for each call.
"""

import asyncio
import gc
from collections.abc import Callable

from substrate.core.heap import keep_large_blocks_off_the_heap, trim_heap
from substrate.tasks.resources import Lease

EVERY_S = 60.0
FEW_REQUESTS = 64  # walking a full queue takes 0.1 s
LULL_S = 1.0  # without a large input, so that a camera's or a robot's stream of them is never held up


def set_aside_what_is_loaded() -> None:
    """Nearly all of it lives for good."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(700, 10, 1000)  # so that only a server that is never quiet has Python choose the moment
    keep_large_blocks_off_the_heap()
    trim_heap()


async def collect_when_quiet(request_count: Callable[[], int]) -> None:
    trimming = asyncio.create_task(_trim_after_large_inputs())
    try:
        while True:
            await asyncio.sleep(EVERY_S)
            if request_count() <= FEW_REQUESTS:
                gc.collect()
                trim_heap()
    finally:
        trimming.cancel()


async def _trim_after_large_inputs() -> None:
    """Reading them leaves tens of megabytes free in the threads' heaps. An idle server is not woken."""
    loop, grown = asyncio.get_running_loop(), asyncio.Event()
    Lease.on_growth = lambda: grown.is_set() or loop.call_soon_threadsafe(grown.set)
    try:
        while await grown.wait():
            while grown.is_set() or Lease.held:
                grown.clear()
                await asyncio.sleep(LULL_S)
            await asyncio.sleep(LULL_S)  # until their requests have let go of all that was made from them
            if not grown.is_set():
                trim_heap()
    finally:
        Lease.on_growth = None
