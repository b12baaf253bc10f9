"""Where the register's records are written: a file. Those who follow it keep what they need in memory."""

import asyncio
import sqlite3
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from substrate.core.faults import log
from substrate.store.database import damaged
from substrate.store.sharing import note_unsent
from substrate.store.store import Store

Records = Mapping[tuple[str, str], msgspec.Struct | None]  # by kind and name; None deletes one
Follower = Callable[[str, str, str | None], None]  # is told a record's kind, name and JSON


class RecordStore:
    """Records of any kind, by name. Each kind belongs to a follower, such as the register or the bridge."""

    name, keys = "register", "SELECT kind || ' ' || name FROM register ORDER BY kind = 'key', serial"

    def __init__(self, store: Store) -> None:
        self.store, self._changing = store, asyncio.Lock()
        self._followers: list[Follower] = []

    def follow(self, follower: Follower) -> None:
        """It is told of all that there is, and then of each change."""
        self._followers.append(follower)
        query = "SELECT kind, name, body FROM register ORDER BY serial"
        for kind, name, body in self.store.load(lambda database: database.execute(query).fetchall()):
            try:
                _offer(follower, kind, name, body)
            except (ValueError, msgspec.DecodeError) as error:
                raise damaged(self.store.path, f"the {kind} {name!r} cannot be read") from error

    def stored(self, kind: str, field: str) -> dict[str, Any]:
        """One field of each record, by its name, for any thread. It includes records that no follower could read."""
        query = "SELECT name, json_extract(body, ?) FROM register WHERE kind = ?"
        return dict(self.store.read_now(lambda database: database.execute(query, (f"$.{field}", kind)).fetchall()))

    async def change(self, decide: Callable[[], Records]) -> None:
        """`decide` runs when the followers are up to date, maybe more than once. They have the change on return."""

        await asyncio.shield(self._change(decide))  # a change is stored even if its caller hangs up

    async def _change(self, decide: Callable[[], Records]) -> None:
        def write(database: sqlite3.Connection) -> None:
            for kind, name, body in rows:
                put_record(database, kind, name, body)
                note_unsent(database, self.name, f"{kind} {name}")

        async with self._changing:
            rows = [(kind, name, encode_record(record)) for (kind, name), record in decide().items()]
            await self.store.apply(write)
            for row in rows:
                self._tell(*row)

    def _tell(self, kind: str, name: str, body: str | None) -> None:
        for follower in self._followers:
            _offer(follower, kind, name, body)


def encode_record(record: msgspec.Struct | None) -> str | None:
    return msgspec.json.encode(record).decode() if record else None


def put_record(database: sqlite3.Connection, kind: str, name: str, body: str | None, stamp: int = 0) -> None:
    put = "REPLACE INTO register VALUES (?, ?, ?, (SELECT coalesce(max(serial), 0) + 1 FROM register), ?)"
    database.execute(put, (kind, name, body, stamp))


def _offer(follower: Follower, kind: str, name: str, body: str | None) -> None:
    """During an upgrade, one record that this release cannot take must not keep out those that come after it."""
    try:
        follower(kind, name, body)
    except msgspec.ValidationError:
        log.warning("the %s %r is from a newer Substrate, and is passed over", kind, name)
