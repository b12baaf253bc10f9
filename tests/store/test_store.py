"""What waits for a disk is bounded, and each record is either stored or counted as lost."""

import contextlib
import functools
import operator
import sqlite3
from collections import deque

import pytest

from substrate.accounts.accounts import open_accounts
from substrate.accounts.audit import DENIED, Entry
from substrate.core.errors import SetupError, UnavailableError
from substrate.store import buffer as buffers
from substrate.store import store as stores
from substrate.store.buffer import Buffer
from substrate.store.store import IDLE_S, Schema, Store
from tests.support.servers import eventually

ROOM = 2500  # more than one commit takes


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "MAX_WAITING", ROOM)
    monkeypatch.setattr(buffers, "MAX_WAITING", ROOM)
    schema = Schema("numbers", ["CREATE TABLE numbers (n NOT NULL)"])
    with contextlib.closing(Store(tmp_path / "numbers.sqlite", schema, lambda _: IDLE_S)) as store:
        yield store


@contextlib.contextmanager
def failing(store):
    store._database.execute("PRAGMA query_only = ON")
    yield
    store._database.execute("PRAGMA query_only = OFF")


def insert(database, number):
    database.execute("INSERT INTO numbers VALUES (?)", (number,))


async def stored(store):
    await store.apply(lambda _: None)
    return await store.read(lambda database: [n for (n,) in database.execute("SELECT n FROM numbers")])


async def test_what_is_put_outlasts_a_failing_disk_up_to_a_limit_and_what_is_awaited_is_refused(store):
    pending = store.pending["numbers"]
    with failing(store):
        for number in range(ROOM + 7):
            store.put(functools.partial(insert, number=number), pending)
        with pytest.raises(UnavailableError, match=r"numbers cannot be stored just now: .*readonly"):
            await store.apply(functools.partial(insert, number=-1))
        assert (store.waiting, pending.waiting, pending.lost) == (ROOM, ROOM, 7)
    assert await stored(store) == list(range(ROOM))
    assert (pending.waiting, pending.lost) == (0, 7)


async def test_the_limit_holds_at_the_moment_of_a_failure_too(store):
    class Interrupted(deque):
        def extendleft(self, entries):
            had_room.append(store.put(print))
            super().extendleft(entries)

    with failing(store):
        for number in range(ROOM):
            store.put(functools.partial(insert, number=number))
        with pytest.raises(UnavailableError):
            await store.apply(print)
        had_room, store._waiting = [], Interrupted(store._waiting)
        with pytest.raises(UnavailableError):
            await store.apply(print)
    assert had_room and not any(had_room)


async def test_after_a_failure_an_idle_store_is_tidied_again_without_waiting_for_its_hour(store):
    with failing(store), pytest.raises(UnavailableError):
        await store.apply(print)
    await eventually(lambda: store.commits > 1)


async def test_a_change_that_is_itself_at_fault_is_counted_as_lost_and_holds_up_no_other(store):
    pending = store.pending["numbers"]
    for number in (1, None, 2**70, 2):
        store.put(functools.partial(insert, number=number), pending)
    assert await stored(store) == [1, 2]
    assert (pending.waiting, pending.lost) == (0, 2)


async def test_a_buffer_holds_so_many_rows_and_goes_on_adding_to_those(store):
    buffer = Buffer(store, pending := store.pending["numbers"], operator.add, insert)
    with failing(store):
        for turn in (1, 2):
            for key in range(ROOM + 7):
                buffer.add(key, key)
            await buffer.flush()
            assert (len(buffer), pending.waiting, pending.lost) == (ROOM, turn * ROOM, turn * 7)
    await buffer.flush()
    assert sorted(await stored(store)) == [2 * key for key in range(ROOM)]
    assert (len(buffer), pending.waiting, pending.lost) == (0, 0, 14)


async def test_on_a_failing_disk_denials_do_not_take_the_room_of_an_admins_action(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "MAX_WAITING", 3)
    async with open_accounts(tmp_path, "sk") as accounts:
        with failing(accounts.audit.store):
            for _ in range(5):
                accounts.audit.add_denial(Entry(action=DENIED, status=401, time=2e9))
                await accounts.flush()
            accounts.audit.add(Entry(action="DELETE", status=503, time=2e9 + 1))
    async with open_accounts(tmp_path, "sk") as accounts:
        entries = await accounts.audit.read(None, None, None, 9)
    assert [(entry.action, entry.count) for entry in entries] == [("DELETE", 1), (DENIED, 5)]


def test_a_file_that_cannot_be_made_stops_the_start_with_the_first_cause(tmp_path):
    (tmp_path / "taken").touch()
    store = Store(tmp_path / "taken" / "numbers.sqlite", Schema("numbers", []), lambda _: IDLE_S)
    with contextlib.closing(store), pytest.raises(SetupError, match=r"cannot use .*numbers.sqlite: .*File exists"):
        store.load(lambda database: database.execute("SELECT 1"))


def test_a_deleted_row_leaves_the_file(store):
    store.submit(functools.partial(insert, number="hunter2 " * 2000)).result()
    store.submit(lambda database: database.execute("DELETE FROM numbers")).result()
    with contextlib.closing(sqlite3.connect(store.path)) as database:
        database.execute("PRAGMA wal_checkpoint")
    assert b"hunter2" not in store.path.read_bytes()
