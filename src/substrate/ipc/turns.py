"""Work on the event loop that grows with a request is done in pieces, and everything else gets a turn between two."""

import asyncio
import weakref
from collections import defaultdict
from collections.abc import Generator
from typing import TypeVar

from substrate.core.clock import now_ms
from substrate.core.shares import SHARE

T = TypeVar("T")

PIECE_BYTES = 2**18  # copying so many to fresh memory takes about 0.2 ms
# The loop outranks the models' threads. So while other tenants are about, a tenant's pieces are spaced out, but for a
# burst that is enough for a few camera frames.
_SPACING_MS, _BURST_MS, _ABOUT_MS = 2, 128, 2000

_locks = weakref.WeakValueDictionary[tuple[object, str], asyncio.Lock]()
_due_ms = defaultdict[str, float](float)  # by tenant: when its next piece may be done
_latest: dict[str, float] = {}  # the last two tenants to make a request, and when each did


def note_request(tenant: str) -> None:
    _latest.pop(tenant, None)
    _latest[tenant] = now_ms()
    if len(_latest) > 2:
        del _latest[next(iter(_latest))]


def has_company(tenant: str) -> bool:
    return any(now_ms() - at_ms < _ABOUT_MS for other, at_ms in _latest.items() if other != tenant)


async def take_turn() -> None:
    """Before each piece. A tenant gets one in each turn of the loop, however many requests it has."""
    share = SHARE.get()
    async with _locks.setdefault((asyncio.get_running_loop(), share), asyncio.Lock()):
        now, wait_ms = now_ms(), 0.0
        if has_company(share):
            _due_ms[share] = max(_due_ms[share], now - _BURST_MS) + _SPACING_MS
            wait_ms = max(_due_ms[share] - now, 0)
        await asyncio.sleep(wait_ms / 1000)


async def in_turns(work: Generator[None, None, T]) -> T:
    """`work` yields between its pieces."""
    try:
        while True:
            next(work)
            await take_turn()
    except StopIteration as end:
        result: T = end.value
        return result


def at_once(work: Generator[None, None, T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result
