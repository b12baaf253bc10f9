"""While other tenants are about, one whose requests are being refused one after another gets half of the front end.

Even a refusal takes time. So that tenant's next requests are taken up a few at a time, with a rest after each batch as
long as the batch took. The others are served in between, however many of its requests wait.
"""

import asyncio
from collections import deque

from substrate.core.clock import now_ms
from substrate.ipc.turns import has_company

_APART_MS = 5  # refusals that come closer together are a flood
_BATCH, _LEAST_REST_MS = 8, 1
# With more than the first waiting, a tenant is overrun. With more than the second it gets no rests, or they would grow.
_MANY_WAITING, _MOST_WAITING = 256, 512


class Floods:
    def __init__(self) -> None:
        self._refused_ms: dict[str, float] = {}  # by tenant, the last time
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # of the tenants that are flooding

    def note_refusal(self, tenant: str) -> None:
        if self._is_flooding(tenant) and tenant not in self._waiting:
            self._waiting[tenant] = deque()
            self._rest(tenant, now_ms())
        self._refused_ms[tenant] = now_ms()

    async def wait(self, tenant: str) -> None:
        if (waiting := self._waiting.get(tenant)) is not None:
            waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn

    def is_overrun(self, tenant: str) -> bool:
        """Then it should lose the connection of each refused request. A turn of the loop reads from every connection
        that has something, however many there are, but accepts only one that is new."""
        return len(self._waiting.get(tenant, ())) > _MANY_WAITING

    def _is_flooding(self, tenant: str) -> bool:
        return now_ms() - self._refused_ms.get(tenant, 0) < _APART_MS and has_company(tenant)

    def _take_up(self, tenant: str) -> None:
        if not (waiting := self._waiting[tenant]) and not self._is_flooding(tenant):
            del self._waiting[tenant]
            return
        for _ in range(min(_BATCH, len(waiting))):
            if not (turn := waiting.popleft()).cancelled():
                turn.set_result(None)
        asyncio.get_running_loop().call_soon(self._rest, tenant, now_ms())  # which comes after the batch

    def _rest(self, tenant: str, began_ms: float) -> None:
        rest_ms = 0 if len(self._waiting[tenant]) > _MOST_WAITING else max(now_ms() - began_ms, _LEAST_REST_MS)
        asyncio.get_running_loop().call_later(rest_ms / 1000, self._take_up, tenant)
