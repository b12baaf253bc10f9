"""Usage in the trace store. A node sends its own rows, and reads back what keys have spent at other nodes."""

import functools
import json
import math
import sqlite3
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from substrate.accounts.meter import (
    FIGURES,
    GROUPS,
    MAX_ROWS,
    Interval,
    Meter,
    checked,
    grouped_by,
    periods_of,
    this_hour,
)
from substrate.store.clickhouse import ClickHouse, text
from substrate.store.database import read_sql
from substrate.store.sharing import forget_unsent, join_stream, oldest_unsent

_BATCH = 10_000
_PLACE = "tenant", "model", "hour", "key", "node", "run"
_STARTS = {"hour": "hour", "day": "intDiv(hour, 86400) * 86400"}
_STARTS["month"] = "toUInt16(toStartOfMonth(toDateTime(hour), 'UTC')) * 86400"
_OVERLAP_S = 120  # a row is stamped before it can be seen, by at most the time that an insert may take
_ELSEWHERE = "elsewhere "  # before a period in the table `spending`, so that a start without the store knows it too


class UsageStore:
    schema = read_sql(__package__, "clickhouse_usage")

    def __init__(self, clickhouse: ClickHouse, meter: Meter) -> None:
        self._clickhouse, self._meter, self._store = clickhouse, meter, meter.store
        self._read_until, self._summed_runs = 0, set[str]()
        periods = [_ELSEWHERE + each for each in periods_of(this_hour()).values()]
        query = "SELECT * FROM spending WHERE period IN (?, ?, ?)"
        for period, key, cost in self._store.load(lambda database: database.execute(query, periods).fetchall()):
            meter.spent_elsewhere[period.removeprefix(_ELSEWHERE), key] = cost

    async def join(self, store_id: str) -> None:
        self._read_until, self._summed_runs = 0, {self._meter.run}
        await self._store.apply(lambda database: join_stream(database, Meter.name, store_id, 0, Meter.keys))

    async def ship(self) -> float | None:
        await self._meter.unstored.flush()
        while unsent := await self._store.read(lambda database: oldest_unsent(database, Meter.name, _BATCH)):
            await self._send(list(unsent.values()))
            await self._store.apply(functools.partial(forget_unsent, serials=list(unsent)))
            if len(unsent) < _BATCH:
                break
        await self._read_spending()
        return None

    async def read(
        self,
        only: Mapping[str, str],
        since: float | None,
        until: float | None,
        by: Sequence[str],
        span: Interval | None,
    ) -> list[dict[str, Any]]:
        tests = [f"{name} = {text(only[name])}" for name in GROUPS if name in only]
        tests += [] if since is None else [f"hour > {_seconds(math.floor(since) - 3600)}"]
        tests += [] if until is None else [f"hour < {_seconds(math.ceil(until))}"]
        groups, place = grouped_by(by, span), ", ".join(_PLACE)
        columns = [f"{_STARTS[span]} AS period" if span and name == "period" else name for name in groups]
        largest = ", ".join(f"max({name}) AS most_{name}" for name in FIGURES)
        query = f"""SELECT {", ".join([*columns, *(f"sum(most_{name})" for name in FIGURES)])}
            FROM (SELECT {place}, {largest} FROM usage WHERE {" AND ".join(tests) or "1"} GROUP BY {place})"""
        query += f" GROUP BY {', '.join(groups)} ORDER BY {', '.join(groups)}" * bool(groups)
        rows = await self._clickhouse.rows(f"{query} LIMIT {MAX_ROWS + 1}")
        return checked([dict(zip([*groups, *FIGURES], row, strict=True)) for row in rows if row[len(groups)]])

    async def _send(self, keys: Sequence[str]) -> None:
        meter, columns = self._meter, (*_PLACE, *FIGURES)
        found = await self._store.read(lambda database: meter.rows(database, keys))
        rows = [dict(zip(columns, (*place, *figures), strict=True)) for place, figures in found]
        runs = {row["run"] for row in rows if row["cost"]} - self._summed_runs
        spending = await self._store.read(lambda database: _spending_of(database, runs)) if runs else Counter()
        for row in rows:
            for period in periods_of(row["hour"]).values() if row["cost"] and row["run"] == meter.run else ():
                spending[period, row["key"], meter.run] = meter.spent_in_run[period, row["key"]]
        await self._clickhouse.insert("usage", rows)
        names = "period", "key", "run", "cost"
        await self._clickhouse.insert("spending", [dict(zip(names, (*x, n), strict=True)) for x, n in spending.items()])
        self._summed_runs |= runs

    async def _read_spending(self) -> None:
        """Only of the keys that have spent something lately."""
        meter, periods = self._meter, ", ".join(f"'{each}'" for each in periods_of(this_hour()).values())
        others = f"period IN ({periods}) AND run != '{meter.run}'"
        lately = f"toUInt32(written) >= {max(self._read_until - _OVERLAP_S, 0)}"
        query = f"""SELECT period, key, sum(most), toUInt32(now()) FROM (
            SELECT period, key, run, max(cost) AS most FROM spending
            WHERE {others} AND key IN (SELECT key FROM spending WHERE {others} AND {lately})
            GROUP BY period, key, run) GROUP BY period, key"""
        changed = []
        for period, key, cost, self._read_until in await self._clickhouse.rows(query):  # noqa: B020
            if elsewhere := meter.note_other_runs(period, key, cost):
                changed.append((_ELSEWHERE + period, key, elsewhere))
        if changed:
            self._store.put(lambda database: database.executemany("REPLACE INTO spending VALUES (?, ?, ?)", changed))


def _spending_of(database: sqlite3.Connection, runs: Collection[str]) -> Counter[tuple[str, str, str]]:
    """By period, key and run. These runs have ended, or were other nodes', so they are summed only once."""
    query = """SELECT hour / 86400 * 86400 AS day, key, run, sum(cost) FROM usage
        WHERE cost > 0 AND run IN (SELECT value FROM json_each(?)) GROUP BY day, key, run"""
    sums = Counter[tuple[str, str, str]]()
    for day, key, run, cost in database.execute(query, (json.dumps(list(runs)),)):
        for period in periods_of(day).values():
            sums[period, key, run] += cost
    return sums


def _seconds(time: int) -> int:
    return min(max(time, 0), 2**32 - 1)
