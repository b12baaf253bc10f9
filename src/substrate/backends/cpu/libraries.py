"""Opens compiled C: a program, or the thread pool that runs every program."""

import ctypes
import os
import weakref
from pathlib import Path
from typing import BinaryIO

from substrate.compiler.build import build_library
from substrate.core.errors import SetupError
from substrate.core.memory_files import new_memory_file
from substrate.core.progress import Progress, silent

POOL_SOURCE = Path(__file__).with_name("pool.c")


def build_pool(progress: Progress = silent) -> Path:
    return build_library(POOL_SOURCE.read_text(), progress=progress)


def open_library(path: Path) -> ctypes.CDLL:
    """Opens a copy in memory, which no later damage to the cache can reach.

    Its functions all return at once, so they keep the GIL: taking it back could cost milliseconds.
    """
    copy = os.fdopen(new_memory_file(path.name), "wb")
    try:
        copy.write(path.read_bytes())
        copy.flush()
        library = ctypes.PyDLL(f"/proc/self/fd/{copy.fileno()}")
    except OSError as error:
        copy.close()
        raise SetupError(f"cannot load a compiled program: {error}") from error
    weakref.finalize(library, _close, library._handle, copy).atexit = False
    return library


def _close(handle: int, copy: BinaryIO) -> None:
    """The copy stays open until now because the loader knows a library by its path, which has the copy's number."""
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))
    copy.close()
