"""Traces that wait on a node's disk for the trace store. They have no index there, so each costs little."""

import asyncio
import dataclasses
import functools
import operator
import sqlite3
from collections.abc import Sequence
from typing import Any

import msgspec

from substrate.core.errors import SubstrateError
from substrate.core.faults import log
from substrate.core.traces import Trace
from substrate.evaluation.traces import Retention, merge_trace, read_numbered, used_bytes, without_suffix
from substrate.store.store import MAX_WAITING, PendingCount, Store

STREAM = "trace_store"  # its cursor is the number of the last row of `traces` that has been spooled
_GATHER_S, _RETRY_S = 0.04, 1.0
_PER_ROW = 2000

# A trace as an array of its fields, here and in ClickHouse. It is stored, so a new field of Trace must come last.
_FIELDS = [(x.name, Any, None if x.default is dataclasses.MISSING else x.default) for x in dataclasses.fields(Trace)]
Body: Any = msgspec.defstruct("Body", _FIELDS, array_like=True, gc=False)
values_of = operator.attrgetter(*Body.__struct_fields__)
unpack = msgspec.msgpack.Decoder(list[tuple[bytes, Body]]).decode

Recorded = tuple[bytes, Trace]


class Spool:
    """It belongs to the event loop. While the disk fails, traces wait in memory."""

    def __init__(self, store: Store) -> None:
        self._store, self._pending = store, store.pending["traces"]
        self._waiting: list[Recorded] = []
        self._flushing: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()

    def add(self, record: bytes, trace: Trace) -> None:
        self._pending.note_added()
        if len(self._waiting) >= MAX_WAITING:
            return self._pending.note_ended(was_stored=False)
        self._waiting.append((record, trace))
        self._flushing = self._flushing or asyncio.create_task(self._flush_soon())
        return None

    async def flush(self) -> bool:
        """Whether the disk took them. Its caller's cancellation must not leave them both stored and waiting."""
        return await asyncio.shield(self._flush())

    async def close(self) -> None:
        if not await self.flush():
            log.error("%d traces could not be stored, and are lost", len(self._waiting))
        if self._flushing:
            self._flushing.cancel()

    async def _flush(self) -> bool:
        async with self._turn:
            if traces := self._waiting[:]:
                try:
                    await self._store.apply(functools.partial(write_spool, traces=traces))
                except SubstrateError:  # the store has logged why
                    return False
                del self._waiting[: len(traces)]
                self._pending.note_ended(was_stored=True, count=len(traces))
            return True

    async def _flush_soon(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHER_S)
            if not await self.flush():
                await asyncio.sleep(_RETRY_S)
        self._flushing = None


def to_trace(body: Body) -> Trace:
    return Trace(**msgspec.structs.asdict(body))


def write_spool(database: sqlite3.Connection, traces: Sequence[Recorded]) -> None:
    for start in range(0, len(traces), _PER_ROW):
        some = traces[start : start + _PER_ROW]
        packed = msgspec.msgpack.encode([(record, values_of(trace)) for record, trace in some])
        row = min(trace.time for _, trace in some), len(some), packed
        database.execute("INSERT INTO spool VALUES (NULL, ?, ?, ?)", row)


def last_number(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT coalesce(max(number), 0) FROM spool").fetchone()[0])


def read_spool(database: sqlite3.Connection, after: int, last: int, enough: int) -> dict[int, bytes]:
    """The rows past the number `after` and up to `last`, until they hold `enough` traces."""
    rows, query = {}, "SELECT number, count, packed FROM spool WHERE number > ? AND number <= ? ORDER BY number"
    for number, count, packed in database.execute(query, (after, last)):
        rows[number] = packed
        if (enough := enough - count) <= 0:
            break
    return rows


def spool_earlier(database: sqlite3.Connection, limit: int) -> None:
    """Some of the traces that were stored before the node had a trace store."""
    (cursor,) = database.execute("SELECT cursor FROM streams WHERE name = ?", (STREAM,)).fetchone()
    if rows := read_numbered(database, cursor, limit):
        write_spool(database, [(record, without_suffix(record, trace)) for _, record, trace in rows])
        database.execute("UPDATE streams SET cursor = ? WHERE name = ?", (rows[-1][0], STREAM))


def earliest_unspooled(database: sqlite3.Connection) -> float | None:
    query = "SELECT time FROM traces WHERE number > (SELECT cursor FROM streams WHERE name = ?) ORDER BY number LIMIT 1"
    return row[0] if (row := database.execute(query, (STREAM,)).fetchone()) else None


def prune_spool(database: sqlite3.Connection, retention: Retention, pending: PendingCount) -> bool:
    """Whether it deleted the oldest row for room."""
    if used_bytes(database) <= retention.size_bytes:
        return False
    query = "DELETE FROM spool WHERE number = (SELECT min(number) FROM spool) RETURNING count"
    for (count,) in (deleted := database.execute(query).fetchall()):
        if not pending.lost:
            log.warning("traces that wait for the trace store are past --trace-size, so the oldest are lost")
        pending.note_lost(count)
    return bool(deleted)


def unspool(database: sqlite3.Connection) -> bool:
    """A server that has no trace store any more takes back a row of what waited. Whether there was one."""
    database.execute("DELETE FROM streams WHERE name = ?", (STREAM,))
    query = "DELETE FROM spool WHERE number = (SELECT min(number) FROM spool) RETURNING packed"
    for (packed,) in (deleted := database.execute(query).fetchall()):
        for record, body in unpack(packed):
            merge_trace(database, record, to_trace(body), is_own=True)
    return bool(deleted)
