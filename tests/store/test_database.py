"""Formats: an earlier one is migrated, and a later or a damaged file is refused as it is."""

import contextlib
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.core.errors import SetupError
from substrate.store import database as databases
from substrate.store.database import open_database
from substrate.store.store import IDLE_S, Schema, Store

FIRST = "CREATE TABLE t (a);\nCREATE INDEX by_a ON t (a);\nINSERT INTO t VALUES (1);\n"
SECOND = "ALTER TABLE t ADD b;\n"
PAGE = 4096


def run(path, migrations, statement):
    with contextlib.closing(open_database(path, migrations)) as database:
        return database.execute(statement).fetchall()


def written(folder):
    """All but SQLite's index of its log, which every reader makes anew."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("-shm")}


def assert_refused(path, words):
    before = written(path.parent)
    with pytest.raises(SetupError, match=words) as raised:
        open_database(path, [FIRST])
    assert raised.value.message.startswith(str(path))
    assert written(path.parent) == before


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "file"
    numbers = "WITH RECURSIVE n (i) AS (SELECT 2 UNION SELECT i + 1 FROM n WHERE i < 1000) SELECT i FROM n"
    run(path, [FIRST], f"INSERT INTO t {numbers}")
    return path.read_bytes()


def test_a_file_is_migrated_whole_or_not_at_all(tmp_path):
    run(path := tmp_path / "file", [FIRST], "INSERT INTO t VALUES (2)")
    with pytest.raises(sqlite3.OperationalError):
        open_database(path, [FIRST, SECOND, "DELETE FROM t;\nnot SQL"])
    assert run(path, [FIRST], "SELECT * FROM t") == [(1,), (2,)]
    assert run(path, [FIRST, SECOND, "UPDATE t SET b = -a"], "SELECT * FROM t") == [(1, -1), (2, -2)]


@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
def test_a_later_format_is_refused_and_left_as_it_is(tmp_path, journal):
    run(tmp_path / "file", [FIRST, SECOND], f"PRAGMA journal_mode = {journal}")
    assert_refused(tmp_path / "file", "format 2, from a newer Substrate")


def test_so_is_one_whose_server_was_killed_with_the_migration_still_in_its_log(tmp_path):
    run(path := tmp_path / "live" / "file", [FIRST], "SELECT 1")
    with contextlib.closing(open_database(path, [FIRST, SECOND])):
        shutil.copytree(path.parent, tmp_path / "killed")
    assert_refused(tmp_path / "killed" / "file", "format 2, from a newer Substrate")


@pytest.mark.parametrize("version", [-1, 0, 1])
def test_another_programs_database_is_refused(tmp_path, version):
    with contextlib.closing(sqlite3.connect(tmp_path / "file")) as database:
        database.executescript(f"CREATE TABLE theirs (a); PRAGMA user_version = {version}")
    assert_refused(tmp_path / "file", "damaged .its tables are not those of format")


@pytest.mark.parametrize(
    "harm",
    [
        lambda data: b"not a database, though long enough to have a header",
        lambda data: data[:-PAGE],
        lambda data: data[:-PAGE] + bytes(PAGE),
        lambda data: data.replace(b"CREATE TABLE", b"CREATE T\xffBLE"),
    ],
    ids=["text", "cut short", "a page of zeros", "its schema"],
)
def test_a_damaged_file_is_refused_and_left_as_it_is(tmp_path, whole, harm):
    (tmp_path / "file").write_bytes(harm(whole))
    assert_refused(tmp_path / "file", "is damaged .*; restore it")


@given(
    st.one_of(st.integers(0, 120), st.integers(PAGE - 120, PAGE + 20), st.integers(0, 6 * PAGE)), st.binary(min_size=1)
)
def test_whatever_is_overwritten_a_file_can_be_used_or_is_refused_as_it_is(whole, at, junk):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "file")).write_bytes(data := whole[:at] + junk + whole[at + len(junk) :])
        try:
            assert run(path, [FIRST], "UPDATE t SET rowid = rowid WHERE FALSE") == []
        except SetupError:
            assert written(path.parent) == {"file": data}


def test_damage_in_a_file_too_large_to_check_stops_the_start_if_the_start_meets_it(tmp_path, whole, monkeypatch):
    monkeypatch.setattr(databases, "_MAX_CHECKED_BYTES", PAGE)
    (path := tmp_path / "file").write_bytes(data := whole[:PAGE] + bytes(len(whole) - PAGE))
    with pytest.raises(SetupError, match="is damaged"):
        Store(
            path, Schema("numbers", [FIRST]), lambda database: database.execute("DELETE FROM t WHERE a < 5") and IDLE_S
        )
    assert path.read_bytes() == data
