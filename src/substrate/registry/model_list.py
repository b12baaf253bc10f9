"""The list of models that outlives the server: what its start declares, under what was changed while it ran."""

import contextlib
import json
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.registry.listing import Listing
from substrate.store.database import open_database, read_sql

_MIGRATIONS = [read_sql(__package__, "models_1")]


class ModelList:
    """Its calls wait for the disk."""

    def __init__(self, folder: Path, declared: Mapping[str, Listing], origins: Mapping[str, str]) -> None:
        """`origins` has the file and the table of each model that a file declares."""
        self._path, self.declared, self.origins = folder / "models.sqlite", declared, origins
        self.still_private: dict[str, Listing] = {}  # edited declarations, with the tenant that was stored
        self._outdated: list[str] = []

    def stored(self) -> dict[str, Listing]:
        """A swap holds until the declaration that it replaced is edited, since that edit is the newer wish."""
        listings = {}
        for name, listing, replaces in self._run("SELECT name, listing, replaces FROM models ORDER BY rowid"):
            if name in self.declared and not (replaces and _is_unedited(self._decode(replaces), self.declared[name])):
                self._outdated.append(name)
                if self.declared[name].tenant is None and (tenant := self._decode(listing).tenant):
                    self.still_private[name] = replace(self.declared[name], tenant=tenant)
            else:
                listings[name] = self._decode(listing)
        return listings

    def drop_outdated(self) -> None:
        """Once the edited declarations have loaded, so that a slip in one loses nothing."""
        for name in self._outdated:
            log.warning("%s: its declaration has changed, and replaces what `substrate models add` stored", name)
            if name in self.still_private:
                self.put(name, self.still_private[name])
            else:
                self.remove(name)

    def put(self, name: str, listing: Listing) -> None:
        self._run(
            "INSERT INTO models VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET listing = ?2, replaces = ?3",
            *(name, _encode(listing), _encode(self.declared[name]) if name in self.declared else None),
        )

    def remove(self, name: str) -> None:
        self._run("DELETE FROM models WHERE name = ?", name)

    def _run(self, statement: str, *values: str | None) -> list[Any]:
        try:
            with contextlib.closing(open_database(self._path, _MIGRATIONS)) as database:
                database.execute("PRAGMA synchronous = FULL")
                return database.execute(statement, values).fetchall()
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot use {self._path}: {error}", status=500, code="storage_failed") from error

    def _decode(self, text: str) -> Listing:
        try:
            return msgspec.convert(json.loads(text), Listing)
        except (ValueError, msgspec.ValidationError) as error:
            raise SetupError(f"{self._path} is damaged ({error}); move it away to start with an empty one") from error


class FrozenModelList(ModelList):
    """In a Grid, whose own list takes the changes. What this one has is carried over to that, and stays as it is."""

    def put(self, name: str, listing: Listing) -> None:
        pass

    def remove(self, name: str) -> None:
        pass


def _is_unedited(then: Listing, now: Listing) -> bool:
    """A source that has been deleted since is no longer a whole path."""
    return then == now or (then.source.endswith(f"/{Path(now.source)}") and then == replace(now, source=then.source))


def _encode(listing: Listing) -> str:
    return json.dumps(msgspec.to_builtins(listing))  # which can spell a path that is not UTF-8
