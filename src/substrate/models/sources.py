"""From a source to its files on this machine: a checkpoint's folder, or one file."""

import os
from pathlib import Path

from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.core.references import Reference
from substrate.models import hub
from substrate.models.checkpoint import Checkpoint
from substrate.models.gguf.checkpoint import GgufCheckpoint, is_gguf
from substrate.models.gguf.config import check_architecture


def reference_in(source: str) -> Reference | None:
    """None for a place on this machine, which a name with a model file's suffix is taken for even if it is missing."""
    if os.path.lexists(source) or not (reference := Reference.parse(source)):
        return None
    return None if source == reference.id and source.lower().endswith((".onnx", ".gguf")) else reference


def pin(source: str, newest: bool = True) -> str:
    """One on Hugging Face gets its commit, and the whole name of its file, so that it always means the same."""
    return str(hub.pin(reference, newest)) if (reference := reference_in(source)) else source


def file_of(pinned: str, progress: Progress = silent) -> Path | None:
    """Downloads it if it has to. None if the source is a checkpoint's folder or repository."""
    if reference := reference_in(pinned):
        return hub.fetch_pick(reference, progress, check_architecture) if reference.pick else None
    path = Path(os.path.expanduser(pinned))  # noqa: PTH111  (Path's raises for an unknown user)
    if not os.path.lexists(path) and pinned.lower().endswith((".onnx", ".gguf")):
        raise SetupError(f"there is no file {path}")
    return path if os.path.isfile(path) else None  # noqa: PTH113  (Path's raises for a name that is too long)


def open_checkpoint(source: str, progress: Progress = silent, newest: bool = True) -> Checkpoint:
    """Of a folder, a repository or a GGUF file."""
    file = file_of(pinned := pin(source, newest), progress)
    if file and is_gguf(file):
        return GgufCheckpoint.of(pinned, file)
    if file and file.suffix.lower() == ".onnx":
        raise SetupError(f"{source} is run by ONNX Runtime as it is, so there is nothing to compile or bundle")
    return Checkpoint.open(pinned, progress, newest)
