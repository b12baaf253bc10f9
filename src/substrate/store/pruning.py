"""What the cache holds and for whom, and freeing the rest.

Servers may share a cache, so each writes a *claim* into it: the entries that its models need. A claim holds while its
server runs, and after that for as long as its data folder is there.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from substrate.core.folders import cache_folder
from substrate.core.locks import alone_in, working_in
from substrate.store.cache import sums_of

_CLAIMS = "claims"
_PRIVATE_COPIES = "onnx"  # which their servers delete


class _Claimed(msgspec.Struct):
    data_dir: str
    inode: int  # of that folder, since each container may have its own under one path
    models: dict[str, list[str]]


@dataclass
class CacheEntry:
    paths: list[Path] = field(default_factory=list)
    bytes: int = 0
    used: float = 0.0


class Claim:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir, self._running = data_dir, contextlib.ExitStack()
        self._written: tuple[Path, bytes] | None = None

    def write(self, models: Mapping[str, Collection[str]]) -> None:
        """Serving does not depend on it."""
        with contextlib.suppress(OSError):
            claimed = _Claimed(
                str(self._data_dir), self._data_dir.stat().st_ino, {x: sorted(models[x]) for x in models}
            )
            name = hashlib.sha256(os.fsencode(f"{claimed.inode} {claimed.data_dir}")).hexdigest()[:32]
            path, text = cache_folder() / _CLAIMS / name, json.dumps(msgspec.to_builtins(claimed)).encode()
            if self._written != (path, text) or not path.exists():
                self._running.close()
                self._running.enter_context(working_in(path))
                path.with_suffix(".partial").write_bytes(text)
                path.with_suffix(".partial").replace(path)
                self._written = path, text

    def close(self) -> None:
        self._running.close()


def building() -> contextlib.AbstractContextManager[None]:
    """Meanwhile nothing is pruned, since what is being built has no claim yet."""
    return working_in(cache_folder() / "entries")


def list_entries() -> dict[str, CacheEntry]:
    """By KIND/KEY. An entry is all the files whose names begin with its key."""
    entries: dict[str, CacheEntry] = {}
    for path in cache_folder().glob("*/*"):
        if path.parent.name != _CLAIMS:
            entry = entries.setdefault(_entry_of(path), CacheEntry())
            entry.paths.append(path)
            for each in (path, *path.rglob("*")) if path.is_dir() else (path,):
                with contextlib.suppress(FileNotFoundError):  # it is being built
                    entry.bytes += (stat := each.lstat()).st_blocks * 512
                    entry.used = max(entry.used, stat.st_mtime)
    return entries


def list_needs() -> dict[tuple[str, str], set[str]]:
    """The entries of each model, by its data folder and its name."""
    needs: dict[tuple[str, str], set[str]] = {}
    for claimed in _claims():
        for name, entries in claimed.models.items():
            needs.setdefault((claimed.data_dir, name), set()).update(*map(_with_its_members, entries))
    return needs


def is_private_copy(entry: str) -> bool:
    return entry.startswith(f"{_PRIVATE_COPIES}/")


def unneeded(entries: Mapping[str, CacheEntry]) -> list[CacheEntry]:
    """Least recently used first."""
    needed = {entry for each in list_needs().values() for entry in each}
    spare = (entry for name, entry in entries.items() if name not in needed and not is_private_copy(name))
    return sorted(spare, key=lambda entry: entry.used)


def trim(limit_bytes: int) -> bool:
    """False if it has to wait for a build."""
    return sum(entry.bytes for entry in list_entries().values()) <= limit_bytes or prune(limit_bytes) is not None


def prune(limit_bytes: int) -> int | None:
    """Deletes what no model needs until the cache is so small. Returns the bytes freed, or None during a build."""
    with alone_in(cache_folder() / "entries") as is_alone:
        if not is_alone:
            return None
        entries = list_entries()
        left = whole = sum(entry.bytes for entry in entries.values())
        for entry in unneeded(entries):
            if left <= limit_bytes and limit_bytes:
                break
            for path in sorted(entry.paths, key=lambda path: path.suffix != ".sums"):  # without which it is no entry
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
            left -= entry.bytes
        return whole - left


def _claims() -> Iterator[_Claimed]:
    """Deletes those that hold no longer."""
    for path in (cache_folder() / _CLAIMS).glob("?" * 32):
        try:
            claimed = msgspec.convert(json.loads(path.read_bytes()), _Claimed)
        except (FileNotFoundError, ValueError):
            continue
        with alone_in(path) as has_stopped:
            if has_stopped and _is_gone(claimed):
                path.unlink(missing_ok=True)
                path.with_suffix(".lock").unlink(missing_ok=True)
                continue
        yield claimed


def _is_gone(claimed: _Claimed) -> bool:
    try:
        return Path(claimed.data_dir).stat().st_ino != claimed.inode
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)


def _with_its_members(entry: str) -> set[str]:
    """Triton's files lie apart from the entry that lists them."""
    with contextlib.suppress(OSError, ValueError):
        return {entry, *map(_entry_of, sums_of(cache_folder() / entry))}
    return {entry}


def _entry_of(path: Path) -> str:
    kind, name, *_ = path.relative_to(cache_folder()).parts
    return f"{kind}/{name.partition('.')[0]}"
