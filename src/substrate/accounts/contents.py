"""The requests and answers of the tenants that have asked for them to be kept. No other content reaches a disk."""

import asyncio
import itertools
import math
import sqlite3
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec

from substrate.accounts.record_store import RecordStore
from substrate.core.errors import UnavailableError
from substrate.core.generation import Delta, join_deltas
from substrate.core.traces import Trace
from substrate.store.database import read_sql
from substrate.store.store import IDLE_S, Schema, Store

MAX_BYTES = 10 * 2**30  # of one tenant; past that, its oldest go
_MAX_WAITING = 256  # of one tenant
_PAGE_BYTES = 2**20
_SWEEP_S = 1.0
_OF_A_CHOICE = "choice", "text", "scores", "finish_reason", "reasoning", "calls"
_SCHEMA = Schema("contents", [read_sql(__package__, "contents_1")], scrubbed=True)


class Contents:
    def __init__(self, path: Path, record_store: RecordStore) -> None:
        self._record_store, self._swept = record_store, 0.0
        self._waiting: dict[str, set[Future[None]]] = defaultdict(set)
        self.store = Store(path, _SCHEMA, self._sweep)
        self._pending = self.store.pending["contents"]

    def add(self, trace: Trace, request: object, events: Sequence[Any]) -> None:
        """It may be large, so it does not wait out a failing disk."""

        def write(database: sqlite3.Connection) -> None:
            head = {name: getattr(trace, name) for name in ("id", "time", "key", "model", "kind", "outcome")}
            answer = events
            if events and isinstance(events[0], Delta):
                answer = [{name: getattr(each, name) for name in _OF_A_CHOICE} for each in join_deltas(events)]
            line = msgspec.json.encode(head | {"request": request, "answer": answer}) + b"\n"
            database.execute(
                "INSERT INTO contents VALUES (NULL, ?, ?, ?, ?)", (trace.tenant, trace.time, trace.id, line)
            )

        def note_end(stored: Future[None]) -> None:
            waiting.discard(stored)
            self._pending.note_ended(was_stored=not stored.exception())

        self._pending.note_added()
        if len(waiting := self._waiting[trace.tenant]) >= _MAX_WAITING:
            self._pending.note_ended(was_stored=False)
            return
        waiting.add(stored := self.store.submit(write))
        stored.add_done_callback(note_end)

    async def export(self, tenant: str, since: float | None, until: float | None) -> AsyncIterator[bytes]:
        """Lines of JSON, oldest first, a page at a time."""
        keep_s, now = (await asyncio.to_thread(self._keep_s)).get(tenant), time.time()
        last, until = (max(since or 0, now - (keep_s or 0)), 0), now if until is None else until
        query = (
            "SELECT time, number, line FROM contents WHERE tenant = ? AND (time, number) > (?, ?) AND time < ? "
            "ORDER BY time, number"
        )

        def page(database: sqlite3.Connection) -> list[Any]:
            rows, size = [], 0
            for row in database.execute(query, (tenant, *last, until)):
                rows.append(row)
                if (size := size + len(row["line"])) >= _PAGE_BYTES:
                    break
            return rows

        while rows := await self.store.read(page):
            last = rows[-1]["time"], rows[-1]["number"]
            yield b"".join(row["line"] for row in rows)

    async def delete(self, tenant: str, id: str | None = None, before: float = math.inf) -> int:
        """All that it has, or one request's. A few at a time, since they are overwritten."""
        deleted = 0
        while count := await self.store.apply(lambda database: _delete_some(database, tenant, before, id)):
            deleted += count
        return deleted

    def close(self) -> None:
        self.store.close()

    def _keep_s(self) -> Mapping[str, float | None]:
        """For how long each tenant's are kept. It reads a file."""
        return self._record_store.stored("tenant", "keep_content_s")

    def _sweep(self, database: sqlite3.Connection) -> float:
        if abs((now := time.time()) - self._swept) < _SWEEP_S:
            return _SWEEP_S
        if not (sizes := database.execute("SELECT tenant, bytes FROM sizes WHERE bytes > 0").fetchall()):
            return IDLE_S
        try:
            keep_s = self._keep_s()
        except UnavailableError:  # nothing is deleted on a guess
            return _SWEEP_S
        deleted = sum(
            _delete_some(database, tenant, math.inf if size > MAX_BYTES else now - (keep_s.get(tenant) or 0))
            for tenant, size in sizes
        )
        self._swept = 0 if deleted else now
        return 0 if deleted else _SWEEP_S


def _delete_some(database: sqlite3.Connection, tenant: str, before: float, id: str | None = None) -> int:
    """The oldest, up to a few megabytes."""
    condition = "tenant = :tenant AND time < :before" + (" AND id = :id" if id else "")
    query = f"SELECT number, length(line) FROM contents WHERE {condition} ORDER BY time LIMIT 1000"
    rows = database.execute(query, {"tenant": tenant, "before": before, "id": id}).fetchall()
    so_far = itertools.accumulate((size for _, size in rows), initial=0)
    chosen = [(number,) for (number, _), size in zip(rows, so_far, strict=False) if size < 16 * _PAGE_BYTES]
    database.executemany("DELETE FROM contents WHERE number = ?", chosen)
    return len(chosen)
