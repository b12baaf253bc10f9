"""Takes each trace to the store, the metrics and the collector, and answers questions about them off the event loop."""

import asyncio
import functools
import os
import random
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from substrate.core.threads import TenantSemaphore
from substrate.core.traces import Fallback, Trace
from substrate.evaluation.blocks import pack_one
from substrate.evaluation.metrics import Metrics
from substrate.evaluation.report import Row, report
from substrate.evaluation.traces import (
    MIGRATIONS,
    Retention,
    Sample,
    Selection,
    add_fallback,
    add_trace,
    find_record,
    merge_trace,
    prune,
    read_sample,
    read_traces,
)
from substrate.store.sharing import set_cursor
from substrate.store.store import IDLE_S, Schema, Store


class SharedTraces:
    """The table as a Grid's nodes exchange it."""

    name, keys = "traces", "SELECT record FROM traces ORDER BY number"
    row_type: Any = tuple[bytes, Trace]

    def __init__(self, store: Store) -> None:
        self.store = store

    def rows(self, database: sqlite3.Connection, keys: Sequence[bytes]) -> list[Any]:
        return [found for record in keys if (found := find_record(database, record))]

    async def merge(self, rows: Sequence[tuple[bytes, Trace]], cursor: int) -> None:
        def write(database: sqlite3.Connection) -> None:
            for record, trace in rows:
                merge_trace(database, record, trace)
            set_cursor(database, self.name, cursor)

        await self.store.apply(write)


class Evaluation:
    def __init__(self, data_dir: Path, retention: Retention, node: str) -> None:
        self.metrics, self._random = Metrics(), random.Random()  # a record's name must be unique, but is no secret
        self.retention, self._reporting, self._spans = retention, TenantSemaphore(1), None
        if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            from substrate.evaluation.spans import Spans  # its libraries cost memory

            self._spans = Spans(node)
        self.store = Store(data_dir / "traces.sqlite", Schema("traces", MIGRATIONS), self._tidy)
        self.shared, self._pending = SharedTraces(self.store), self.store.pending["traces"]

    def record(self, trace: Trace, traceparent: str | None) -> None:
        self.store.put(functools.partial(add_trace, record=self._random.randbytes(16), trace=trace), self._pending)
        self.metrics.count(trace)
        if self._spans:
            self._spans.send(trace, traceparent)

    async def add_fallbacks(self, tenant: str, fallbacks: Sequence[Fallback]) -> None:
        def add_all(database: sqlite3.Connection) -> None:
            for fallback in fallbacks:
                add_fallback(database, self._random.randbytes(16), tenant, fallback)

        await self._reporting.run(lambda: self.store.submit(add_all))
        self.metrics.fallback_reports.inc(len(fallbacks))

    async def traces(self, selection: Selection, after: str | None, limit: int) -> list[Trace]:
        return await self.store.read(lambda database: read_traces(database, selection, after, limit))

    async def sample(self, selection: Selection, sample: Sample) -> list[Trace]:
        return await self.store.read(lambda database: read_sample(database, selection, sample))

    async def report(self, selection: Selection, by: Sequence[str], period_s: float | None) -> list[Row]:
        return await self.store.read(lambda database: report(database, selection, by, period_s))

    async def close(self) -> None:
        await asyncio.sleep(0)  # the last calls' traces are on their way
        self.store.close()
        if self._spans:
            self._spans.close()

    def _tidy(self, database: sqlite3.Connection) -> float:
        return 0 if prune(database, self.retention, time.time()) | pack_one(database) else IDLE_S
