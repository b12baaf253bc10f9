"""The thread that writes traces, so that no request waits for a disk, and a full one stops nothing."""

import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from substrate.core.errors import UnavailableError
from substrate.core.faults import log, log_fault
from substrate.evaluation.metrics import Metrics
from substrate.evaluation.traces import MIGRATIONS, Retention, prune
from substrate.store.database import open_database

Change = Callable[[sqlite3.Connection], None]

_GATHER_S = 0.05  # changes that come within this share a commit; it is also what a killed process can lose
_RETRY_S = 1.0
_IDLE_S = 3600.0  # traces grow old on an idle server too
_MAX_WAITING = 50_000  # about 30 MB
_MAX_COMMIT = 2000


class Writer:
    def __init__(self, path: Path, retention: Retention, metrics: Metrics) -> None:
        self._path, self._retention, self._metrics = path, retention, metrics
        self._waiting: deque[tuple[Change, Future[None] | None]] = deque()
        self._changed, self._closing = threading.Event(), threading.Event()
        self._database: sqlite3.Connection | None = None
        self._failing = False
        self._more_to_prune = False
        metrics.traces_waiting.set_function(self._waiting.__len__)
        self._write()  # here, so that an unusable file stops the start
        self._thread = threading.Thread(target=self._run, name="traces", daemon=True)
        self._thread.start()

    def put(self, change: Change, stored: Future[None] | None = None) -> None:
        """A change may be applied twice. One with `stored` is refused while the disk fails: its sender will retry."""
        if stored and self._failing:
            stored.set_exception(UnavailableError("traces cannot be stored just now"))
        elif len(self._waiting) < _MAX_WAITING or stored:
            self._waiting.append((change, stored))
            self._changed.set()
        else:
            self._metrics.traces_dropped.inc()

    def close(self) -> None:
        """Writes all that waits."""
        self._closing.set()
        self._changed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing.is_set():
            if not (self._waiting or self._failing or self._more_to_prune):
                self._changed.wait(_IDLE_S)
            self._closing.wait(_RETRY_S if self._failing else _GATHER_S)
            self._changed.clear()
            self._write_safely()
        while self._waiting and self._write_safely():
            pass
        if self._waiting:
            log.error("%d traces could not be stored, and are lost", len(self._waiting))
        if self._database:
            self._database.close()

    def _write_safely(self) -> bool:
        try:
            return self._write()
        except Exception as error:
            if not self._failing:
                log_fault("traces cannot be stored", error)
            self._fail()
            return False

    def _write(self) -> bool:
        changes = [self._waiting[i] for i in range(min(len(self._waiting), _MAX_COMMIT))]
        try:
            database = self._database = self._database or open_database(self._path, MIGRATIONS)
            with database:
                database.execute("BEGIN IMMEDIATE")
                for change, _ in changes:
                    change(database)
                self._more_to_prune = prune(database, self._retention, time.time())
        except (sqlite3.OperationalError, OSError) as error:
            if not self._failing:
                log.error("traces cannot be stored in %s: %s; they wait in memory", self._path, error)
            self._fail()
            return False
        if self._failing:
            log.info("traces are being stored again")
        self._failing = False
        for _, stored in changes:
            self._waiting.popleft()
            if stored and not stored.done():
                stored.set_result(None)
        return True

    def _fail(self) -> None:
        self._failing = True
        self._metrics.store_failures.inc()
        for _, stored in self._waiting.copy():
            if stored and not stored.done():
                stored.set_exception(UnavailableError("traces cannot be stored just now"))
