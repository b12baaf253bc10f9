"""Traces and reports from ClickHouse, with the answers that SQLite gives. Names enter a query only as digests."""

import asyncio
import dataclasses
import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from substrate.core.traces import Trace
from substrate.evaluation import report
from substrate.evaluation.blocks import CAUSES, NAMES, OUTCOMES, digest
from substrate.evaluation.spool import Body, to_trace
from substrate.evaluation.traces import Retention, Sample, Selection, no_such_after, with_suffix
from substrate.store.clickhouse import ClickHouse, among, text
from substrate.store.database import read_sql

NOT_VOID = "batch NOT IN (SELECT batch FROM void_batches)"
UNREACHABLE = OUTCOMES.index("unreachable")
_COUNTS, _PERCENTILES = read_sql(__package__, "clickhouse_counts"), read_sql(__package__, "clickhouse_percentiles")
_FINE = 2 * 10**9  # hundredths of a millisecond: five and a half hours
_NEVER_S = 2.0**32 - 1
_FIRST_OF_ID = f"ORDER BY outcome = {UNREACHABLE}, time, record LIMIT 1 BY id_hash, tenant"
_decoder = msgspec.msgpack.Decoder(Body)

_Found = tuple[int, Trace]  # a record's number, and its trace with the id that the caller gave


def hash_id(id: str) -> int:
    return xxhash.xxh3_64_intdigest(id.encode(errors="surrogatepass"))


def to_codes(ms: NDArray[np.float64]) -> NDArray[np.uint32]:
    """In order, and in 32 bits, which rank fastest: 0 for NaN, then hundredths, and past _FINE whole units."""
    hundredths = np.rint(ms * 100).clip(0)
    codes = np.minimum(hundredths, _FINE) + np.floor((hundredths - _FINE).clip(0) / 100) + 1
    return np.asarray(np.nan_to_num(codes.clip(0, 2**32 - 1)), np.uint32)


def _from_code(code: int) -> float | None:
    return (min(code - 1, _FINE) + max(code - 1 - _FINE, 0) * 100) / 100 if code else None


def decode_body(in_hex: str) -> Body:
    return _decoder.decode(bytes.fromhex(in_hex))


def oldest_kept(retention: Retention) -> float:
    return max(time.time() - retention.age_s, 0.0)


class TraceReader:
    def __init__(self, clickhouse: ClickHouse, retention: Retention) -> None:
        self._clickhouse, self._retention = clickhouse, retention

    async def traces(self, selection: Selection, after: str | None, limit: int) -> list[Trace]:
        if selection.id is not None:
            return [_suffixed(*each) for each in await self._find(selection.id, selection)][:limit]
        if after is None:
            return await self._page(selection, "1", True, limit)
        if not (found := await self._find(after, Selection(tenant=selection.tenant))):
            raise no_such_after()
        record, last, _ = found[0]
        id = text(last.id)
        earlier = f"(time < {last.time!r} OR id < {id} OR (id = {id} AND record < {record}))"
        return await self._page(_within(selection, 0, math.nextafter(last.time, math.inf)), earlier, True, limit)

    async def sample(self, selection: Selection, sample: Sample) -> list[Trace]:
        period = Selection(since=selection.since, until=selection.until)
        period = _within(period, 0, sample.time) if sample.is_back else _within(period, sample.time, _NEVER_S)
        test = f"{among('model', map(digest, sample.models))} AND intHash64(record) % {sample.one_in:d} = 0"
        return (await self._page(period, test, sample.is_back, sample.limit))[:: -1 if sample.is_back else 1]

    async def report(self, selection: Selection, by: Sequence[str], period_s: float | None) -> list[report.Row]:
        names = [name for name in NAMES if name in by]
        groups = ["period"] * bool(period_s) + names
        parts = {
            "groups": "".join(f"{name}, " for name in groups),
            "columns": f"floor(time / {period_s!r}) AS period, " * bool(period_s) + "".join(f"{x}, " for x in names),
            "group_by": f"GROUP BY {', '.join(groups)}" * bool(groups),
            "tests": self._tests(selection),
            "per_outcome": 3 * 2 * len(CAUSES),
            "per_timing": 2 * len(CAUSES),
            "causes": len(CAUSES),
            "limit": report.MAX_ROWS + 1,
        }
        # One query for both would copy every value once more. A batch that arrives meanwhile may be in only one.
        counts, times = await asyncio.gather(
            *(self._clickhouse.rows(x.format(**parts)) for x in (_COUNTS, _PERCENTILES))
        )
        report.check_size(len(counts))
        ranked = {tuple(row[: len(groups)]): row[len(groups) :] for row in times}
        rows = [row + ranked.get(tuple(row[: len(groups)]), [[]] * 4) for row in counts if row[len(groups)]]
        digests = (row[groups.index(name)] for name in names for row in rows)
        known = await self._clickhouse.rows(f"SELECT digest, name FROM names WHERE {among('digest', digests)}")
        return await asyncio.to_thread(_report_rows, rows, groups, period_s, dict(map(tuple, known)))

    def _tests(self, selection: Selection) -> str:
        window = _within(selection, oldest_kept(self._retention), _NEVER_S)
        assert window.since is not None and window.until is not None
        values = {name: digest(x) for name in NAMES if (x := getattr(selection, name)) is not None}
        values |= {"outcome": OUTCOMES.index(selection.outcome)} if selection.outcome else {}
        values |= {"cause": CAUSES.index(selection.cause)} if selection.cause else {}
        values |= {name: int(x) for name in ("on_time", "fell_back") if (x := getattr(selection, name)) is not None}
        seconds = f"whole_s >= {int(window.since)} AND whole_s <= {int(window.until)}"
        tests = [f"time >= {window.since!r} AND time < {window.until!r}", *(f"{k} = {v}" for k, v in values.items())]
        return " AND ".join([*tests, NOT_VOID, f"row_id NOT IN (SELECT row_id FROM superseded WHERE {seconds})"])

    async def _page(self, selection: Selection, test: str, is_back: bool, limit: int) -> list[Trace]:
        """The page's times are found first, so that only its own bodies are read."""
        query = f"SELECT time FROM traces WHERE {self._tests(selection)} AND {test} ORDER BY time {'DESC' * is_back}"
        if not (times := [each for (each,) in await self._clickhouse.rows(f"{query} LIMIT {limit:d}")]):
            return []
        found = await self._read(selection, times, test, is_back, limit)
        return [_suffixed(*each) for each in await self._with_repeats(found)]

    async def _read(
        self, selection: Selection, times: Sequence[float], test: str, is_back: bool, limit: int
    ) -> list[_Found]:
        tests = self._tests(_within(selection, min(times), math.nextafter(max(times), math.inf)))
        order = ", ".join(f"{name} {'DESC' * is_back}" for name in ("time", "id", "record"))
        query = f"SELECT record, hex(body) FROM traces WHERE {among('time', times)} AND {tests} AND {test}"
        rows = await self._clickhouse.rows(f"{query} ORDER BY {order} LIMIT {limit:d}")
        found = await asyncio.to_thread(lambda: [(record, to_trace(decode_body(body))) for record, body in rows])
        return [(record, trace) for record, trace in found if selection.tenant in (None, trace.tenant)]

    async def _find(self, id: str, selection: Selection) -> list[tuple[int, Trace, bool]]:
        """Each tenant's trace that is shown with this id, newest first."""
        tests = [f"id_hash = {hash_id(id)}"]
        if suffixed := re.fullmatch("(.*)~([0-9a-f]{12})", id, re.DOTALL):
            tests.append(f"id_hash = {hash_id(suffixed[1])} AND bitShiftRight(record, 16) = {int(suffixed[2], 16)}")
        tenant = "1" if selection.tenant is None else f"tenant = {digest(selection.tenant)}"
        # Of several reports that stand in for one request, any may be the one that counts.
        query = f"""SELECT time, record FROM ids WHERE (({") OR (".join(tests)})) AND {tenant} AND {self._indexed()}
            {_FIRST_OF_ID.replace("LIMIT 1", "LIMIT 8")}"""
        if not (rows := await self._clickhouse.rows(query)):
            return []
        times, records = zip(*rows, strict=True)
        found = await self._with_repeats(await self._read(selection, times, among("record", records), True, len(rows)))
        return [each for each in found if _suffixed(*each).id == id]

    async def _with_repeats(self, found: Sequence[_Found]) -> list[tuple[int, Trace, bool]]:
        """Each with whether its tenant has used its id before."""
        test = among("id_hash", (hash_id(trace.id) for _, trace in found))
        query = f"SELECT id_hash, tenant, record FROM ids WHERE {test} AND {self._indexed()} {_FIRST_OF_ID}"
        first = {(id_hash, tenant): record for id_hash, tenant, record in await self._clickhouse.rows(query)}
        return [
            (record, x, x.outcome != "unreachable" and first.get((hash_id(x.id), digest(x.tenant)), record) != record)
            for record, x in found
        ]

    def _indexed(self) -> str:
        return f"time >= {oldest_kept(self._retention)!r} AND {NOT_VOID}"


def _within(selection: Selection, since: float, until: float) -> Selection:
    since, until = max(selection.since or 0, since), until if selection.until is None else min(selection.until, until)
    return dataclasses.replace(selection, since=float(min(since, _NEVER_S)), until=float(max(until, 0)))


def _suffixed(record: int, trace: Trace, is_repeat: bool) -> Trace:
    return dataclasses.replace(trace, id=with_suffix(trace.id, record.to_bytes(8))) if is_repeat else trace


def _report_rows(
    rows: Sequence[Sequence[Any]], groups: Sequence[str], period_s: float | None, names: Mapping[int, str]
) -> list[report.Row]:
    if not rows:
        return []
    *keys, ways, traces, busy_ms, latency, needed, budget, used = zip(*rows, strict=True)
    heads: dict[str, list[Any]] = {"period": [None] * len(rows)}
    for name, values in zip(groups, keys, strict=True):
        heads[name] = [float(x) * period_s if period_s and name == "period" else names.get(x) for x in values]
    places = np.repeat(np.arange(len(rows)), list(map(len, ways)))
    way, cause = np.divmod(np.concatenate(ways), len(CAUSES))

    def percentiles(values: Sequence[Sequence[int]], *percents: int) -> report.Percentiles:
        return {p: [_from_code(x[at]) if x else None for x in values] for at, p in enumerate(percents)}

    figures = report.counts_of(places, way, cause, np.concatenate(traces), np.array(busy_ms, float))
    figures |= report.times_of(
        percentiles(latency, 50, 90, 99), percentiles(needed, 99), percentiles(budget, 50), percentiles(used, 50, 99)
    )
    return report.sorted_rows(heads, figures)
