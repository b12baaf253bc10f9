"""The files of an ONNX model, and the private copy of them that a served version runs from."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from substrate.core.errors import SetupError
from substrate.core.folders import cache_folder
from substrate.store.cache import checksum, content_digest

# How protobuf spells the key of a tensor's entry in `external_data`, and then the length of its value.
_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_PIECE_BYTES, _MAX_ENTRY_BYTES = 2**20, 2**15


def files_of(path: Path) -> list[Path]:
    """It, and then the files of weights that it names. Those that lie outside its folder are left out."""
    # Hugging Face's cache has a folder of links, which all lead into one other folder.
    folders = path.parent.resolve(), path.resolve().parent
    relative = (name for name in _locations(path) if not name.is_absolute())
    named = {path.parent / name for name in relative if ".." not in Path(os.path.normpath(name)).parts}
    present = sorted(filter(os.path.isfile, named - {path}))
    return [path, *(each for each in present if any(map(each.resolve().is_relative_to, folders)))]


def digest_of(path: Path) -> str:
    return "".join(map(content_digest, files_of(path)))


def checksums_of(path: Path) -> list[str]:
    """Unlike a digest, they are not remembered, so they also show damage that left the file's times as they were."""
    return list(map(checksum, files_of(path)))


@dataclass(frozen=True, slots=True)
class OnnxFile:
    path: Path
    checksums: list[str]
    original: Path | None = None  # that it is a copy of

    @staticmethod
    def at(path: Path, original: Path | None = None) -> "OnnxFile":
        return OnnxFile(path.absolute(), checksums_of(path), original)

    @property
    def is_whole(self) -> bool:
        return self.path.exists() and checksums_of(self.path) == self.checksums


class Copy:
    """Of a model's files, in the cache, for as long as anything refers to it.

    ONNX Runtime maps weights from their files, and reads all again after an eviction or a crash. So without a copy,
    writing a new version over the old would change its answers or stop it.
    """

    def __init__(self, original: Path) -> None:
        with _writing(original):
            self.path = self._new_folder(cache_folder() / "onnx").absolute() / original.name
        fill_copy(original, self.path)

    def _new_folder(self, parent: Path) -> Path:
        """A folder is locked while it is in use, so one that is not was left by a server that was killed."""
        parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.callback(_lock(parent, fcntl.LOCK_EX))
            for left in parent.iterdir():
                with contextlib.suppress(OSError):
                    _remove(left, _lock(left, fcntl.LOCK_EX | fcntl.LOCK_NB))
            folder = Path(tempfile.mkdtemp(dir=parent))
            weakref.finalize(self, _remove, folder, _lock(folder, fcntl.LOCK_EX))
        return folder


def fill_copy(original: Path, copy: Path) -> None:
    with _writing(original):
        for each in files_of(original):
            target = copy.parent / each.relative_to(original.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(each, target)


@contextlib.contextmanager
def _writing(original: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot copy {original} to the cache in {cache_folder()}: {error.strerror}"
        raise SetupError(f"{cause}; XDG_CACHE_HOME chooses another place", code="storage_failed") from error


def _locations(path: Path) -> set[Path]:
    """The server parses no model, and a match that is no such entry names no file."""
    names, piece = set[bytes](), b""
    with path.open("rb") as file:
        while more := file.read(_PIECE_BYTES):
            piece = piece[-_MAX_ENTRY_BYTES:] + more
            for found in _LOCATION.finditer(piece):
                if (end := found.end() + found[1][0] % 128 + 128 * sum(found[1][1:])) <= len(piece):
                    names.add(piece[found.end() : end])
    return {Path(os.fsdecode(name)) for name in names}


def _lock(folder: Path, operation: int) -> Callable[[], None]:
    """Returns what unlocks it."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptor, operation)
        return stack.pop_all().close


def _remove(folder: Path, unlock: Callable[[], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    unlock()
