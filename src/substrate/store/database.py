"""Opens a database, and brings it to the newest format. The format's version is SQLite's `user_version`."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from substrate.core.errors import SetupError

_MAX_CHECKED_BYTES = 64 * 2**20  # reading all of a larger file would hold up the start
_COLUMNS = "SELECT t.name, c.name FROM sqlite_schema AS t, pragma_table_info(t.name) AS c WHERE t.type = 'table'"


def read_sql(package: str, name: str) -> str:
    return (files(package) / "sql" / f"{name}.sql").read_text()


def open_database(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """`migrations[n]` is the SQL that turns format n into format n + 1. A released one is never edited.

    Raises SetupError if the file is unusable, and then has not written to it; and OperationalError or OSError for
    trouble that may pass.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    _check(path, migrations)
    database = sqlite3.connect(path, timeout=5, isolation_level=None, check_same_thread=False)
    try:
        # A killed process loses nothing that was committed; a power cut may lose the last commits, but no more.
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute("PRAGMA journal_size_limit = 8388608")
        database.execute("PRAGMA secure_delete = ON")  # a row may hold a password
        with database:
            database.execute("BEGIN IMMEDIATE")
            _migrate(database, migrations)
    except BaseException:
        database.close()
        raise
    return database


def open_for_reading(path: Path) -> sqlite3.Connection:
    """Readers never hold up the writer."""
    database = _connect(path, "ro")
    database.row_factory = sqlite3.Row
    return database


def damaged(path: Path, sign: object) -> SetupError:
    return SetupError(f"{path} is damaged ({sign}); restore it from a backup, or move it away to start without it")


def _check(path: Path, migrations: Sequence[str]) -> None:
    # As it closes, a writer would fold a killed server's log into the file. A reader would leave an empty log behind.
    mode = "ro" if path.with_name(f"{path.name}-wal").exists() else "rw"
    try:
        with contextlib.closing(_connect(path, mode)) as database:
            database.execute("BEGIN")
            if (version := _version(database)) > len(migrations):
                raise SetupError(
                    f"{path} has format {version}, from a newer Substrate; this one reads up to {len(migrations)}"
                )
            columns = set(database.execute(_COLUMNS))
            if version < 0 or (not _columns_after(migrations[:version]) <= columns if version else columns):
                raise damaged(path, f"its tables are not those of format {version}")
            is_small = path.stat().st_size <= _MAX_CHECKED_BYTES
            if is_small and database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise damaged(path, "it fails SQLite's quick_check")
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)  # Python's own errors have none
        if isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR:  # a lock, or the disk
            raise
        raise damaged(path, error) from error
    except UnicodeDecodeError as error:  # in SQLite's own message, which quotes the file
        raise damaged(path, "its list of tables is not text") from error


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True, timeout=5)


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _columns_after(migrations: Sequence[str]) -> set[tuple[str, str]]:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        _migrate(database, migrations)
        return set(database.execute(_COLUMNS))


def _migrate(database: sqlite3.Connection, migrations: Sequence[str]) -> None:
    for number in range(_version(database), len(migrations)):
        for statement in _statements(migrations[number]):
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {number + 1}")


def _statements(script: str) -> Iterator[str]:
    """One at a time, since `executescript` would commit first."""
    statement = ""
    for line in script.splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            yield statement
            statement = ""
    yield statement
