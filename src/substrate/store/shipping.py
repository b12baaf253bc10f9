"""Sends a node's records from its disk to the trace store in rounds, and knows whose records the store lacks."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

from substrate.core.errors import SubstrateError
from substrate.core.faults import log, log_fault
from substrate.store.clickhouse import ClickHouse, TraceStoreError
from substrate.store.database import read_sql

LEAST_INTERVAL_S = 1.0
_ROUNDS_PER_S = 16  # of all nodes together, since each insert makes a part that ClickHouse must merge
_TICK_S = 0.2
_OVERDUE_S = 0.5  # a drain takes three calm looks, which last longer than this
_SLACK_S = 5.0
_LAST_ROUND_S = 5.0
_SCHEMA = read_sql(__package__, "clickhouse_senders")
_MARKS = """SELECT node, toUInt32(max(written)), toUInt32(now()),
    argMax(unsent_since, (written, serial)), argMax(has_stopped, (written, serial)) FROM senders GROUP BY node"""
_CREATED = """SELECT toString(toUInt32(metadata_modification_time)) FROM system.tables
    WHERE database = currentDatabase() AND name = 'senders'"""


@dataclass(frozen=True)
class Missing:
    """A node whose records an answer may lack."""

    node: str
    reason: Literal["unsent", "silent", "no_trace_store", "trace_store"]
    since: float | None
    message: str


@dataclass(frozen=True)
class Sender:
    name: str
    healthy: bool
    has_trace_store: bool


class Shipped(Protocol):
    schema: str

    async def join(self, store_id: str) -> None:
        """At the start and after each failure. A store with a new id is owed all that the disk has."""

    async def ship(self) -> float | None:
        """Sends what waits. If it leaves a backlog for the next round, returns the time of that one's oldest record."""


class Shipper:
    def __init__(self, clickhouse: ClickHouse, node: str) -> None:
        self.clickhouse, self._node, self.tables = clickhouse, node, list[Shipped]()
        self.node_count: Callable[[], int] = lambda: 1
        self.is_draining: Callable[[], bool] = lambda: False
        self._owed_since: float | None = time.time()  # of what a round has taken on; the disk may hold some at first
        self._fresh_since: float | None = None  # of what has come since
        self._has_joined, self._trouble = False, ""

    @property
    def is_up(self) -> bool:
        return self._has_joined

    @property
    def interval_s(self) -> float:
        return max(self.node_count() / _ROUNDS_PER_S, LEAST_INTERVAL_S)

    @property
    def unsent_s(self) -> float:
        return time.time() - since if (since := self._owed_since or self._fresh_since) else 0.0

    @property
    def is_behind(self) -> bool:
        return self.unsent_s > (0 if self._trouble else _OVERDUE_S)

    def note_record(self) -> None:
        self._fresh_since = self._fresh_since or time.time()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
            try:
                async with asyncio.timeout(_LAST_ROUND_S):
                    while await self.ship(is_last=True):
                        pass
            except (SubstrateError, TimeoutError):
                log.warning("the trace store lacks this node's last records; it gets them when the node starts again")

    async def ship(self, is_last: bool = False) -> bool:
        """One round. True if a backlog remains."""
        self._owed_since, self._fresh_since = self._owed_since or self._fresh_since, None
        try:
            if not self._has_joined:
                await self.clickhouse.create([_SCHEMA, *(table.schema for table in self.tables)])
                ((created,),) = await self.clickhouse.rows(_CREATED)
                for table in self.tables:
                    await table.join(f"{self.clickhouse.address.url}{self.clickhouse.address.database} {created}")
            left = min(filter(None, [await table.ship() for table in self.tables]), default=None)
            self._owed_since = left
            mark = {"unsent_since": int(left or 0), "has_stopped": int(is_last), "serial": time.time_ns()}
            await self.clickhouse.insert("senders", [{"node": self._node, **mark}])
        except BaseException:
            self._has_joined = False
            raise
        self._has_joined = True
        return left is not None

    async def missing(self, nodes: Iterable[Sender]) -> list[Missing]:
        """By the store's own account, so that no node has to hear from all the others."""
        marks, found = {name: mark for name, *mark in await self.clickhouse.rows(_MARKS)}, []
        for node in nodes:
            written, now, since, has_stopped = marks.get(node.name, (None, 0, 0, False))
            is_silent = not written or now - written > 2 * self.interval_s + _SLACK_S
            if node.name == self._node and self._trouble and self._owed_since:
                since = since or self._owed_since
            if not node.has_trace_store:
                found.append(Missing(node.name, "no_trace_store", None, f"{node.name} runs without --trace-store"))
            elif since:
                found.append(Missing(node.name, "unsent", since, f"{node.name} has unsent records{_since(since)}"))
            elif is_silent if node.healthy else not has_stopped:
                message = f"{node.name} has sent nothing to this trace store{_since(written)}"
                found.append(Missing(node.name, "silent", written, message))
        return found

    async def _run(self) -> None:
        while True:
            began, spread = time.monotonic(), random.uniform(0.8, 1.2)  # nodes that start together drift apart
            if await self._try_to_ship():
                continue
            await asyncio.sleep(_TICK_S)
            while time.monotonic() - began < self.interval_s * spread and not self._is_urgent():  # noqa: ASYNC110
                await asyncio.sleep(_TICK_S)

    def _is_urgent(self) -> bool:
        return bool(self.is_draining() and self._fresh_since and not self._trouble)

    async def _try_to_ship(self) -> bool:
        address = self.clickhouse.address
        try:
            has_more = await self.ship()
        except Exception as error:
            if not isinstance(error, SubstrateError) and not self._trouble:
                log_fault("records could not be sent to the trace store", error)
            reason = error.reason if isinstance(error, TraceStoreError) else str(error)
            if reason[:16] != self._trouble[:16]:  # the rest may differ at each try
                log.warning("traces and usage wait on disk for the trace store at %s: %s", address.url, reason)
            self._trouble = reason or "unknown"
            return False
        if self._trouble:
            log.info("the trace store takes records again")
        self._trouble = ""
        return has_more


def _since(seconds: float | None) -> str:
    return time.strftime(" since %Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds)) if seconds else ""
