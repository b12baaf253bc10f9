"""File locks by which the processes of one machine know of each other.

The kernel drops a lock when its holder ends, however that happens, and no child process inherits one.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from substrate.core.errors import SetupError
from substrate.core.folders import state_folder

NODE_LOCK = "node.lock"
_starting = contextlib.ExitStack()


@contextlib.contextmanager
def sole_use_of(data_dir: Path) -> Iterator[None]:
    """Two servers on one folder would each allow a key its whole cap, and each deliver the same results."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_locked(data_dir / NODE_LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise SetupError(f"another server is using {data_dir}; stop it, or give each its own --data-dir") from None
        except OSError as error:
            raise SetupError(f"cannot use {data_dir}: {error.strerror}; see --data-dir") from error
        yield


@contextlib.contextmanager
def working_in(path: Path) -> Iterator[None]:
    """Keeps others from being `alone_in` it. Where no lock can be made, nothing can be deleted either."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_locked(path.with_suffix(".lock"), fcntl.LOCK_SH))
        yield


@contextlib.contextmanager
def alone_in(path: Path) -> Iterator[bool]:
    """Whether nobody is `working_in` it, and then nobody begins to. It does not wait."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_locked(path.with_suffix(".lock"), fcntl.LOCK_EX | fcntl.LOCK_NB))
            is_alone = True
        except BlockingIOError:
            is_alone = False
        yield is_alone


def begin_starting() -> None:
    """Tells this user's commands that a server is about to answer. Serving does not depend on it."""
    with contextlib.suppress(OSError):
        _starting.enter_context(_locked(state_folder() / "starting", fcntl.LOCK_SH))


def end_starting() -> None:
    _starting.close()


def is_a_server_starting() -> bool:
    try:
        with (state_folder() / "starting").open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def _locked(path: Path, operation: int) -> Iterator[None]:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        fcntl.flock(file, operation)
        yield
