"""The list of models that outlives the server: what its start declares, under what was changed while it ran."""

import contextlib
import json
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.registry.listing import Listing
from substrate.registry.places import Places, set_aside
from substrate.store.backup import COPIES
from substrate.store.database import open_database, read_sql

T = TypeVar("T")
_Statement = tuple[str, *tuple[str | None, ...]]  # and its values

_MIGRATIONS = [read_sql(__package__, f"models_{number}") for number in (1, 2)]


class ModelList:
    """Its calls wait for the disk."""

    copies_sources = True  # that are added from this machine

    def __init__(self, folder: Path, declared: Mapping[str, Listing], origins: Mapping[str, str]) -> None:
        """`origins` has the file and the table of each model that a file declares."""
        self._path, self.declared, self.origins = folder / "models.sqlite", declared, origins
        self.still_private: dict[str, Listing] = {}  # edited declarations, with the tenant that was stored
        self._outdated: list[str] = []
        self._added: set[str] = set()
        self._places: dict[str, tuple[Places, Places]] = {}  # as they were named, and as they are for good

    def stored(self) -> dict[str, Listing]:
        """A swap holds until the declaration that it replaced is edited, since that edit is the newer wish."""
        if not self._path.exists():
            set_aside(self._path.with_name(COPIES))
        listings, rows = {}, self._run("SELECT name, named, places FROM places")
        self._places = {name: (self._places_in(named), self._places_in(places)) for name, named, places in rows}
        for name, listing, replaces in self._run("SELECT name, listing, replaces FROM models ORDER BY rowid"):
            if name in self.declared and not (
                replaces and _is_unedited(self._decode(replaces, Listing), self.declared[name])
            ):
                self._outdated.append(name)
                if self.declared[name].tenant is None and (tenant := self._decode(listing, Listing).tenant):
                    self.still_private[name] = replace(self.declared[name], tenant=tenant)
            else:
                listings[name] = self._decode(listing, Listing)
        self._added = {*listings, *self._outdated}
        return listings

    def places_of(self, name: str, listing: Listing) -> Places:
        """Those that it had at its last load, unless it names other sources now."""
        named, places = self._places.get(name, (None, None))
        return places if places and named == Places.of(listing) else Places.of(listing)

    def all_places(self) -> list[str]:
        return [place for _, places in list(self._places.values()) for place in places if place]

    def note_start(self, loaded: Mapping[str, tuple[Listing, Places]]) -> None:
        """Once the edited declarations have loaded, so that a slip in one loses nothing."""
        self._drop_outdated()
        try:
            listed = {*self.declared, *(name for (name,) in self._run("SELECT name FROM models"))}
            for name in self._places.keys() - listed:
                self.remove(name)
            for name, (listing, places) in loaded.items():
                if self.places_of(name, listing) != places and (self.copies_sources or name not in self._added):
                    self._write(name, listing, places)
        except SetupError as error:
            log.warning("%s; a later start may serve other commits of its models", error.message)

    def _drop_outdated(self) -> None:
        for name in self._outdated:
            log.warning(
                "%s: its declaration has changed, and replaces what `substrate models add` stored, and its copy", name
            )
            if name in self.still_private:
                self.put(name, self.still_private[name], Places.of(self.still_private[name]))
            else:
                self.remove(name)

    def put(self, name: str, listing: Listing, places: Places) -> None:
        replaces = _encode(self.declared[name]) if name in self.declared else None
        statement = "INSERT INTO models VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET listing = ?2, replaces = ?3"
        self._write(name, listing, places, (statement, name, _encode(listing), replaces))

    def remove(self, name: str) -> None:
        self._run_all(*((f"DELETE FROM {table} WHERE name = ?", name) for table in ("models", "places")))
        self._places.pop(name, None)

    def _write(self, name: str, listing: Listing, places: Places, *others: _Statement) -> None:
        """A copy's path is stored from the data folder on, so that the folder can move."""
        named, folder = Places.of(listing), f"{self._path.parent.absolute()}/"
        stored = places.mapped(lambda x: f"./{x.removeprefix(folder)}" if x.startswith(f"{folder}{COPIES}/") else x)
        self._run_all(*others, ("REPLACE INTO places VALUES (?, ?, ?)", name, json.dumps(named), json.dumps(stored)))
        self._places[name] = named, places

    def _run(self, statement: str) -> list[Any]:
        return self._run_all((statement,))

    def _run_all(self, *statements: _Statement) -> list[Any]:
        """In one transaction. Returns the rows of the last."""
        try:
            with contextlib.closing(open_database(self._path, _MIGRATIONS)) as database:
                database.execute("PRAGMA synchronous = FULL")
                with database:
                    database.execute("BEGIN")
                    return [database.execute(text, values).fetchall() for text, *values in statements][-1]
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot use {self._path}: {error}", status=500, code="storage_failed") from error

    def _places_in(self, text: str) -> Places:
        folder = self._path.parent.absolute()
        return self._decode(text, Places).mapped(lambda x: str(folder / x) if x.startswith("./") else x)

    def _decode(self, text: str, shape: type[T]) -> T:
        try:
            return msgspec.convert(json.loads(text), shape)
        except (ValueError, msgspec.ValidationError) as error:
            raise SetupError(f"{self._path} is damaged ({error}); move it away to start with an empty one") from error


class FrozenModelList(ModelList):
    """In a Grid, whose own list takes the changes. What this one has is carried over to that, and stays as it is."""

    copies_sources = False

    def put(self, name: str, listing: Listing, places: Places) -> None:
        pass

    def remove(self, name: str) -> None:
        pass


def _is_unedited(then: Listing, now: Listing) -> bool:
    """A source that has been deleted since is no longer a whole path."""
    return then == now or (then.source.endswith(f"/{Path(now.source)}") and then == replace(now, source=then.source))


def _encode(listing: Listing) -> str:
    return json.dumps(msgspec.to_builtins(listing))  # which can spell a path that is not UTF-8
