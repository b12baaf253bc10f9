"""What each key was served, summed by model and hour. Only the sums are stored, so they are kept for good."""

import functools
import json
import operator
import secrets
import sqlite3
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from substrate.accounts.records import Key, Period
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.store.buffer import Buffer
from substrate.store.sharing import note_unsent, set_cursor
from substrate.store.store import Store

GROUPS = ("tenant", "model", "key", "node")
FIGURES = ("requests", "input_tokens", "output_tokens", "cached_tokens", "cost")
MAX_ROWS = 200_000

Interval = Literal["hour", "day", "month"]
_Place = tuple[str, str, int, str, str, str]  # tenant, model, hour, key, node and run
_Figures = tuple[int, ...]
_Row = tuple[_Place, _Figures]

_HOUR_S = 3600
_STARTS = {"hour": "hour", "day": "hour / 86400 * 86400"}
_STARTS["month"] = "CAST(strftime('%s', hour, 'unixepoch', 'start of month') AS INTEGER)"
_ADD_USAGE = f"INSERT INTO usage VALUES (?{', ?' * 10}) ON CONFLICT DO UPDATE SET " + ", ".join(
    f"{name} = {name} + excluded.{name}" for name in FIGURES
)
_AT_PLACE = f"SELECT {', '.join(FIGURES)} FROM usage WHERE (tenant, model, hour, key, node, run) = (?{', ?' * 5})"
_ADD_SPENDING = "INSERT INTO spending VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET cost = cost + excluded.cost"


class Meter:
    name, keys = "usage", "SELECT json_array(tenant, model, hour, key, node, run) FROM usage"
    row_type: Any = _Row

    def __init__(self, store: Store) -> None:
        self.store, self.run = store, secrets.token_hex(8)
        self.unstored = Buffer[_Row](store, store.pending[self.name], _summed, _write)
        query, periods = "SELECT * FROM spending WHERE period IN (?, ?, ?)", tuple(periods_of(this_hour()).values())
        rows = store.load(lambda database: database.execute(query, periods).fetchall())
        self._spent = Counter({(period, key): cost for period, key, cost in rows})
        self.spent_in_run = Counter[tuple[str, str]]()  # by period and key, as is the next
        self.spent_elsewhere = Counter[tuple[str, str]]()  # that a trace store has, and this file has no rows of

    def spent(self, key: Key) -> int:
        """In its current period."""
        place = periods_of(this_hour())[key.spend_period], key.id
        return self._spent[place] + self.spent_elsewhere[place]

    def note_other_runs(self, period: str, key: str, cost: int) -> int | None:
        """What all other runs have charged a key, here too. Returns the part of it that was elsewhere, if that rose."""
        elsewhere = cost + self.spent_in_run[period, key] - self._spent[period, key]
        if elsewhere <= self.spent_elsewhere[period, key]:
            return None
        self.spent_elsewhere[period, key] = elsewhere
        return elsewhere

    def add(self, key: Key, model: str, node: str, usage: Usage, cost: int) -> None:
        figures = 1, usage.input_tokens, usage.output_tokens, usage.cached_tokens, cost
        place = key.tenant, model, (hour := this_hour()), key.id, node, self.run
        self.unstored.add(place, (place, figures))
        self._spend(hour, key.id, cost)
        for period in periods_of(hour).values() if cost else ():
            self.spent_in_run[period, key.id] += cost

    async def read(
        self,
        only: Mapping[str, str],
        since: float | None,
        until: float | None,
        by: Sequence[str],
        span: Interval | None,
    ) -> list[dict[str, Any]]:
        """An hour counts whole if any of it lies between `since` and `until`."""
        values = {**only, "since": since and since - _HOUR_S, "until": until}
        tests = [f"{name} = :{name}" for name in GROUPS if name in only]
        tests += ["hour > :since"] * (since is not None) + ["hour < :until"] * (until is not None)
        groups = grouped_by(by, span)
        columns = [f"{_STARTS[span]} AS period" if span and name == "period" else name for name in groups]
        columns += [f"sum({name}) AS {name}" for name in FIGURES]
        order = ", ".join(groups) or "NULL"
        query = (
            f"SELECT {', '.join(columns)} FROM usage WHERE {' AND '.join(tests) or 'TRUE'} "
            f"GROUP BY {order} ORDER BY {order} LIMIT {MAX_ROWS + 1}"
        )
        return checked(await self.store.read(lambda database: list(map(dict, database.execute(query, values)))))

    def rows(self, database: sqlite3.Connection, keys: Sequence[str]) -> list[Any]:
        return [(place, tuple(database.execute(_AT_PLACE, place).fetchone())) for place in map(json.loads, keys)]

    async def merge(self, rows: Sequence[_Row], cursor: int) -> None:
        def write(database: sqlite3.Connection) -> list[tuple[int, str, int]]:
            costs = []
            for place, figures in rows:
                held = database.execute(_AT_PLACE, place).fetchone() or [0] * len(FIGURES)
                if figures[0] > held[0]:
                    _add(database, place, more := tuple(map(operator.sub, figures, held)))
                    costs.append((place[2], place[3], more[-1]))
            set_cursor(database, self.name, cursor)
            return costs

        for hour, key, cost in await self.store.apply(write):
            self._spend(hour, key, cost)

    def _spend(self, hour: int, key: str, cost: int) -> None:
        for period in periods_of(hour).values() if cost else ():
            self._spent[period, key] += cost


def grouped_by(by: Sequence[str], span: Interval | None) -> list[str]:
    return [name for name in GROUPS if name in by] + ["period"] * bool(span)


def checked(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if len(rows) > MAX_ROWS:
        raise RequestError(f"the usage has over {MAX_ROWS} rows; choose a longer period or a later `since`")
    return rows


def _summed(one: _Row, other: _Row) -> _Row:
    return one[0], tuple(map(operator.add, one[1], other[1]))


def _write(database: sqlite3.Connection, row: _Row) -> None:
    _add(database, *row)
    note_unsent(database, Meter.name, json.dumps(row[0]))


def _add(database: sqlite3.Connection, place: _Place, figures: _Figures) -> None:
    database.execute(_ADD_USAGE, (*place, *figures))
    if cost := figures[-1]:
        database.executemany(_ADD_SPENDING, [(period, place[3], cost) for period in periods_of(place[2]).values()])


def this_hour() -> int:
    return int(time.time()) // _HOUR_S * _HOUR_S


@functools.lru_cache(4)
def periods_of(hour: int) -> dict[Period, str]:
    day = time.strftime("%Y-%m-%d", time.gmtime(hour))
    return {"total": "total", "month": day[:7], "day": day}
