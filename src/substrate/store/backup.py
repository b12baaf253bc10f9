"""A data folder in one file, and back. It is a zip file without compression, whose `backup.json` has its format."""

import contextlib
import json
import os
import shutil
import sqlite3
import tempfile
import time
import zipfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path, PurePosixPath

import msgspec

from substrate.core.admin_key import KEY_FILE
from substrate.core.errors import SetupError
from substrate.core.locks import NODE_LOCK, sole_use_of, working_in
from substrate.core.progress import Progress
from substrate.store.database import open_for_reading

COPIES = "sources"  # the folder of added models' files
GRID_COPIES = "models"  # and that of a Grid's
_MANIFEST, _FORMAT, _MAX_MANIFEST_BYTES = "backup.json", 1, 2**24
_UNFINISHED = ".restoring"
_DAMAGE = KeyError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile  # what zipfile raises for it


class _Manifest(msgspec.Struct):
    format: int
    files: list[str] = []


def back_up(data_dir: Path, out: Path, progress: Progress) -> None:
    """Each database is copied as it is at one instant, which holds up no writer."""
    try:
        if not (databases := sorted(path for path in data_dir.iterdir() if path.suffix == ".sqlite")):
            raise SetupError(f"{data_dir} is no server's data folder; see --data-dir")
        if out.exists() and (out.is_dir() or not _is_a_backup(out)):
            raise SetupError(f"{out} is there already, and is no backup; name another file")
        with working_in(data_dir / COPIES), tempfile.TemporaryDirectory(dir=out.parent, prefix=".backup-") as folder:
            files = {path.name: _snapshot(path, Path(folder)) for path in databases}
            files |= {str(path.relative_to(data_dir)): path for path in _other_files(data_dir)}
            (whole := Path(folder, "backup")).touch(mode=0o600)
            _write(whole, files, progress)
            whole.replace(out)
    except OSError as error:
        raise SetupError(f"cannot back up {data_dir} to {out}: {error.strerror}") from error


def restore(backup: Path, data_dir: Path, progress: Progress) -> None:
    """Nothing takes its place until all has been checked."""
    with sole_use_of(data_dir):
        unfinished = data_dir / _UNFINISHED
        try:
            if held := {path.name for path in data_dir.iterdir()} - {NODE_LOCK, _UNFINISHED, "lost+found"}:
                raise SetupError(f"{data_dir} is not empty: it has {min(held)}; move it away, or see --data-dir")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(mode=0o700)
            _unpack(backup, unfinished, progress)
            for path in list(unfinished.iterdir()):
                path.rename(data_dir / path.name)
        except OSError as error:
            raise SetupError(f"cannot restore {backup} to {data_dir}: {error.strerror}") from error
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def _snapshot(path: Path, folder: Path) -> Path:
    try:
        with (
            contextlib.closing(open_for_reading(path)) as source,
            contextlib.closing(sqlite3.connect(folder / path.name)) as copy,
        ):
            source.backup(copy)
    except sqlite3.Error as error:
        raise SetupError(f"cannot copy {path}: {error}") from error
    return folder / path.name


def _other_files(data_dir: Path) -> Iterator[Path]:
    yield from data_dir.glob(KEY_FILE)
    for name in (COPIES, GRID_COPIES):
        finished = (data_dir / name).glob("[!.]*")
        yield from sorted(path for folder in finished for path in folder.rglob("*") if path.is_file())


def _write(path: Path, files: dict[str, Path], progress: Progress) -> None:
    facts = {"format": _FORMAT, "made_by": version("substrate-inference"), "time": time.time(), "files": list(files)}
    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            archive.writestr(_MANIFEST, json.dumps(facts, indent=2))
            for done, (name, each) in enumerate(files.items()):
                progress("copying", done / len(files))
                archive.write(each, name)
        file.flush()
        os.fsync(file.fileno())
    progress("copying", 1)


def _is_a_backup(path: Path) -> bool:
    with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:
        return _MANIFEST in archive.namelist()
    return not path.stat().st_size


def _unpack(backup: Path, folder: Path, progress: Progress) -> None:
    try:
        with zipfile.ZipFile(backup) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise zipfile.BadZipFile("it has been compressed")
            with archive.open(_MANIFEST) as file:
                manifest = msgspec.json.decode(file.read(_MAX_MANIFEST_BYTES), type=_Manifest)
            if manifest.format > _FORMAT:
                raise SetupError(
                    f"{backup} has format {manifest.format}, from a newer Substrate; this one reads {_FORMAT}"
                )
            for done, name in enumerate(manifest.files):
                progress("checking and unpacking", done / len(manifest.files))
                if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                    raise zipfile.BadZipFile(f"{name!r} lies outside of its folder")
                (folder / PurePosixPath(name).parts[0] if "/" in name else folder).mkdir(mode=0o700, exist_ok=True)
                (path := Path(archive.extract(name, folder))).chmod(0o600)
                with path.open("rb") as file:
                    os.fsync(file.fileno())
    except _DAMAGE as error:
        raise SetupError(f"{backup} is damaged, or is no backup ({str(error)[:300]}); nothing was restored") from error
    progress("checking and unpacking", 1)
