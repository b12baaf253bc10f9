"""Takes each trace to the store, the metrics and the collector, and answers questions about them off the event loop."""

import asyncio
import functools
import os
import random
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from substrate.core.threads import TenantSemaphore
from substrate.core.traces import Fallback, Trace
from substrate.evaluation.blocks import pack_one
from substrate.evaluation.metrics import Metrics
from substrate.evaluation.report import Row, report
from substrate.evaluation.spool import Spool, prune_spool, unspool, write_spool
from substrate.evaluation.trace_reader import TraceReader
from substrate.evaluation.trace_writer import TraceWriter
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
    stand_in,
)
from substrate.store.clickhouse import Address, ClickHouse
from substrate.store.sharing import set_cursor
from substrate.store.shipping import Missing, Sender, Shipper
from substrate.store.store import IDLE_S, PendingCount, Schema, Store

_RATE_SPAN_S = 30


class SharedTraces:
    """The table as a Grid's nodes exchange it."""

    name, keys = "traces", "SELECT record FROM traces ORDER BY number"
    row_type: Any = tuple[bytes, Trace]

    def __init__(self, store: Store) -> None:
        self.store = store
        self._copied = Counter[float]()  # by the span of their own times, so that catching up is no high rate

    @property
    def copied_per_s(self) -> float:
        now = time.time() // _RATE_SPAN_S
        return max(self._copied[now - 1], self._copied[now]) / _RATE_SPAN_S

    def rows(self, database: sqlite3.Connection, keys: Sequence[bytes]) -> list[Any]:
        return [found for record in keys if (found := find_record(database, record))]

    async def merge(self, rows: Sequence[tuple[bytes, Trace]], cursor: int) -> None:
        def write(database: sqlite3.Connection) -> None:
            for record, trace in rows:
                merge_trace(database, record, trace)
            set_cursor(database, self.name, cursor)

        await self.store.apply(write)
        self._copied.update(trace.time // _RATE_SPAN_S for _, trace in rows)
        self._copied = Counter({span: n for span, n in self._copied.items() if span >= time.time() // _RATE_SPAN_S - 1})


class _OnDisk:
    """Traces that stay in the node's own file."""

    def __init__(self, store: Store) -> None:
        self._store, self._pending = store, store.pending["traces"]

    def add(self, record: bytes, trace: Trace) -> None:
        self._store.put(functools.partial(add_trace, record=record, trace=trace), self._pending)

    def add_fallbacks(self, database: sqlite3.Connection, tenant: str, fallbacks: Sequence[Fallback]) -> None:
        for fallback in fallbacks:
            add_fallback(database, os.urandom(16), tenant, fallback)

    async def traces(self, selection: Selection, after: str | None, limit: int) -> list[Trace]:
        return await self._store.read(lambda database: read_traces(database, selection, after, limit))

    async def sample(self, selection: Selection, sample: Sample) -> list[Trace]:
        return await self._store.read(lambda database: read_sample(database, selection, sample))

    async def report(self, selection: Selection, by: Sequence[str], period_s: float | None) -> list[Row]:
        return await self._store.read(lambda database: report(database, selection, by, period_s))

    async def close(self) -> None:
        pass


class _InTraceStore(TraceReader):
    """Traces that only pass through that file."""

    def __init__(self, store: Store, retention: Retention, shipper: Shipper) -> None:
        super().__init__(shipper.clickhouse, retention)
        self._spool, self._shipper = Spool(store), shipper
        shipper.tables.append(TraceWriter(shipper.clickhouse, store, self._spool, retention))

    def add(self, record: bytes, trace: Trace) -> None:
        self._spool.add(record, trace)
        self._shipper.note_record()

    def add_fallbacks(self, database: sqlite3.Connection, tenant: str, fallbacks: Sequence[Fallback]) -> None:
        write_spool(database, [(os.urandom(16), stand_in(tenant, fallback)) for fallback in fallbacks])
        self._shipper.note_record()

    async def close(self) -> None:
        await self._spool.close()
        await self._clickhouse.close()


class Evaluation:
    def __init__(self, data_dir: Path, retention: Retention, node: str, trace_store: Address | None = None) -> None:
        self.metrics, self._random = Metrics(), random.Random()  # a record's name must be unique, but is no secret
        self.retention, self._reporting, self._spans = retention, TenantSemaphore(1), None
        if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            from substrate.evaluation.spans import Spans  # its libraries cost memory

            self._spans = Spans(node)
        self._has_trace_store, self._pending = bool(trace_store), PendingCount()
        self.store = Store(data_dir / "traces.sqlite", Schema("traces", MIGRATIONS), self._tidy)
        self.store.pending["traces"] = self._pending
        self.shared = SharedTraces(self.store)
        self.shipper = shipper = Shipper(ClickHouse(trace_store), node) if trace_store else None
        self.senders: Callable[[], Iterable[Sender]] = lambda: [Sender(node, True, bool(shipper))]  # or a Grid's
        self._kept = _InTraceStore(self.store, retention, shipper) if shipper else _OnDisk(self.store)
        if shipper:
            watch = self.metrics.watch
            watch("trace_store_up", "Whether the trace store took this node's last round.", lambda: shipper.is_up)
            watch("trace_store_unsent_seconds", "For how long records have waited for it.", lambda: shipper.unsent_s)

    def record(self, trace: Trace, traceparent: str | None) -> None:
        self._kept.add(self._random.randbytes(16), trace)
        self.metrics.count(trace)
        if self._spans:
            self._spans.send(trace, traceparent)

    async def add_fallbacks(self, tenant: str, fallbacks: Sequence[Fallback]) -> None:
        add_all = functools.partial(self._kept.add_fallbacks, tenant=tenant, fallbacks=fallbacks)
        await self._reporting.run(lambda: self.store.submit(add_all))
        self.metrics.fallback_reports.inc(len(fallbacks))

    async def traces(self, selection: Selection, after: str | None, limit: int) -> list[Trace]:
        return await self._kept.traces(selection, after, limit)

    async def sample(self, selection: Selection, sample: Sample) -> list[Trace]:
        return await self._kept.sample(selection, sample)

    async def report(self, selection: Selection, by: Sequence[str], period_s: float | None) -> list[Row]:
        return await self._kept.report(selection, by, period_s)

    async def missing(self) -> list[Missing]:
        """The nodes whose traces and usage this one's answers may lack."""
        if self.shipper:
            return await self.shipper.missing(self.senders())
        message = "{} sends its records to a trace store, and the node that answers runs without --trace-store"
        return [
            Missing(x.name, "trace_store", None, message.format(x.name)) for x in self.senders() if x.has_trace_store
        ]

    async def close(self) -> None:
        await asyncio.sleep(0)  # the last calls' traces are on their way
        await self._kept.close()
        self.store.close()
        if self._spans:
            self._spans.close()

    def _tidy(self, database: sqlite3.Connection) -> float:
        has_more = prune(database, self.retention, time.time())
        if self._has_trace_store:
            has_more = has_more or prune_spool(database, self.retention, self._pending)
        else:
            has_more |= unspool(database) | pack_one(database)
        return 0 if has_more else IDLE_S
