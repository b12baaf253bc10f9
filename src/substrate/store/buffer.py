"""Rows that change too often for each change to be stored. A row's changes are joined in memory until a flush."""

import functools
import itertools
import sqlite3
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

from substrate.core.errors import SubstrateError
from substrate.store.store import MAX_WAITING, PendingCount, Store

Row = TypeVar("Row")

_AT_ONCE = 1000  # rows, so that neither a commit nor its failure takes long


class Buffer(Generic[Row]):
    """It belongs to the event loop. While the disk fails, its rows wait."""

    def __init__(
        self,
        store: Store,
        pending: PendingCount,
        join: Callable[[Row, Row], Row],
        write: Callable[[sqlite3.Connection, Row], None],
    ) -> None:
        self._store, self._pending, self._join, self._write = store, pending, join, write
        self._rows: dict[Hashable, tuple[Row, int]] = {}  # each with the number of changes that are joined in it

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, key: Hashable, row: Row) -> None:
        self._pending.note_added()
        if key in self._rows or len(self._rows) < MAX_WAITING:
            self._keep(key, row, 1)
        else:
            self._pending.note_ended(was_stored=False)

    async def flush(self) -> None:
        for _ in range(0, len(self._rows), _AT_ONCE):
            some = {key: self._rows.pop(key) for key in list(itertools.islice(self._rows, _AT_ONCE))}
            try:
                await self._store.apply(functools.partial(self._write_all, rows=some))
            except SubstrateError:  # the store has logged why
                for key, (row, changes) in some.items():
                    self._keep(key, row, changes)
                return
            self._pending.note_ended(was_stored=True, count=sum(changes for _, changes in some.values()))

    def _keep(self, key: Hashable, row: Row, changes: int) -> None:
        held = self._rows.get(key)
        self._rows[key] = (self._join(held[0], row), held[1] + changes) if held else (row, changes)

    def _write_all(self, database: sqlite3.Connection, rows: Mapping[Hashable, tuple[Row, int]]) -> None:
        for row, _ in rows.values():
            self._write(database, row)
