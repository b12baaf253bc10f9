"""The admin key's file, and the link by which commands on the same machine find it and its folder."""

import contextlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from substrate.core.errors import SetupError
from substrate.core.folders import state_folder
from substrate.core.locks import NODE_LOCK

_FORMAT_VERSION = 1
KEY_FILE = "admin-key.json"


def ensure_admin_key(data_dir: Path) -> tuple[str, bool]:
    """The key, and whether it was made just now."""
    if key := _key_in_environment():
        if not (key.isascii() and key.isprintable()):
            raise SetupError("SUBSTRATE_ADMIN_KEY must be printable ASCII, since it travels in a header")
        return key, False
    path = data_dir / KEY_FILE
    try:
        if made := not path.exists():
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=data_dir) as file:  # only its owner can read it
                json.dump({"version": _FORMAT_VERSION, "key": f"sk-{secrets.token_hex(24)}"}, file)
                file.flush()
                os.fsync(file.fileno())
                os.link(file.name, path)
        return _read(path), made
    except OSError as error:
        raise SetupError(f"cannot keep the admin key in {data_dir}: {error.strerror}; see --data-dir") from error


@contextlib.contextmanager
def announced(port: int, data_dir: Path) -> Iterator[None]:
    """Lets this user's commands find the data folder of the server on `port`. Serving does not depend on it."""
    with contextlib.suppress(OSError):
        _link(port).unlink(missing_ok=True)
        _link(port).parent.mkdir(parents=True, exist_ok=True)
        _link(port).symlink_to(data_dir.absolute() / (NODE_LOCK if _key_in_environment() else KEY_FILE))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            _link(port).unlink()


def find_local_data(port: int) -> Path | None:
    try:
        return _link(port).readlink().parent
    except OSError:
        return None


def find_local_key(port: int) -> str | None:
    if key := _key_in_environment():
        return key
    try:
        return _read(_link(port)) if _link(port).readlink().name == KEY_FILE else None
    except OSError:
        return None


def _key_in_environment() -> str:
    return os.environ.get("SUBSTRATE_ADMIN_KEY", "").strip()


def _link(port: int) -> Path:
    return state_folder() / "ports" / str(port)


def _read(path: Path) -> str:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        stored = None
    match stored:
        case {"version": int(version)} if version > _FORMAT_VERSION:
            raise SetupError(f"{path} was written by a newer Substrate")
        case {"version": 1, "key": str(key)} if key:
            return key
    raise SetupError(f"{path} is damaged; delete it to get a new admin key")
