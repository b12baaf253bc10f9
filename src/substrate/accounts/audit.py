"""The audit log: what admins and owners did, and who was turned away."""

import functools
import json
import secrets
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from substrate.core.errors import RequestError
from substrate.core.faults import log
from substrate.store.buffer import Buffer
from substrate.store.sharing import note_unsent, set_cursor
from substrate.store.store import IDLE_S, Store

DENIED = "denied"
_KEPT_DENIALS_S = 366 * 86_400  # actions are kept for good
_MAX_SOURCES = 100  # in a minute; anyone who can connect can be denied, and must not fill the disk by it


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    id: str = field(default_factory=lambda: f"audit_{secrets.token_hex(12)}")
    time: float = field(default_factory=time.time)
    action: str  # a method and a route, or DENIED
    status: int
    error: str | None = None
    key: str | None = None  # who did it
    tenant: str | None = None
    address: str | None = None
    target: str | None = None
    details: dict[str, Any] | None = None
    count: int = 1


class Audit:
    name, keys = "audit", "SELECT id FROM audit"
    row_type: Any = Entry

    def __init__(self, store: Store) -> None:
        self.store, self._pending, self._minute = store, store.pending[self.name], 0
        self._denials: dict[tuple[str | None, ...], Entry] = {}  # this minute's
        # Apart from the actions, so that while the disk is full, no flood of denials takes their room.
        self.unstored_denials = Buffer[Entry](store, self._pending, _with_higher_count, _write)

    def add(self, entry: Entry) -> None:
        if not self.store.put(functools.partial(_write, entry=entry), self._pending):
            log.error("an entry of the audit log is lost: %s by %s", entry.action, entry.key)

    def add_denial(self, entry: Entry) -> None:
        """Those alike within a minute are one entry, with a count."""
        if self._minute != (minute := int(entry.time // 60)):
            self._minute, self._denials = minute, {}
        if _source(entry) not in self._denials and len(self._denials) >= _MAX_SOURCES:
            entry = replace(entry, address=None, target=None)
        if earlier := self._denials.get(source := _source(entry)):
            entry = replace(earlier, count=earlier.count + 1)
        self._denials[source] = entry
        self.unstored_denials.add(entry.id, entry)

    async def read(self, since: float | None, until: float | None, after: str | None, limit: int) -> list[Entry]:
        """Newest first."""

        def read(database: sqlite3.Connection) -> list[Entry]:
            last = until if until is not None else float("inf"), ""
            if after and not (last := database.execute("SELECT time, id FROM audit WHERE id = ?", (after,)).fetchone()):
                raise RequestError("`after` names no entry", param="after")
            query = "SELECT * FROM audit WHERE time >= ? AND (time, id) < (?, ?) ORDER BY time DESC, id DESC LIMIT ?"
            rows = database.execute(query, (since or 0, *last, limit))
            return list(map(_to_entry, rows))

        return await self.store.read(read)

    def rows(self, database: sqlite3.Connection, keys: Sequence[str]) -> list[Entry]:
        return [_to_entry(row) for id in keys for row in database.execute("SELECT * FROM audit WHERE id = ?", (id,))]

    async def merge(self, rows: Sequence[Entry], cursor: int) -> None:
        def write(database: sqlite3.Connection) -> None:
            for entry in rows:
                _put(database, entry)
            set_cursor(database, self.name, cursor)

        await self.store.apply(write)


def _with_higher_count(one: Entry, other: Entry) -> Entry:
    return one if one.count > other.count else other


def _write(database: sqlite3.Connection, entry: Entry) -> None:
    _put(database, entry)
    note_unsent(database, Audit.name, entry.id)


def _put(database: sqlite3.Connection, entry: Entry) -> None:
    """Only its count ever changes, and that grows."""
    values = asdict(entry) | {"details": None if entry.details is None else json.dumps(entry.details)}
    insert = f"INSERT INTO audit VALUES ({', '.join(f':{name}' for name in values)})"
    database.execute(f"{insert} ON CONFLICT DO UPDATE SET count = max(count, excluded.count)", values)


def _to_entry(row: sqlite3.Row) -> Entry:
    return Entry(**dict(row) | {"details": row["details"] and json.loads(row["details"])})


def _source(entry: Entry) -> tuple[str | None, ...]:
    return entry.error, entry.key, entry.address, entry.target


def prune_denials(database: sqlite3.Connection) -> float:
    database.execute(f"DELETE FROM audit WHERE action = '{DENIED}' AND time < ?", (time.time() - _KEPT_DENIALS_S,))
    return IDLE_S
