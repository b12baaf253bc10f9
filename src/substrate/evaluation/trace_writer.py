"""Puts spooled traces into ClickHouse so that each counts once, though a report reads them in one plain scan.

A batch that was not acknowledged is declared void, and sent again under a new number. So it does not matter how much
of it arrived, or whether it still will.

Traces that may meet another row of their id are settled: fallback reports, their requests, and copies that other nodes
may have sent too. The rows of the id are read, the version that should count is added, and all others are superseded.
That is repeated until nothing changes, and all nodes choose alike, so any number of them may do it at once.
"""

import asyncio
import functools
import math
import operator
import secrets
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from substrate.core.faults import log
from substrate.evaluation import spool
from substrate.evaluation.blocks import CAUSES, NAMES, OUTCOMES, digest
from substrate.evaluation.spool import Body, Spool, to_trace, values_of
from substrate.evaluation.trace_reader import NOT_VOID, UNREACHABLE, decode_body, hash_id, oldest_kept, to_codes
from substrate.evaluation.traces import Retention, with_fallback
from substrate.store.clickhouse import ClickHouse, TraceStoreError, among, native_block
from substrate.store.database import read_sql
from substrate.store.sharing import join_stream
from substrate.store.store import Store

BATCH = 20_000
_DAY_S = 86_400
_INSERT_SPAN_S = 50 * _DAY_S  # an insert may touch a hundred partitions
_VERSIONS = 64  # of an id's rows are read, since a caller may give all its requests one id
_EXPIRE_EVERY_S = 3600.0
_OUTCOMES, _CAUSES = ({name: index for index, name in enumerate(each)} for each in (OUTCOMES, CAUSES))
_digest = functools.lru_cache(2**14)(digest)

_Id = tuple[int, int]  # the hashes of an id and of its tenant
_Own = tuple[bytes, Body]  # a record, and its trace


class _Version(NamedTuple):
    time: float
    record: int
    is_stand_in: bool  # for a request that is known only from a fallback report
    fell_back: bool
    row_id: int  # 0 while it is not in the store
    body: Body = None


class _Encoded(NamedTuple):
    size: int
    blocks: list[bytes]  # an insert each
    names: set[str | None]  # that they have digests of
    has_their_id: str  # a test in SQL


class _Batch(NamedTuple):
    id: int
    first: int  # of its rows in the spool
    last: int
    plain: _Encoded
    unsettled: dict[_Id, list[_Own]]


class TraceWriter:
    schema = read_sql(__package__, "clickhouse_traces")

    def __init__(self, clickhouse: ClickHouse, store: Store, spooled: Spool, retention: Retention) -> None:
        self._clickhouse, self._store, self._spool, self._retention = clickhouse, store, spooled, retention
        self._names: set[str | None] = set()  # that the store has
        self._batch = self._row_id = 0
        self._expired_at = -math.inf
        # Up to this row of the spool, the store may have copies: from other nodes, or from before a backup's restore.
        self._copies_until = store.load(spool.last_number)

    async def join(self, store_id: str) -> None:
        self._names = {None}
        await self._store.apply(lambda x: join_stream(x, spool.STREAM, store_id, 2**62, "SELECT 0 WHERE FALSE"))

    async def ship(self) -> float | None:
        def take_earlier(database: sqlite3.Connection) -> int:
            spool.spool_earlier(database, BATCH // 4)
            return spool.last_number(database)

        await self._spool.flush()
        if await self._store.read(spool.earliest_unspooled) is not None:
            self._copies_until = await self._store.apply(take_earlier)
        last = await self._store.read(spool.last_number)
        batch = await self._store.read(functools.partial(self._prepare, after=0, last=last))
        while batch:  # the next is made ready while ClickHouse takes this one
            prepare = functools.partial(self._prepare, after=batch.last, last=last)
            following = asyncio.create_task(self._store.read(prepare))
            try:
                await self._send(batch)
                batch = await following
            finally:
                following.cancel()
        if time.monotonic() - self._expired_at > _EXPIRE_EVERY_S:
            self._expired_at = time.monotonic()
            await self.expire()
        return await self._store.read(spool.earliest_unspooled)

    async def expire(self) -> None:
        """Drops the days that are wholly past the age. Readers pass over the rest of what is too old."""
        query = """SELECT DISTINCT table, toUInt32(partition) AS whole_day FROM system.parts
            WHERE database = currentDatabase() AND active AND table IN ('traces', 'ids', 'reported', 'superseded')"""
        try:
            for table, day in await self._clickhouse.rows(f"{query} ORDER BY table DESC"):
                if (day + 1) * _DAY_S <= oldest_kept(self._retention):
                    await self._clickhouse.run(f"ALTER TABLE {table} DROP PARTITION {day}")
        except TraceStoreError as error:
            log.warning("the trace store keeps traces that are past --trace-age: %s", error.reason)

    async def _send(self, batch: _Batch) -> None:
        def begin(database: sqlite3.Connection) -> None:
            database.execute("DELETE FROM doubtful_batch")
            database.execute("INSERT INTO doubtful_batch VALUES (?)", (batch.id,))

        def end(database: sqlite3.Connection) -> None:
            database.execute("DELETE FROM doubtful_batch")
            database.execute("DELETE FROM spool WHERE number <= ?", (batch.last,))

        # Through the writing thread, so that it comes after the `end` of a round that was cancelled.
        doubtful, is_waiting = await self._store.apply(functools.partial(_doubts, first=batch.first))
        if not is_waiting:
            return
        await self._clickhouse.insert("void_batches", [{"batch": each} for each in doubtful])
        self._batch = self._row_id = batch.id
        await self._store.apply(begin)
        await self._insert(batch.plain)
        unsettled = batch.unsettled
        for each in await self._reported(batch.plain):
            unsettled.setdefault(each, [])
        while unsettled:
            unsettled = {each: unsettled[each] for each in await self._settle(unsettled)}
        await self._store.apply(end)

    def _prepare(self, database: sqlite3.Connection, after: int, last: int) -> _Batch | None:
        if not (rows := spool.read_spool(database, after, last, BATCH)):
            return None
        plain, unsettled, oldest = list[_Own](), defaultdict(list), oldest_kept(self._retention)
        for number, packed in rows.items():
            traces, may_be_copies = spool.unpack(packed), number <= self._copies_until
            if not may_be_copies:
                plain += [each for each in traces if each[1].time >= oldest and not each[1].fell_back]
            for record, body in traces:
                if (may_be_copies or body.fell_back) and body.time >= oldest:
                    unsettled[hash_id(body.id), _digest(body.tenant)].append((record, body))
        id = secrets.randbits(62) + 1
        return _Batch(id, min(rows), max(rows), _encode(plain, id, id), unsettled)

    async def _insert(self, traces: _Encoded) -> None:
        self._row_id += traces.size
        await self._clickhouse.insert("names", [{"digest": _digest(x), "name": x} for x in traces.names - self._names])
        self._names |= traces.names
        for block in traces.blocks:
            await self._clickhouse.insert_binary("traces", block)

    async def _reported(self, traces: _Encoded) -> set[_Id]:
        """It is asked after they are in the store, so of a request and its report, at least one finds the other."""
        if not traces.size:
            return set()
        rows = await self._clickhouse.rows(f"SELECT DISTINCT id_hash, tenant FROM reported WHERE {traces.has_their_id}")
        digests = set(map(_digest, traces.names))
        return {(id_hash, tenant) for id_hash, tenant in rows if tenant in digests}

    async def _settle(self, own: Mapping[_Id, Sequence[_Own]]) -> set[_Id]:
        """Returns the ids of which it changed something."""
        stored = await self._versions(own)
        every = [version for versions in stored.values() for version in versions]
        seconds, row_ids = among("whole_s", (int(x.time) for x in every)), among("row_id", (x.row_id for x in every))
        query = f"SELECT row_id FROM superseded WHERE {seconds} AND {row_ids}"
        dead = {row_id for (row_id,) in await self._clickhouse.rows(query)}
        additions, superseded, changed = await asyncio.to_thread(_decide, own, stored, dead)
        sources = [x for pair in additions for x in pair if x and x.row_id]
        times, row_ids = among("time", (x.time for x in sources)), among("row_id", (x.row_id for x in sources))
        rows = await self._clickhouse.rows(f"SELECT row_id, hex(body) FROM traces WHERE {times} AND {row_ids}")
        bodies, added = {row_id: decode_body(body) for row_id, body in rows}, []
        if lacking := {x.row_id for x in sources} - bodies.keys():  # their day is being dropped, or a part was lost
            log.warning("%d traces are in the trace store's index, but not in its table", len(lacking))
        for version, told in additions:
            body = version.body or bodies.get(version.row_id)
            if body and told and (report := told.body or bodies.get(told.row_id)):
                body = Body(*values_of(with_fallback(to_trace(body), to_trace(report))))
            added += [(version.record.to_bytes(8), body)] * bool(body)
        await self._insert(await asyncio.to_thread(_encode, added, self._batch, self._row_id))
        await self._clickhouse.insert("superseded", [{"whole_s": int(x.time), "row_id": x.row_id} for x in superseded])
        return set() if lacking else changed

    async def _versions(self, own: Mapping[_Id, Sequence[_Own]]) -> dict[_Id, set[_Version]]:
        """Those that are superseded too, since the row that took their place may have become void."""
        query = f"""SELECT id_hash, tenant, time, record, outcome = {UNREACHABLE}, fell_back, row_id FROM ids
            WHERE {among("id_hash", (x for x, _ in own))} AND {among("tenant", (x for _, x in own))}
            AND time >= {oldest_kept(self._retention)} AND {NOT_VOID}"""
        first = f"ORDER BY fell_back DESC, time, record LIMIT {_VERSIONS} BY id_hash, tenant"
        rows = await self._clickhouse.rows(f"{query} {first}")
        if records := [
            _number(record) for traces in own.values() for record, body in traces if body.outcome != "unreachable"
        ]:
            rows += await self._clickhouse.rows(f"{query} AND {among('record', records)}")
        versions = defaultdict(set)
        for id_hash, tenant, *rest in rows:
            versions[id_hash, tenant].add(_Version(*rest))
        return versions


def _number(record: bytes) -> int:
    return int.from_bytes(record[:8])


def _doubts(database: sqlite3.Connection, first: int) -> tuple[list[int], bool]:
    """The batch in doubt, if any, and whether the spool still has this row."""
    batches = [batch for (batch,) in database.execute("SELECT batch FROM doubtful_batch")]
    return batches, bool(database.execute("SELECT 1 FROM spool WHERE number = ?", (first,)).fetchone())


def _decide(
    own: Mapping[_Id, Sequence[_Own]], stored: Mapping[_Id, set[_Version]], dead: set[int]
) -> tuple[list[tuple[_Version, _Version | None]], list[_Version], set[_Id]]:
    """The versions to add, each with the report that it takes in; the rows to supersede; and the ids of both."""
    additions, superseded, changed = [], [], set()
    for id, traces in own.items():
        known = sorted(stored.get(id, ()))
        new = [_Version(x.time, _number(record), x.outcome == "unreachable", x.fell_back, 0, x) for record, x in traces]
        live: dict[tuple[int, bool], _Version] = {}
        for version in reversed(known):  # of equal rows, the one with the lowest id stays
            if version.row_id not in dead:
                live[version.record, version.fell_back] = version
        kept = set()
        for version, told in _wanted(known + new):
            if found := live.get((version.record, bool(version.fell_back or told))):
                kept.add(found.row_id)
            else:
                additions.append((version, told))
                changed.add(id)
        if spare := [x for x in known if x.row_id not in dead and x.row_id not in kept]:
            superseded += spare
            changed.add(id)
    return additions, superseded, changed


def _wanted(versions: Sequence[_Version]) -> list[tuple[_Version, _Version | None]]:
    """Each request once, and the earliest with the first report. Without any request, that report stands in."""
    told = next((x for x in versions if x.is_stand_in), None)
    by_record = {x.record: x for x in sorted(versions, key=lambda x: x.fell_back) if not x.is_stand_in}
    if not (requests := sorted(by_record.values())):
        return [(told, None)] if told else []
    told = None if any(x.fell_back for x in requests) else told
    return [(x, None if index else told) for index, x in enumerate(requests)]


def _encode(traces: Sequence[_Own], batch: int, first_row_id: int) -> _Encoded:
    """By column, which takes half the time of doing it by row."""
    if not traces:
        return _Encoded(0, [], set(), "0")
    bodies = [body for _, body in traces]

    def floats(name: str) -> NDArray[np.float64]:
        return np.fromiter(map(operator.attrgetter(name), bodies), np.float64, len(bodies))  # None becomes NaN

    def coded(name: str, code: Callable[[Any], int], dtype: str) -> NDArray[Any]:
        return np.fromiter(map(code, map(operator.attrgetter(name), bodies)), dtype)

    digests, outcome = _Digests(), coded("outcome", _OUTCOMES.__getitem__, "u1")
    answered, refused, missed = (outcome == _OUTCOMES[name] for name in ("answered", "refused", "missed"))
    latency, budget, predicted = floats("latency_ms"), floats("budget_ms"), floats("predicted_ms")
    needs = [  # as in block.sql
        np.where(floats("streamed"), floats("first_token_ms"), latency),
        np.where(np.isnan(budget), np.nan, predicted),
        np.maximum(np.maximum(budget, latency), np.nan_to_num(predicted)),
    ]
    needed, ids = np.select([answered, refused, missed], needs, np.nan), [body.id.encode() for body in bodies]
    columns: dict[str, NDArray[Any]] = {
        "batch": np.full(len(traces), batch, "u8"),
        "row_id": np.arange(len(traces), dtype="u8") + np.uint64(first_row_id),
        "record": np.array([record for record, _ in traces], "S8").view(">u8").astype("u8"),
        "id_hash": np.fromiter(map(xxh3_64_intdigest, ids), "u8"),
        "time": floats("time"),
        **{name: coded(name, digests.__getitem__, "u8") for name in NAMES},
        "outcome": outcome,
        "cause": coded("cause", _CAUSES.__getitem__, "u1"),
        "on_time": np.nan_to_num(floats("on_time"), nan=-1).astype("i1"),
        "fell_back": coded("fell_back", bool, "u1"),
        "latency": to_codes(np.where(answered, latency, np.nan)),
        "needed": to_codes(needed),
        "budget": to_codes(budget),
        "used": to_codes(needed / budget.clip(0.001)),
        "busy_ms": np.nan_to_num(floats("busy_ms")).astype("f4"),
        "id": np.array(ids, object),
        "body": np.array(list(map(msgspec.msgpack.Encoder().encode, bodies)), object),
    }
    spans = columns["time"] // _INSERT_SPAN_S
    blocks = [native_block({name: x[spans == span] for name, x in columns.items()}) for span in np.unique(spans)]
    return _Encoded(len(traces), blocks, set(digests), among("id_hash", columns["id_hash"].tolist()))


class _Digests(dict[str | None, int]):
    def __missing__(self, name: str | None) -> int:
        return self.setdefault(name, digest(name))
