"""Where a model's files are for good: at a commit on Hugging Face, or in a copy in the data folder."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock

from substrate.backends.onnx.files import files_of
from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.core.progress import Progress, begin_building
from substrate.core.references import Reference
from substrate.models.checkpoint import Checkpoint
from substrate.models.gguf.checkpoint import parts_at
from substrate.models.policies import named_files
from substrate.models.sources import file_of
from substrate.models.voices import config_beside
from substrate.registry.blueprints.vision import ready_files
from substrate.registry.listing import Listing
from substrate.store.cache import content_digest

_QUICK_BYTES = 2**25  # that a server copies by itself
_UNFINISHED = ".copying-"
_OURS = re.compile(rf"[0-9a-f]{{32}}|\{_UNFINISHED}\w+")  # a data folder may have had a `sources` of its owner's


class Places(NamedTuple):
    source: str
    draft: str | None

    @staticmethod
    def of(listing: Listing) -> "Places":
        return Places(listing.source, listing.draft)

    @property
    def commit(self) -> str | None:
        return reference.commit if (reference := Reference.parse(self.source)) else None

    def mapped(self, change: Callable[[str], str]) -> "Places":
        return Places(change(self.source), self.draft and change(self.draft))

    def renaming(self, text: str, named: "Places") -> str:
        """A message speaks of sources as the operator gave them."""
        for place, name in zip(self, named, strict=True):
            text = text.replace(place, name) if place and name else text
        return text


def files_at(pinned: str) -> tuple[dict[str, Path], str]:
    """Those that a model may read, by their names; and the name of the one that is its source, if that is no folder."""
    if not (file := file_of(pinned)):
        files = (checkpoint := Checkpoint.open(pinned)).files() | named_files(checkpoint)
        if ready := checkpoint.ready_onnx():
            files = {x: path for x, path in files.items() if ".safetensors" not in x} | ready_files(checkpoint, ready)
        return files, ""
    paths = files_of(file) if file.suffix.lower() == ".onnx" else parts_at(pinned, file)
    paths = [*paths, config] if (config := config_beside(file)) else paths
    return {os.path.relpath(path, file.parent): path for path in paths}, paths[0].name


def name_for(digests: Mapping[str, str]) -> str:
    """Of a folder with these files."""
    return hashlib.sha256(msgspec.json.encode(digests, order="sorted")).hexdigest()[:32]


def keep(place: str, copies: Path, progress: Progress) -> str:
    """The place of its copy, which is made unless there is a whole one. A copy's folder is named after its contents."""
    try:
        if (path := Path(place)).is_relative_to(copies):
            if not _is_whole(copies / path.relative_to(copies).parts[0]):
                raise SetupError(f"{place}: its copy in the data folder is damaged or gone; add it again")
            return place
        files, main = files_at(place)
        if not _is_whole(folder := copies / _name_of(files)):
            if sum(path.stat().st_size for path in files.values()) > _QUICK_BYTES:
                begin_building()
            _copy(place, files, folder, progress)
    except OSError as error:
        raise SetupError(f"cannot copy {place} to {copies}: {error.strerror}", code="storage_failed") from error
    return str(folder / main)


def delete_copies(copies: Path, needed: Collection[str]) -> None:
    """Of all but these places."""
    kept = {folder for place in needed for folder in (Path(place), *Path(place).parents)}
    for folder in _copies_in(copies) - kept:
        shutil.rmtree(folder, ignore_errors=True)


def set_aside(copies: Path) -> None:
    """For when the list of models is gone, so that nobody knows which are needed."""
    for folder in _copies_in(copies):
        (aside := copies.with_name(f"unlisted-{copies.name}")).mkdir(mode=0o700, exist_ok=True)
        if not (aside / folder.name).exists():
            log.warning(
                "the list of models is gone; an added model's copy is now %s", folder.rename(aside / folder.name)
            )


def _copies_in(copies: Path) -> set[Path]:
    return {path for path in copies.glob("*") if path.is_dir() and _OURS.fullmatch(path.name)}


def _copy(place: str, files: Mapping[str, Path], folder: Path, progress: Progress) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=_UNFINISHED) as unfinished:
        for done, (name, path) in enumerate(files.items()):
            progress("copying to the data folder", done / len(files))
            (copy := Path(unfinished, "copy", name)).parent.mkdir(parents=True, exist_ok=True)
            with shutil.copyfile(path, copy).open("rb") as file:
                os.fsync(file.fileno())
        with FileLock(folder.parent.with_name("copying.lock"), mode=0o600):  # another add may have the same files
            if not _is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                Path(unfinished, "copy").rename(folder)
    progress("copying to the data folder", 1)
    if not _is_whole(folder):
        raise SetupError(f"{place} changed while it was being read; add it once it is whole")


def _is_whole(folder: Path) -> bool:
    try:
        return _name_of({str(x.relative_to(folder)): x for x in folder.rglob("*") if x.is_file()}) == folder.name
    except FileNotFoundError:  # another add is replacing it
        return False


def _name_of(files: Mapping[str, Path]) -> str:
    return name_for({ascii(name): content_digest(path) for name, path in files.items()})
