"""Fetches a model's files from Hugging Face into its usual cache, one at a time and in the caller's thread."""

import contextlib
import io
import itertools
import json
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HFValidationError,
    RevisionNotFoundError,
)
from tqdm import tqdm

from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.core.progress import Progress, begin_building, silent
from substrate.core.references import Reference
from substrate.models import picks
from substrate.models.gguf.header import GgufError

_PATIENCE_S = 10
_WORTH_SHOWING = 10 * 2**20
_CONFIGS = ("config.json", "adapter_config.json")
_MAX_CONFIG_BYTES = 2**25
_MAX_REQUESTS = 200  # pull requests that are looked through for safetensors
NO_SOURCE = "is neither a folder nor a model id like HuggingFaceTB/SmolLM2-135M"


@dataclass(frozen=True)
class _Revision:
    commit: str
    files: set[str]
    is_whole: bool  # or else these are the files of an earlier download
    architecture: str | None = None  # of its GGUF files


def pin(reference: Reference, newest: bool) -> Reference:
    """With its commit, and its file's whole name. The hub is not asked if an earlier download will do."""
    if (reference.commit or not newest) and (earlier := _downloaded(reference)):
        if _is_ready_vision_model(reference, earlier):
            return Reference(reference.id, earlier.commit)
        with contextlib.suppress(SetupError):  # the file may be one that was not downloaded
            if reference.pick or picks.has_safetensors(earlier.files):
                return Reference(reference.id, earlier.commit, picks.choose(reference, earlier.files))
    if _is_ready_vision_model(reference, revision := _look_up(reference)):
        return Reference(reference.id, revision.commit)
    pick = picks.choose(reference, revision.files)
    if not pick and not picks.has_safetensors(revision.files) and picks.has_pickles(revision.files):
        raise SetupError(
            f"{reference} has only pickles, which can run code; {_instead_of_pickles(reference, revision)}"
        )
    return Reference(reference.id, revision.commit, pick)


def cached_folder(reference: Reference) -> Path | None:
    """Whatever an earlier download has left, with no network."""
    with contextlib.suppress(OSError, ValueError):
        commit = reference.commit or _ref_file(reference).read_text().strip()
        if commit and (folder := _folder_of(reference.id, commit)).is_dir():
            return folder
    return None


def snapshot(reference: Reference, names: Collection[str], progress: Progress, newest: bool) -> Path:
    """The folder of a checkpoint, with those of `names` that it has."""
    folder = cached_folder(reference) if reference.commit or not newest else None
    if folder and _has_all(reference.id, folder, names):
        return folder
    revision = _look_up(reference)
    if revision.files.isdisjoint(_CONFIGS):
        raise SetupError(f"{reference} has no config.json; name a model saved by transformers, a GGUF or an ONNX file")
    for name in revision.files.intersection(names):
        fetch_file(reference.id, revision.commit, name, progress)
    _note_absent(reference.id, revision, names)
    return _folder_of(reference.id, revision.commit)


def first_of(pinned: Reference, names: Sequence[str]) -> str | None:
    """That its repository has. The hub is asked only if the cache cannot tell."""
    for name in names:
        if isinstance(known := huggingface_hub.try_to_load_from_cache(pinned.id, name, revision=pinned.commit), str):
            return name
        if known is None:
            _note_absent(pinned.id, revision := _look_up(pinned), names)
            return next((name for name in names if name in revision.files), None)
    return None


def fetch_pick(pinned: Reference, progress: Progress, check_architecture: Callable[[str], object]) -> Path:
    """With its other parts, external weights or voice config. It comes last, so that it stands for them all."""
    assert pinned.commit and pinned.pick
    folder, parts = _folder_of(pinned.id, pinned.commit), picks.parts_of(pinned.pick)
    if not all((folder / name).exists() for name in parts):
        revision = _look_up(pinned)
        try:
            if pinned.pick.lower().endswith(".gguf") and revision.architecture not in (None, "clip"):
                check_architecture(str(revision.architecture))
        except GgufError as error:
            raise SetupError(f"{pinned}: {error}") from None
        if missing := sorted(set(parts) - revision.files):
            raise SetupError(f"{pinned}: its part {missing[0]} is missing")
        begin_building()
        beside = (f"{pinned.pick}_data", f"{pinned.pick}.data", f"{pinned.pick.rpartition('.')[0]}.data")
        others = sorted(name for name in revision.files if name.startswith(beside) or name == f"{pinned.pick}.json")
        for name in (*others, *reversed(parts)):
            fetch_file(pinned.id, pinned.commit, name, progress)
    return folder / pinned.pick


def fetch_file(source: str, revision: str, name: str, progress: Progress) -> Path:
    class Bar(tqdm):  # type: ignore[type-arg]
        """The hub library reports progress only to a tqdm. This one draws nothing, and passes it on."""

        monitor_interval = 0

        def __init__(self, **options: Any) -> None:
            options["file"] = io.StringIO()
            super().__init__(**options)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.total and self.total >= _WORTH_SHOWING:
                progress(f"downloading {name} ({self.total / 1e6:.0f} MB)", min(self.n / self.total, 1))

        def update_transfer(self, n: int) -> None:
            """With this method here, bytes on the wire get no bar of their own."""

        def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
            """Likewise."""

    try:
        return Path(huggingface_hub.hf_hub_download(source, name, revision=revision, tqdm_class=Bar))
    except Exception as error:  # the hub's, its HTTP client's or the disk's
        raise _failure(source, error, name) from error


def _is_ready_vision_model(reference: Reference, revision: _Revision) -> bool:
    """Whether it has an ONNX file, and the configs with which that answers about images."""
    files = revision.files
    has_configs = "config.json" in files and not files.isdisjoint(("preprocessor_config.json", "processor_config.json"))
    if reference.pick or not has_configs or files.isdisjoint(picks.READY_ONNX):
        return False
    path = _folder_of(reference.id, revision.commit) / "config.json"
    if not path.exists():
        fetch_file(reference.id, revision.commit, path.name, silent)
    with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        return bool(picks.vision_kind(json.loads(file.read(_MAX_CONFIG_BYTES))))
    return False


def _note_absent(id: str, revision: _Revision, names: Collection[str]) -> None:
    """As the hub's library does."""
    with contextlib.suppress(OSError):  # the cache may be read-only
        for name in set(names) - revision.files if revision.is_whole else ():
            (note := _folder_of(id, revision.commit, ".no_exist") / name).parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def _look_up(reference: Reference) -> _Revision:
    """With no hub, an earlier download."""
    try:
        info = huggingface_hub.model_info(reference.id, revision=reference.revision, timeout=_PATIENCE_S)
    except HFValidationError:
        raise SetupError(f"{reference} {NO_SOURCE}") from None
    except Exception as error:
        if not (earlier := _downloaded(reference)):
            raise _failure(str(reference), error) from error
        log.info("%s: huggingface.co did not answer, so the earlier download is used", reference)
        return earlier
    if not (commit := replace(reference, revision=info.sha).commit):
        raise SetupError(f"{reference}: the hub names no commit for it")
    if not reference.commit:
        with contextlib.suppress(OSError):  # files are fetched by their commit, so the library would not note it
            _ref_file(reference).parent.mkdir(parents=True, exist_ok=True)
            (new := _ref_file(reference).with_name(f".{secrets.token_hex(8)}")).write_text(commit)
            new.replace(_ref_file(reference))
    files = {file.rfilename for file in info.siblings or () if ".." not in file.rfilename and file.rfilename[:1] != "/"}
    return _Revision(commit, files, True, (info.gguf or {}).get("architecture"))


def _downloaded(reference: Reference) -> _Revision | None:
    folder = cached_folder(reference)
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} if folder else None
    return _Revision(folder.name, files, False) if folder and files else None


def _has_all(id: str, folder: Path, names: Collection[str]) -> bool:
    """Another program may have fetched only some of `names`, and a model needs all that it has."""
    unknown = {x for x in names if huggingface_hub.try_to_load_from_cache(id, x, revision=folder.name) is None}
    try:
        listed = huggingface_hub.get_cached_repo_tree(id, revision=folder.name) if unknown else ()
    except CachedRepoTreeNotFoundError:
        return False
    return unknown.isdisjoint(file.path for file in listed) and any((folder / name).exists() for name in _CONFIGS)


def _instead_of_pickles(reference: Reference, revision: _Revision) -> str:
    """Hugging Face's converter leaves safetensors in a pull request."""
    with contextlib.suppress(Exception):  # the advice below holds without the hub
        requests = huggingface_hub.get_repo_discussions(reference.id, discussion_type="pull_request")
        offers = [x for x in itertools.islice(requests, _MAX_REQUESTS) if "safetensors" in x.title.lower()]
        for offer in sorted(offers, key=lambda each: (each.author != "SFconvertbot", -each.num))[:5]:
            if picks.has_safetensors(_look_up(other := Reference(reference.id, f"refs/pr/{offer.num}")).files):
                return f"{other} has safetensors, from a pull request by {offer.author}"
    onnx = picks.model_files(revision.files, ".onnx")
    return picks.CONVERT_PICKLES + (f"; or serve {replace(reference, pick=onnx[0])} as plain tensors" if onnx else "")


def _folder_of(id: str, name: str, kind: str = "snapshots") -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{id.replace('/', '--')}", kind, name)


def _ref_file(reference: Reference) -> Path:
    return _folder_of(reference.id, reference.revision or "main", "refs")


def _failure(source: str, error: Exception, name: str | None = None) -> SetupError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, GatedRepoError):
        return SetupError(f"{source} is gated: accept its terms on huggingface.co and set HF_TOKEN")
    if isinstance(error, RevisionNotFoundError):
        return SetupError(f"{source}: the repository has no such branch, tag or commit")
    if status == 404 and name:
        return SetupError(f"{source}: {name} is missing; weights are read from safetensors files only")
    if status in (401, 403, 404):
        return SetupError(
            f"{source} is no folder, and huggingface.co answers {status}; check the spelling, or HF_TOKEN"
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return SetupError(f"{source} is no folder, and could not be downloaded: {reason}")
