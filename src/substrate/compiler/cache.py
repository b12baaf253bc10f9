"""The cache of built files. An entry is named by a hash of all that it was made from, and is either whole or absent."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from substrate.core.building import begin_building
from substrate.core.errors import SetupError
from substrate.core.folders import cache_folder


def cached(kind: str, ingredients: Iterable[str], make: Callable[[Path], object]) -> Path:
    """The file that `make` writes, made now unless an earlier process finished it."""
    key = hashlib.sha256("\0".join(ingredients).encode(errors="surrogateescape")).hexdigest()[:32]
    path = cache_folder() / kind / key
    try:
        if not _is_whole(path):
            begin_building()
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not _is_whole(path):
                    _make(path, make)
    except OSError as error:
        cause = f"cannot write to the cache in {cache_folder()}: {error.strerror}"
        raise SetupError(f"{cause}; XDG_CACHE_HOME chooses another place", code="storage_failed") from error
    return path


def content_digest(path: Path) -> str:
    """A file's SHA-256, remembered for as long as the file is untouched, since a checkpoint takes long to read."""

    def digest() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    identity = path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    try:
        return cached("digests", map(str, identity), lambda out: out.write_text(digest())).read_text()
    except SetupError:  # a node with a full disk can still hand a model to the Grid
        return digest()


def _is_whole(path: Path) -> bool:
    """The size is written last. It also shows an entry that was cut short later, by a copy for example."""
    try:
        return path.with_suffix(".size").read_bytes() == b"%d" % path.stat().st_size
    except FileNotFoundError:
        return False


def _make(path: Path, make: Callable[[Path], object]) -> None:
    partial = path.with_suffix(".partial")
    try:
        make(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        path.with_suffix(".size").write_bytes(b"%d" % path.stat().st_size)
    finally:
        partial.unlink(missing_ok=True)
