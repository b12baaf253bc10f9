"""The results that wait for their destinations, on the disk. One that is delivered is overwritten."""

import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from substrate.bridge.routes import Route
from substrate.store.database import read_sql
from substrate.store.store import IDLE_S, Schema, Store

MAX_DELAY_S = 60.0  # between two tries of a result that was refused
_SCHEMA = Schema("results for the bridge", [read_sql(__package__, "outbox_1")], scrubbed=True)
_TALLIES = """SELECT *, (SELECT time FROM results WHERE route = tallies.route ORDER BY number LIMIT 1),
    EXISTS (SELECT 1 FROM turns WHERE route = tallies.route AND due > 0) FROM tallies"""


@dataclass(frozen=True, slots=True)
class Delivery:
    number: int
    id: str
    body: bytes


@dataclass(frozen=True, slots=True)
class Refused:
    """A result that its destination did not take, without its content."""

    id: str
    time: float
    tries: int
    bytes: int
    request_id: str
    tenant: str
    model: str | None


@dataclass(frozen=True, slots=True)
class Tally:
    backlog: int = 0
    bytes: int = 0
    delivered: int = 0
    dropped: int = 0
    oldest: float | None = None
    has_refused: bool = False


class Outbox:
    def __init__(self, path: Path, is_declared: Callable[[str], bool]) -> None:
        """`is_declared` is asked with a route's id, on another thread."""
        self._tallies: dict[str, Tally] = {}
        self._uncommitted: dict[str, Tally] = {}
        self._is_declared = is_declared
        self.store = Store(path, _SCHEMA, self._tidy, self._note_commit)

    def tally(self, route: Route) -> Tally:
        return self._tallies.get(route.id) or Tally()

    def add(self, routes: Sequence[Route], id: str, make_body: Callable[[], bytes]) -> Future[list[bool]]:
        """Tells for each route whether it had room."""

        def write(database: sqlite3.Connection) -> list[bool]:
            body = make_body()
            return [_add(database, route, id, body) for route in routes]

        return self.store.submit(write)

    async def next(self, route: Route, count: int) -> tuple[list[Delivery], float | None]:
        """Those that are due, the oldest first; or else the seconds until one is."""

        def read(database: sqlite3.Connection) -> tuple[list[Delivery], float | None]:
            query = "SELECT number, due - ? FROM turns WHERE route = ? ORDER BY due, number LIMIT ?"
            waits = dict(database.execute(query, (time.time(), route.id, count)).fetchall())
            due = [number for number, wait_s in waits.items() if not 0 < wait_s <= MAX_DELAY_S]  # or the clock was set
            query = "SELECT number, id, body FROM results WHERE number = ?"
            deliveries = [Delivery(*row) for number in due for row in database.execute(query, (number,))]
            return deliveries, min(waits.values(), default=None)

        return await self.store.read(read)

    async def settle(self, route: Route, delivered: Sequence[Delivery], refused: Sequence[Delivery]) -> None:
        """One that is refused steps aside for a while, in case the fault is its own."""

        def write(database: sqlite3.Connection) -> None:
            gone = database.executemany("DELETE FROM results WHERE number = ?", [(x.number,) for x in delivered])
            database.execute("UPDATE tallies SET delivered = delivered + ? WHERE route = ?", (gone.rowcount, route.id))
            delay = (
                "UPDATE turns SET due = ? + min(1 << min(refusals, 30), ?), refusals = refusals + 1 WHERE number = ?"
            )
            database.executemany(delay, [(time.time(), MAX_DELAY_S, each.number) for each in refused])

        await self.store.apply(write)

    async def refused(self, route: Route, count: int) -> list[Refused]:
        """The oldest."""
        names = ", ".join(f"json_extract(CAST(body AS TEXT), '$.data.{x}')" for x in ("request_id", "tenant", "model"))
        some = "SELECT number, refusals FROM turns WHERE route = ? AND due > 0 ORDER BY number LIMIT ?"
        query = f"SELECT id, time, refusals, length(body), {names} FROM ({some}) JOIN results USING (number)"
        return await self.store.read(lambda x: [Refused(*row) for row in x.execute(query, (route.id, count))])

    async def discard(self, route: Route, id: str | None) -> None:
        """One that was refused, or all of those. They count as dropped."""

        def write(database: sqlite3.Connection) -> None:
            refused = "SELECT number FROM turns WHERE route = ? AND due > 0"
            delete = f"DELETE FROM results WHERE number IN ({refused}) AND id = coalesce(?, id)"
            count = database.execute(delete, (route.id, id)).rowcount
            database.execute("UPDATE tallies SET dropped = dropped + ? WHERE route = ?", (count, route.id))

        await self.store.apply(write)

    def sweep(self) -> None:
        """Begins to erase the backlogs of routes that are gone."""
        self.store.put(lambda _: None)

    def close(self) -> None:
        self.store.close()

    def _note_commit(self) -> None:
        self._tallies = self._uncommitted

    def _tidy(self, database: sqlite3.Connection) -> float:
        self._uncommitted = {route: Tally(*figures) for route, *figures in database.execute(_TALLIES)}
        for route, tally in self._uncommitted.items():
            if not self._is_declared(route):
                count = 1 + min(2**24 * tally.backlog // (tally.bytes + 1), 2000)  # so that no write waits long
                some = "SELECT number FROM results WHERE route = ? LIMIT ?"
                database.execute(f"DELETE FROM results WHERE number IN ({some})", (route, count))
                database.execute("DELETE FROM tallies WHERE route = ? AND backlog = 0", (route,))
                return 0
        return IDLE_S


def _add(database: sqlite3.Connection, route: Route, id: str, body: bytes) -> bool:
    database.execute("INSERT OR IGNORE INTO tallies (route) VALUES (?)", (route.id,))
    (held,) = database.execute("SELECT bytes FROM tallies WHERE route = ?", (route.id,)).fetchone()
    if held + len(body) > route.outbox_bytes:
        database.execute("UPDATE tallies SET dropped = dropped + 1 WHERE route = ?", (route.id,))
        return False
    database.execute("INSERT INTO results VALUES (NULL, ?, ?, ?, ?)", (route.id, id, time.time(), body))
    return True
