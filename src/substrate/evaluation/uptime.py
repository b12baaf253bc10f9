"""The minutes in which each region answered a probe. Nothing is ever recorded as down: that is a minute with no record,
so a server that is dead, frozen or unplugged needs no witness."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from substrate.store.database import read_sql
from substrate.store.sharing import SHARING_1, note_unsent, set_cursor
from substrate.store.store import IDLE_S, Schema, Store

DAY_MINUTES = 1440
_SCHEMA = Schema("uptime records", [SHARING_1 + read_sql(__package__, "uptime_1")])
_OF_A_DAY = "SELECT * FROM days WHERE region = ? AND day = ?"

_Row = tuple[str, int, bytes]  # a region, a day and its minutes


class Uptime:
    """A day takes 180 bytes, so none is ever deleted, and all are in memory."""

    name, keys = "uptime", "SELECT json_array(region, day) FROM days"
    row_type: Any = _Row

    def __init__(self, data_dir: Path) -> None:
        self.days: dict[str, dict[int, int]] = defaultdict(dict)  # by region and day: a bit for each minute
        self.store = Store(data_dir / "uptime.sqlite", _SCHEMA, lambda _: IDLE_S)
        self._pending = self.store.pending[self.name]
        # In a large Grid one node tells of each minute. The others do so a minute later, and only if it has not.
        self.speaks_first: Callable[[], bool] = lambda: True
        self._untold: tuple[str, int, int] | None = None  # a region, a day and a minute of it
        self._remember(self.store.load(lambda database: database.execute("SELECT * FROM days").fetchall()))

    def note_up(self, region: str, minute: int) -> None:
        """`minute` counts from 1970."""

        def write(database: sqlite3.Connection) -> None:
            _join(database, *row)
            for each in days:
                note_unsent(database, self.name, json.dumps(each))

        (day, bit), days = divmod(minute, DAY_MINUTES), [self._untold[:2]] if self._untold else []
        self._untold = None if self.speaks_first() or self.days[region].get(day, 0) >> bit & 1 else (region, day, bit)
        days += [(region, day)] * self.speaks_first()
        self._remember([row := (region, day, (1 << bit).to_bytes(DAY_MINUTES // 8, "little"))])
        self.store.put(write, self._pending)

    def rows(self, database: sqlite3.Connection, keys: Sequence[str]) -> list[_Row]:
        return [tuple(row) for key in keys for row in database.execute(_OF_A_DAY, json.loads(key))]

    async def merge(self, rows: Sequence[_Row], cursor: int) -> None:
        def write(database: sqlite3.Connection) -> None:
            for row in rows:
                _join(database, *row)
            set_cursor(database, self.name, cursor)

        self._remember(rows)
        if (untold := self._untold) and any(
            x[:2] == untold[:2] and x[2][untold[2] // 8] >> untold[2] % 8 & 1 for x in rows
        ):
            self._untold = None
        await self.store.apply(write)

    def close(self) -> None:
        self.store.close()

    def _remember(self, rows: Sequence[_Row]) -> None:
        for region, day, minutes in rows:
            self.days[region][day] = self.days[region].get(day, 0) | int.from_bytes(minutes, "little")


def _join(database: sqlite3.Connection, region: str, day: int, minutes: bytes) -> None:
    for *_, known in database.execute(_OF_A_DAY, (region, day)).fetchall():
        minutes = bytes(ours | theirs for ours, theirs in zip(known, minutes, strict=True))
    database.execute("REPLACE INTO days VALUES (?, ?, ?)", (region, day, minutes))
