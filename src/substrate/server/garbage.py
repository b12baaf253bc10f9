"""When the cycle collector walks everything and free memory goes back to Linux, which is a pause for every request.

Our own code leaves next to no cycles, but libraries do: aiohttp one for each WebSocket, and gRPC one for each call.
"""

import asyncio
import gc
from collections.abc import Callable

from substrate.backends.cpu.memory import keep_large_blocks_off_the_heap, trim_heap

EVERY_S = 60.0
FEW_REQUESTS = 64  # walking a full queue takes 0.1 s


def set_aside_what_is_loaded() -> None:
    """Nearly all of it lives for good."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(700, 10, 1000)  # so that only a server that is never quiet has Python choose the moment
    keep_large_blocks_off_the_heap()
    trim_heap()


async def collect_when_quiet(request_count: Callable[[], int]) -> None:
    while True:
        await asyncio.sleep(EVERY_S)
        if request_count() <= FEW_REQUESTS:
            gc.collect()
            trim_heap()
