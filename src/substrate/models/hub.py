"""Fetches a model's files from Hugging Face into its usual cache, one at a time and in the caller's thread."""

import contextlib
import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError, GatedRepoError, HFValidationError
from tqdm import tqdm

from substrate.core.errors import SetupError
from substrate.core.faults import log
from substrate.core.progress import Progress

_PATIENCE_S = 10
_WORTH_SHOWING = 10 * 2**20
_CONFIGS = ("config.json", "adapter_config.json")


def cached_snapshot(source: str, names: Collection[str]) -> Path | None:
    """With no network. Another program may have fetched only some of `names`, and a model needs all that it has."""
    try:
        found = {name: huggingface_hub.try_to_load_from_cache(source, name) for name in names}
        unknown = {name for name, path in found.items() if path is None}  # neither there nor noted as absent
        if unknown and unknown.intersection(file.path for file in huggingface_hub.get_cached_repo_tree(source)):
            return None
    except (HFValidationError, CachedRepoTreeNotFoundError):
        return None
    return next((Path(path).parent for name in _CONFIGS if isinstance(path := found.get(name), str)), None)


def cached_folder(source: str, revision: str | None) -> Path | None:
    """Whatever an earlier download has left, with no network."""
    with contextlib.suppress(ValueError):  # it is no id
        if isinstance(config := huggingface_hub.try_to_load_from_cache(source, "config.json", revision=revision), str):
            return Path(config).parent
    return None


def fetch_snapshot(source: str, names: Collection[str], progress: Progress) -> Path:
    """The folder of the newest revision, with those of `names` that it has. With no hub, that of the last download."""
    try:
        listed = {file.rfilename for file in huggingface_hub.model_info(source, timeout=_PATIENCE_S).siblings or ()}
    except HFValidationError:
        raise SetupError(f"{source} is neither a folder nor a model id like HuggingFaceTB/SmolLM2-135M") from None
    except Exception as error:
        found = (huggingface_hub.try_to_load_from_cache(source, name) for name in _CONFIGS)
        if not (earlier := next((path for path in found if isinstance(path, str)), None)):
            raise _failure(source, error) from error
        log.info("%s: huggingface.co did not answer, so the earlier download is used", source)
        return Path(earlier).parent
    if not (config := next((name for name in _CONFIGS if name in listed), None)):
        raise SetupError(f"{source} has no config.json; name a model saved by transformers, as safetensors")
    folder = fetch_file(source, None, config, progress).parent
    for name in listed.intersection(names):
        fetch_file(source, folder.name, name, progress)
    with contextlib.suppress(OSError):  # the cache may be read-only
        for name in set(names) - listed:  # where the hub's library notes a file as absent
            (note := folder.parents[1] / ".no_exist" / folder.name / name).parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    return folder


def fetch_file(source: str, revision: str | None, name: str, progress: Progress) -> Path:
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


def _failure(source: str, error: Exception, name: str | None = None) -> SetupError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, GatedRepoError):
        return SetupError(f"{source} is gated: accept its terms on huggingface.co and set HF_TOKEN")
    if status == 404 and name:
        return SetupError(f"{source}: {name} is missing; weights are read from safetensors files only")
    if status in (401, 403, 404):
        return SetupError(
            f"{source} is no folder, and huggingface.co answers {status}; check the spelling, or HF_TOKEN"
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return SetupError(f"{source} is no folder, and could not be downloaded: {reason}")
