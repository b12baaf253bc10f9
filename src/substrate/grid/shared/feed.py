"""Keeps one table the same on every node: it sends the rows that were written here, and merges the others'."""

import asyncio
import functools
import itertools
import secrets
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from substrate.grid.shared.stream import Message, Stream
from substrate.store.sharing import SharedTable, forget_unsent, join_stream, oldest_unsent

_EVERY_S = 0.6  # a round costs about as much as two requests, however few rows it has
_ROWS = 1000
_MAX_BYTES = 900_000  # NATS takes a megabyte
COMPACT_S = 3600.0


Row = TypeVar("Row")


class _Batch(msgspec.Struct, Generic[Row]):
    """One message. It has room beside the rows, for what a later release adds to those that are tuples."""

    rows: list[Row]


class Feed:
    """A table that `compacts` has rows that change many times. Each hour, their last states replace all the others."""

    def __init__(self, table: SharedTable, stream: Stream, compacts: bool) -> None:
        self._has_unsent, self._has_joined = False, False
        self._table, self._store, self.stream, self._compacts = table, table.store, stream, compacts
        self._decoder = msgspec.msgpack.Decoder(_Batch[table.row_type])  # type: ignore[name-defined]
        self._run, self._commits, self._sending = secrets.token_hex(8), -1, asyncio.Lock()
        self._round, self._round_began, self._sent = 0, time.monotonic(), set[Any]()

    @property
    def is_behind(self) -> bool:
        return self._has_unsent or not self._has_joined

    async def keep_reading(self) -> None:
        await self.stream.persist(self._follow)

    async def keep_sending(self) -> None:
        await self.stream.persist(self._send_changes)

    async def flush(self) -> None:
        await self._store.apply(lambda _: None)  # what waits for the disk
        await self._send()

    async def _follow(self) -> None:
        table, (id, last) = self._table, await self.stream.open()
        cursor = await self._store.apply(lambda database: join_stream(database, table.name, id, last, table.keys))
        self._has_joined = True
        await self.stream.follow(cursor, self._merge)

    async def _merge(self, messages: list[Message], cursor: int) -> None:
        theirs = [data for topic, data in messages if not topic.startswith(self._run)]
        rows = []
        for index, data in enumerate(theirs, 1):
            rows += self._decoder.decode(zlib.decompress(data)).rows
            if len(rows) >= _ROWS or index == len(theirs):
                await self._table.merge(rows, cursor if index == len(theirs) else 0)
                rows = []

    async def _send_changes(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            if (commits := self._store.commits) != self._commits:
                await self._send()
                self._commits = commits
            if self._sent and time.monotonic() - self._round_began > COMPACT_S:
                await self._compact()

    async def _send(self) -> None:
        async with self._sending:
            while True:
                unsent = await self._store.read(lambda database: oldest_unsent(database, self._table.name, _ROWS))
                if unsent:
                    self._has_unsent, keys = True, list(unsent.values())
                    self._sent.update(keys if self._compacts else ())
                    await self._publish(f"{self._run}.{self._round}", keys)
                    await self._store.apply(functools.partial(forget_unsent, serials=list(unsent)))
                if len(unsent) < _ROWS:
                    self._has_unsent = False
                    return

    async def _compact(self) -> None:
        async with self._sending:
            keys = iter(self._sent)
            while some := list(itertools.islice(keys, _ROWS)):
                await self._publish(f"{self._run}.whole", some)
            await self.stream.purge(f"{self._run}.{self._round}")
            self._round, self._round_began, self._sent = self._round + 1, time.monotonic(), set()

    async def _publish(self, topic: str, keys: Sequence[Any]) -> None:
        def read(database: sqlite3.Connection) -> list[bytes]:
            return list(_packed(self._table.rows(database, keys)))

        for data in await self._store.read(read):
            await self.stream.publish(topic, data)


def _packed(rows: list[Any]) -> Iterator[bytes]:
    if len(data := zlib.compress(msgspec.msgpack.encode(_Batch(rows)), 1)) <= _MAX_BYTES or len(rows) == 1:
        yield data
    else:
        yield from _packed(rows[: len(rows) // 2])
        yield from _packed(rows[len(rows) // 2 :])
