"""A tenant whose requests are being refused one after another has its next ones taken up a few at a time.

Even a refusal takes the front end's time. Between two batches the other tenants are served, however many of this
one's requests wait.
"""

import asyncio
from collections import deque

from substrate.core.clock import now_ms

_PERIOD_MS, _BATCH = 5, 8
# With more than the first waiting, a tenant is overrun. With more than the second, a batch comes in every turn of the
# loop, so that they grow no more.
_MANY_WAITING, _MOST_WAITING = 256, 512


class Floods:
    def __init__(self) -> None:
        self._refused_ms: dict[str, float] = {}  # by tenant, the last time
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # of the tenants that are flooding

    def note_refusal(self, tenant: str) -> None:
        if (now := now_ms()) - self._refused_ms.get(tenant, 0) < _PERIOD_MS and tenant not in self._waiting:
            self._waiting[tenant] = deque()
            asyncio.get_running_loop().call_later(_PERIOD_MS / 1000, self._take_up, tenant)
        self._refused_ms[tenant] = now

    async def wait(self, tenant: str) -> None:
        if (waiting := self._waiting.get(tenant)) is not None:
            waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn

    def is_overrun(self, tenant: str) -> bool:
        """Then it should lose the connection of each refused request. A turn of the loop reads from every connection
        that has something, however many there are, but accepts only one that is new."""
        return len(self._waiting.get(tenant, ())) > _MANY_WAITING

    def _take_up(self, tenant: str) -> None:
        if not (waiting := self._waiting[tenant]):
            del self._waiting[tenant]
            return
        for _ in range(min(_BATCH, len(waiting))):
            if not (turn := waiting.popleft()).cancelled():
                turn.set_result(None)
        wait_ms = 0 if len(waiting) > _MOST_WAITING else _PERIOD_MS
        asyncio.get_running_loop().call_later(wait_ms / 1000, self._take_up, tenant)
