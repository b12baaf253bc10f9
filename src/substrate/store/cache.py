"""The cache of built files. An entry is named by a hash of all that it was made from, and is checked at each use."""

import contextlib
import ctypes
import errno
import hashlib
import mmap
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.core.folders import cache_folder
from substrate.core.progress import begin_building

_LIBC = ctypes.CDLL(None, use_errno=True)
_MADV_POPULATE_READ = 22
_PIECE_BYTES = 2**25  # of a file that are resident while it is checked
_QUICK_BYTES = 2**22  # of a file that is hashed sooner than that is looked up
_USED = ContextVar[set[str]]("entries that were used")


def cached(
    kind: str,
    ingredients: Iterable[str],
    make: Callable[[Path], object],
    others: Callable[[Path], Iterable[Path]] = lambda _: (),
) -> Path:
    """The file that `make` writes, made now unless the cache has it undamaged.

    Where `make` writes more files into the cache, `others` lists them, and they are checked with it.
    """
    key = hashlib.sha256("\0".join(ingredients).encode(errors="surrogateescape")).hexdigest()[:32]
    path = cache_folder() / kind / key
    try:
        if not _is_whole(path):
            if not path.with_suffix(".sums").exists():  # a server must not wait for the lock of a build
                begin_building()
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not _is_whole(path):
                    _discard(path)
                    begin_building()
                    _make(path, make, others)
    except OSError as error:
        cause = f"cannot write to the cache in {cache_folder()}: {error.strerror}"
        raise SetupError(f"{cause}; XDG_CACHE_HOME chooses another place", code="storage_failed") from error
    _USED.get(set()).add(f"{kind}/{key}")
    with contextlib.suppress(OSError):  # the cache may be read-only
        os.utime(path.with_suffix(".sums"))  # its time is that of the entry's last use
    return path


def cached_folder(kind: str, ingredients: Iterable[str], fill: Callable[[Path], object]) -> Path:
    """Its entry is an empty mark, which is made once the folder beside it is whole."""

    def make(mark: Path) -> None:
        shutil.rmtree(folder := mark.with_suffix(".files"), ignore_errors=True)
        try:
            fill(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        mark.touch()

    def members(mark: Path) -> list[Path]:
        return [path for path in mark.with_suffix(".files").rglob("*") if path.is_file()]

    return cached(kind, ingredients, make, members).with_suffix(".files")


@contextlib.contextmanager
def noting_entries(entries: set[str]) -> Iterator[None]:
    """Adds each entry that this thread uses, as KIND/KEY."""
    token = _USED.set(entries)
    try:
        yield
    finally:
        _USED.reset(token)


def is_undamaged(file: Path) -> bool:
    """Whether the entry that it belongs to is as it was made. Nothing is known against a file outside the cache."""
    if not file.is_relative_to(cache_folder()):
        return True
    kind, name, *_ = file.relative_to(cache_folder()).parts
    return _is_whole(cache_folder() / kind / name.partition(".")[0])


def content_digest(path: Path) -> str:
    """A file's SHA-256, remembered for as long as the file is untouched, since a checkpoint takes long to read."""
    return _remembered(path)[0]


def identity_of(path: Path) -> str:
    """It changes when the file is written or replaced."""
    stat = path.stat()
    return "\0".join(map(str, (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)))


def has_digest(path: Path, digest: str) -> bool:
    """Unlike `content_digest`, this reads the file again, and so finds damage that left its times as they were."""
    try:
        return _remembered(path) == [digest, checksum(path)]
    except OSError:
        return False


def checksum(path: Path) -> str:
    """XXH3, which runs about as fast as memory. The file is read through a mapping, as a program reads its weights, so
    that the kernel caches it in huge pages."""
    hasher, size = xxhash.xxh3_128(), path.stat().st_size
    for start in range(0, size, _PIECE_BYTES):
        hasher.update(_read_in(map_file(path, start, min(_PIECE_BYTES, size - start))))
    return hasher.hexdigest()


def checksum_of_mapping(mapping: NDArray[np.uint8]) -> str:
    """It is resident afterwards."""
    return xxhash.xxh3_128_hexdigest(_read_in(mapping))


def map_file(path: Path, start: int = 0, size: int = 0) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        mapping = np.frombuffer(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ, offset=start), np.uint8)
    _advise(mapping, mmap.MADV_HUGEPAGE)  # a kernel without huge pages is only slower
    return mapping


def _read_in(mapping: NDArray[np.uint8]) -> memoryview:
    """A page that the disk cannot give, or that was cut off the file, is an OSError here. Touching it is a SIGBUS."""
    if _advise(mapping, _MADV_POPULATE_READ) and ctypes.get_errno() == errno.EFAULT:
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    return mapping.data


def _advise(mapping: NDArray[np.uint8], advice: int) -> int:
    """Python's own `madvise` would keep the GIL while the disk is read."""
    return int(_LIBC.madvise(ctypes.c_void_p(mapping.ctypes.data), ctypes.c_size_t(len(mapping)), advice))


def _remembered(path: Path) -> list[str]:
    """Its SHA-256, and its checksum at that time."""

    def both() -> str:
        with path.open("rb") as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {checksum(path)}"

    if path.stat().st_size <= _QUICK_BYTES:
        return both().split()
    try:
        return cached("hashes", [identity_of(path)], lambda out: out.write_text(both())).read_text().split()
    except SetupError:  # a node with a full disk can still hand a model to the Grid
        return both().split()


def _is_whole(path: Path) -> bool:
    """An entry's list of checksums is written last, so one without it was never finished."""
    with _ignoring_damage():
        sums = sums_of(path)
        return path in sums and all(checksum(file) == each for file, each in sums.items())
    return False


def _discard(path: Path) -> None:
    """Only under the entry's lock, or it could delete what another process has just made again."""
    files = [listed := path.with_suffix(".sums")]
    with _ignoring_damage():
        files += sums_of(path)
    if listed.exists() and path.exists():  # or it was deleted, which is allowed
        log.warning("%s is damaged, and is made again", path)
    for file in files:
        file.unlink(missing_ok=True)


def sums_of(path: Path) -> dict[Path, str]:
    sums = msgspec.json.decode(path.with_suffix(".sums").read_bytes(), type=dict[str, str])
    return {cache_folder() / name: each for name, each in sums.items() if ".." not in name and name[:1] != "/"}


@contextlib.contextmanager
def _ignoring_damage() -> Iterator[None]:
    """Running out of descriptors or memory says nothing about a file."""
    try:
        yield
    except (OSError, ValueError, msgspec.DecodeError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise


def _make(path: Path, make: Callable[[Path], object], others: Callable[[Path], Iterable[Path]]) -> None:
    partial = path.with_suffix(".partial")
    try:
        make(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        sums = {str(each.relative_to(cache_folder())): checksum(each) for each in (path, *others(path))}
        partial.write_bytes(msgspec.json.encode(sums))
        partial.replace(path.with_suffix(".sums"))
    finally:
        partial.unlink(missing_ok=True)
