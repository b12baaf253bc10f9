"""The table of traces: adding to it, merging callers' reports into it, reading it and pruning it."""

import dataclasses
import json
import math
import operator
import sqlite3
from dataclasses import dataclass

from substrate.core.errors import RequestError
from substrate.core.traces import Fallback, Trace, cause_of_delay
from substrate.store.database import read_sql
from substrate.store.sharing import SHARING_1, note_unsent

_COLUMNS = [field.name for field in dataclasses.fields(Trace)]
_FIELDS = ", ".join(_COLUMNS)
_WRITTEN = ["record", *_COLUMNS]
_INSERT = f"INSERT INTO traces ({', '.join(_WRITTEN)}) VALUES (?{', ?' * len(_COLUMNS)}) ON CONFLICT (id, tenant) DO "
_PUT = f"{_INSERT} UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in _WRITTEN)}"
_ADD = f"{_INSERT} NOTHING"
_values_of = operator.attrgetter(*_COLUMNS)
_FLAGS = ("streamed", "on_time", "fell_back")
# A hash of a row's number. Every nth row would make arrivals look smoother than they were.
_SHUFFLED = "(number * 48271 % 2147483647) * (number * 16807 % 2147483629) % 2147483587"

MIGRATIONS = [SHARING_1 + read_sql(__package__, "traces_1"), *(read_sql(__package__, f"traces_{n}") for n in (2, 3))]


@dataclass(frozen=True)
class Retention:
    age_s: float
    size_bytes: int


@dataclass(frozen=True)
class Selection:
    id: str | None = None
    tenant: str | None = None
    model: str | None = None
    node: str | None = None
    outcome: str | None = None
    since: float | None = None
    until: float | None = None
    cause: str | None = None
    on_time: bool | None = None
    fell_back: bool | None = None


@dataclass(frozen=True)
class Sample:
    """Consecutive traces of some models, from a time on or back from it, of which one in so many is taken at random."""

    models: tuple[str, ...]
    time: float
    is_back: bool
    one_in: int
    limit: int


def add_trace(database: sqlite3.Connection, record: bytes, trace: Trace) -> None:
    """It takes the place of a report that came first. An id that a request has had already gets a suffix."""
    if not database.execute(_ADD, (record, *_values_of(trace))).rowcount:
        match _find(database, trace.tenant, trace.id):
            case (known, _) if known == record:
                return
            case (_, earlier) if earlier.outcome == "unreachable":
                _put(database, record, with_fallback(trace, earlier))
            case _:
                _put(database, record, dataclasses.replace(trace, id=with_suffix(trace.id, record)))
    note_unsent(database, "traces", record)


def stand_in(tenant: str, report: Fallback) -> Trace:
    """Without a request of that id, the report stands in for it, as one that never arrived."""
    told = Trace(
        id=report.id,
        time=report.time,
        tenant=tenant,
        model=report.model,
        budget_ms=report.budget_ms,
        outcome="unreachable",
        fallback_reason=report.reason,
    )
    return with_fallback(told, told)


def add_fallback(database: sqlite3.Connection, record: bytes, tenant: str, report: Fallback) -> None:
    told = stand_in(tenant, report)
    record, trace = _find(database, tenant, report.id) or (record, told)
    if trace is told or not trace.fell_back:
        _put(database, record, with_fallback(trace, told))
        note_unsent(database, "traces", record)


def merge_trace(database: sqlite3.Connection, record: bytes, trace: Trace, is_own: bool = False) -> None:
    """Of two requests with one id the earlier keeps it, so all nodes end alike in any order."""
    if is_own:
        note_unsent(database, "traces", record)
    known, held = find_record(database, record) or _find(database, trace.tenant, trace.id) or (None, None)
    if not (known and held):
        _put(database, record, trace)
    elif known == record or trace.outcome == "unreachable":
        if trace.fell_back and not held.fell_back:
            _put(database, known, with_fallback(held, trace))
            note_unsent(database, "traces", known)
    elif held.outcome == "unreachable":
        _put(database, record, with_fallback(trace, held))
        note_unsent(database, "traces", record)
    elif (held.time, known) < (trace.time, record):
        _put(database, record, dataclasses.replace(trace, id=with_suffix(trace.id, record)))
    else:
        database.execute("UPDATE traces SET id = ? WHERE record = ?", (with_suffix(held.id, known), known))
        _put(database, record, trace)


def find_record(database: sqlite3.Connection, record: bytes) -> tuple[bytes, Trace] | None:
    row = database.execute(f"SELECT {_FIELDS} FROM traces WHERE record = ?", (record,)).fetchone()
    return (record, _to_trace(row)) if row else None


def read_numbered(database: sqlite3.Connection, after: int, limit: int) -> list[tuple[int, bytes, Trace]]:
    query = f"SELECT number, record, {_FIELDS} FROM traces WHERE number > ? ORDER BY number LIMIT ?"
    return [(row[0], row[1], _to_trace(row[2:])) for row in database.execute(query, (after, limit))]


def no_such_after() -> RequestError:
    return RequestError("`after` names no trace; it may have been deleted since", param="after")


def read_traces(database: sqlite3.Connection, selection: Selection, after: str | None, limit: int) -> list[Trace]:
    """Newest first."""
    before = math.inf if selection.until is None else selection.until, ""
    if after is not None:
        query = f"SELECT time, id FROM {_matching(named := Selection(after, selection.tenant))}"
        if not (last := database.execute(query, vars(named)).fetchone()):
            raise no_such_after()
        before = min(before, tuple(last))
    in_window = "time BETWEEN :since AND :time AND (time, id) < (:time, :before)"
    query = f"SELECT {_FIELDS} FROM {_matching(selection)} AND {in_window} ORDER BY time DESC, id DESC LIMIT :limit"
    values = vars(selection) | {"since": selection.since or 0, "time": before[0], "before": before[1], "limit": limit}
    return [_to_trace(tuple(row)) for row in database.execute(query, values)]


def read_sample(database: sqlite3.Connection, selection: Selection, sample: Sample) -> list[Trace]:
    """Oldest first, and within the selection's times."""
    since, until = selection.since or 0, math.inf if selection.until is None else selection.until
    query = f"""SELECT {_FIELDS} FROM traces INDEXED BY traces_by_time
        WHERE time >= ? AND time < ? AND model IN (SELECT value FROM json_each(?)) AND {_SHUFFLED} % ? = 0
        ORDER BY time {"DESC" * sample.is_back} LIMIT ?"""
    window = (since, min(sample.time, until)) if sample.is_back else (max(sample.time, since), until)
    rows = database.execute(query, (*window, json.dumps(sample.models), sample.one_in, sample.limit)).fetchall()
    return [_to_trace(tuple(row)) for row in rows[:: -1 if sample.is_back else 1]]


def prune(database: sqlite3.Connection, retention: Retention, now: float) -> bool:
    """Deletes a few of the traces that are too old or too many, so that no write waits long. True if more remain.

    For room, the oldest of the tenant that has most go, so that a flood erases nobody else's.
    """
    delete = "DELETE FROM traces WHERE number IN (SELECT number FROM traces WHERE {} ORDER BY time LIMIT 200)"
    if database.execute(delete.format("time < ?"), (now - retention.age_s,)).rowcount == 200:
        return True
    largest = "tenant = (SELECT tenant FROM tenants ORDER BY traces DESC LIMIT 1)"
    return used_bytes(database) > retention.size_bytes and database.execute(delete.format(largest)).rowcount > 0


def used_bytes(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def _matching(selection: Selection) -> str:
    """The traces with the selection's names. SQLite has no statistics here, so it is told which index to read."""
    given = [name for name, value in vars(selection).items() if value is not None and name in _COLUMNS]
    tests = " AND ".join(["TRUE", *(f"{name} = :{name}" for name in given)])
    if "id" in given:
        return f"traces INDEXED BY traces_by_id WHERE {tests}"
    if "tenant" in given:  # so that no other tenant's traces slow it
        return f"traces INDEXED BY traces_by_tenant WHERE {tests}"
    if selection.outcome not in (None, "answered"):
        return f"traces INDEXED BY unanswered_traces WHERE outcome != 'answered' AND {tests}"
    return f"traces INDEXED BY traces_by_time WHERE {tests}"


def with_fallback(trace: Trace, told: Trace) -> Trace:
    """The caller knows best: it had no answer in time, though a server that was frozen never saw the time pass."""
    was_read = trace.version or trace.budget_ms  # before its caller hung up
    if trace.outcome == "cancelled" and not was_read:
        trace = dataclasses.replace(trace, model=trace.model or told.model, budget_ms=told.budget_ms)
    hung_up = trace.outcome == "cancelled" and trace.budget_ms is not None
    was_late = hung_up or (trace.outcome == "answered" and trace.on_time is not None)
    return dataclasses.replace(
        trace,
        outcome="missed" if hung_up else trace.outcome,
        on_time=False if trace.budget_ms or trace.token_budget_ms else None,
        cause=trace.cause or (cause_of_delay(trace.busy_ms, trace.budget_ms) if was_late else None),
        fell_back=True,
        fallback_reason=told.fallback_reason,
    )


def with_suffix(id: str, record: bytes) -> str:
    return f"{id}~{record.hex()[:12]}"


def without_suffix(record: bytes, trace: Trace) -> Trace:
    id = trace.id.removesuffix(with_suffix("", record))
    return trace if id == trace.id else dataclasses.replace(trace, id=id)


def _find(database: sqlite3.Connection, tenant: str, id: str) -> tuple[bytes, Trace] | None:
    row = database.execute(f"SELECT record, {_FIELDS} FROM traces WHERE id = ? AND tenant = ?", (id, tenant)).fetchone()
    return (row[0], _to_trace(row[1:])) if row else None


def _put(database: sqlite3.Connection, record: bytes, trace: Trace) -> None:
    database.execute(_PUT, (record, *_values_of(trace)))


def _to_trace(row: tuple[object, ...]) -> Trace:
    values = dict(zip(_COLUMNS, row, strict=True))
    return Trace(**values | {name: bool(values[name]) for name in _FLAGS if values[name] is not None})  # type: ignore[arg-type]
