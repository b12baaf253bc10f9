"""Where Substrate keeps files, by the XDG convention."""

import os
from pathlib import Path


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "substrate"


def cache_folder() -> Path:
    """What can be made again: programs and packed weights."""
    return _folder("XDG_CACHE_HOME", ".cache")


def data_folder() -> Path:
    """What cannot, unless `--data-dir` names another place."""
    return _folder("XDG_DATA_HOME", ".local/share")


def state_folder() -> Path:
    """What a running server leaves for this user's commands to find."""
    return _folder("XDG_STATE_HOME", ".local/state")
