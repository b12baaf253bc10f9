"""A database with a thread that writes to it, so that no request waits for a disk, and a full one stops nothing."""

import asyncio
import contextlib
import sqlite3
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from substrate.core.errors import SetupError, SubstrateError, UnavailableError
from substrate.core.faults import error_for_fault, log, log_fault
from substrate.core.heap import anchor_this_thread
from substrate.core.threads import FairThreads
from substrate.store.database import damaged, open_database, open_for_reading

T = TypeVar("T")
Change = Callable[[sqlite3.Connection], T]

IDLE_S = 3600.0  # records grow old on an idle server too
MAX_WAITING = 50_000  # about 40 MB of traces
_GATHER_S = 0.05  # changes that nobody waits for share a commit for so long; it is also what a killed process can lose
_RETRY_S = 1.0
_MAX_COMMIT = 2000


@dataclass(frozen=True)
class Schema:
    what: str  # it holds, in the plural
    migrations: Sequence[str]
    durable: bool = False  # a commit outlives a power cut
    scrubbed: bool = False  # what is deleted leaves the write-ahead log too, at once


class PendingCount:
    """How many records of one kind wait for the disk, and how many will never reach it. Any thread may count."""

    def __init__(self) -> None:
        self.waiting = self.lost = 0
        self._lock = threading.Lock()

    def note_added(self) -> None:
        """It will end as stored or as lost."""
        with self._lock:
            self.waiting += 1

    def note_ended(self, was_stored: bool, count: int = 1) -> None:
        with self._lock:
            self.waiting -= count
            self.lost += 0 if was_stored else count

    def note_lost(self, count: int) -> None:
        """They had been stored."""
        with self._lock:
            self.lost += count


_Listener = Future[Any] | PendingCount | None  # hears how a change has ended


class Store:
    def __init__(
        self, path: Path, schema: Schema, tidy: Change[float], note_commit: Callable[[], None] = lambda: None
    ) -> None:
        """`tidy` is part of each commit, and returns the seconds after which it wants another.

        `note_commit` is called on the writing thread, before anyone else hears of the commit.
        """
        self.path, self._schema, self._tidy, self._note_commit = path, schema, tidy, note_commit
        self.commits = self.failures = 0
        self.pending: dict[str, PendingCount] = defaultdict(PendingCount)  # by the kind of record
        self._waiting: deque[tuple[Change[Any], _Listener]] = deque()
        self._queued = self._ended = 0  # the queue's own length is too low while a failure is sorting it
        self._changed, self._awaited = threading.Event(), threading.Event()
        self._database: sqlite3.Connection | None = None
        self._failing = self._closing = False
        self._tidy_in_s, self._failure_at_start = 0.0, ""
        try:
            self._commit()  # here, so that an unusable file stops the start
        except (sqlite3.OperationalError, OSError) as error:
            self._failure_at_start = str(error)
            self._fail(error)
        except sqlite3.DatabaseError as error:
            raise damaged(path, error) from error
        self._readers = FairThreads(2, path.stem)  # its own, so that no prompt waits behind a report
        self._thread = threading.Thread(target=self._run, name=path.stem, daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return self._queued - self._ended

    def put(self, change: Change[object], pending: PendingCount | None = None) -> bool:
        """It waits in memory for as long as the disk fails. False if too many do, and then it is lost."""
        if pending:
            pending.note_added()
        if has_room := self.waiting < MAX_WAITING:
            self._queue(change, pending)
        elif pending:
            pending.note_ended(was_stored=False)
        return has_room

    def submit(self, change: Change[T]) -> Future[T]:
        """It is tried once. If the future fails, nothing has changed or will."""
        stored: Future[T] = Future()
        stored.set_running_or_notify_cancel()  # a caller that hangs up does not take its change back
        self._queue(change, stored)
        self._awaited.set()
        return stored

    async def apply(self, change: Change[T]) -> T:
        return await asyncio.wrap_future(self.submit(change))

    async def read(self, query: Change[T]) -> T:
        return await self._readers.run(self.read_now, query)

    def read_now(self, query: Change[T]) -> T:
        try:
            with contextlib.closing(open_for_reading(self.path)) as database:
                database.execute("BEGIN")
                return query(database)
        except sqlite3.DatabaseError as error:
            raise UnavailableError(f"{self._schema.what} cannot be read just now: {error}") from error

    def load(self, query: Change[T]) -> T:
        """Reads what the server cannot start without."""
        try:
            return self.read_now(query)
        except UnavailableError as error:
            cause = self._failure_at_start or error.__cause__  # a file that could not be made only seems to be empty
            raise SetupError(f"cannot use {self.path}: {cause}; is its disk full or read-only?") from error

    def close(self) -> None:
        """Writes all that waits."""
        self._closing = True
        self._awaited.set()
        self._changed.set()
        self._thread.join()
        self._readers.close()

    def _queue(self, change: Change[Any], listener: _Listener) -> None:
        self._queued += 1
        self._waiting.append((change, listener))
        if not self._changed.is_set():  # which takes no lock
            self._changed.set()

    def _run(self) -> None:
        anchor_this_thread()
        while not self._closing:
            if not self._waiting:
                self._changed.wait(self._tidy_in_s)
            self._awaited.wait(_RETRY_S if self._failing else _GATHER_S)
            self._changed.clear()
            self._awaited.clear()
            self._try_to_commit()
        while self._waiting and self._try_to_commit():
            pass
        if self._waiting:
            log.error("%d changes to %s could not be stored, and are lost", len(self._waiting), self.path)
        if self._database:
            self._database.close()

    def _try_to_commit(self) -> bool:
        try:
            self._commit()
        except Exception as error:
            self._fail(error)
            return False
        return True

    def _commit(self) -> None:
        changes = [self._waiting[i] for i in range(min(len(self._waiting), _MAX_COMMIT))]
        database = self._database = self._database or self._open()
        before = database.total_changes
        with database:
            database.execute("BEGIN IMMEDIATE")
            results = self._attempt_together(database, changes) or [self._attempt(database, x) for x, _ in changes]
            self._tidy_in_s = self._tidy(database)
        self.commits += 1
        self._note_commit()
        if self._failing and database.total_changes > before:
            log.info("%s are being stored again", self._schema.what)
            self._failing = False
        if self._schema.scrubbed:
            with contextlib.suppress(sqlite3.DatabaseError):  # the next commit tries again
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        for (_, listener), result in zip(changes, results, strict=True):
            self._waiting.popleft()
            self._ended += 1
            if isinstance(listener, PendingCount):
                listener.note_ended(was_stored=not isinstance(result, SubstrateError))
            elif listener:
                (listener.set_exception if isinstance(result, SubstrateError) else listener.set_result)(result)

    def _open(self) -> sqlite3.Connection:
        database = open_database(self.path, self._schema.migrations)
        database.execute("PRAGMA temp_store = MEMORY")
        if self._schema.durable:
            database.execute("PRAGMA synchronous = FULL")
        return database

    def _attempt_together(
        self, database: sqlite3.Connection, changes: Sequence[tuple[Change[Any], _Listener]]
    ) -> list[Any] | None:
        """A savepoint costs as much as a trace's row. What was put may be tried twice, so all of it can share one."""
        if any(isinstance(listener, Future) for _, listener in changes):
            return None
        database.execute("SAVEPOINT changes")
        try:
            return [change(database) for change, _ in changes]
        except Exception as fault:
            if type(fault) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                raise
            database.execute("ROLLBACK TO changes")
            return None

    def _attempt(self, database: sqlite3.Connection, change: Change[T]) -> T | SubstrateError:
        """A change that is itself at fault is left out, or it would hold up all that come after it."""
        database.execute("SAVEPOINT change")
        try:
            result: T | SubstrateError = change(database)
        except Exception as fault:
            if type(fault) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                raise
            database.execute("ROLLBACK TO change")
            result = error_for_fault(f"a change to the {self._schema.what} failed", fault)
        database.execute("RELEASE change")
        return result

    def _fail(self, error: Exception) -> None:
        """What was put goes on waiting, and what was submitted is refused."""
        message = f"{self._schema.what} cannot be stored"
        if not self._failing and isinstance(error, sqlite3.Error | OSError | SetupError):
            log.error("%s in %s: %s", message, self.path, error)
        elif not self._failing:
            log_fault(message, error)
        self._failing, self._tidy_in_s = True, 0.0  # what `tidy` did is undone too
        self.failures += 1
        entries = [self._waiting.popleft() for _ in range(len(self._waiting))]  # others may be appending
        self._waiting.extendleft(entry for entry in reversed(entries) if not isinstance(entry[1], Future))
        cause = error if isinstance(error, sqlite3.Error) else "the server's log says why"  # which names no path
        for _, listener in entries:
            if isinstance(listener, Future):
                self._ended += 1
                listener.set_exception(UnavailableError(f"{message} just now: {cause}"))
