"""Takes each trace to the store, the metrics and the collector, and answers questions about them off the event loop."""

import asyncio
import contextlib
import functools
import os
import secrets
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from substrate.core.errors import UnavailableError
from substrate.core.traces import Fallback, Trace
from substrate.evaluation.metrics import Metrics
from substrate.evaluation.report import Row, report
from substrate.evaluation.traces import Retention, Selection, add_fallback, add_trace, read_traces
from substrate.evaluation.writer import Writer
from substrate.store.database import open_for_reading

T = TypeVar("T")


class Evaluation:
    def __init__(self, data_dir: Path, retention: Retention, node: str) -> None:
        self.metrics = Metrics()
        self._path = data_dir / "traces.sqlite"
        self._spans = None
        if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            from substrate.evaluation.spans import Spans  # its libraries cost memory

            self._spans = Spans(node)
        self._writer = Writer(self._path, retention, self.metrics)
        self._readers = ThreadPoolExecutor(2, "trace-reader")  # their own, so that no prompt waits behind a report

    def record(self, trace: Trace, traceparent: str | None) -> None:
        self._writer.put(functools.partial(add_trace, record=secrets.token_bytes(16), trace=trace))
        self.metrics.count(trace)
        if self._spans:
            self._spans.send(trace, traceparent)

    async def add_fallbacks(self, tenant: str, fallbacks: Sequence[Fallback]) -> None:
        def add_all(database: sqlite3.Connection) -> None:
            for fallback in fallbacks:
                add_fallback(database, secrets.token_bytes(16), tenant, fallback)

        stored: Future[None] = Future()
        stored.set_running_or_notify_cancel()  # a caller that hangs up does not take its report back
        self._writer.put(add_all, stored)
        await asyncio.wrap_future(stored)
        self.metrics.fallback_reports.inc(len(fallbacks))

    async def traces(self, selection: Selection, after: str | None, limit: int) -> list[Trace]:
        return await self._read(lambda database: read_traces(database, selection, after, limit))

    async def report(self, selection: Selection, by: Sequence[str], period_s: float | None) -> list[Row]:
        return await self._read(lambda database: report(database, selection, by, period_s))

    async def close(self) -> None:
        await asyncio.sleep(0)  # the last calls' traces are on their way
        self._writer.close()
        self._readers.shutdown(cancel_futures=True)
        if self._spans:
            self._spans.close()

    async def _read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        def read() -> T:
            try:
                with contextlib.closing(open_for_reading(self._path)) as database:
                    return query(database)
            except sqlite3.DatabaseError as error:
                raise UnavailableError(f"traces cannot be read just now: {error}") from error

        return await asyncio.get_running_loop().run_in_executor(self._readers, read)
