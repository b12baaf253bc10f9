"""Opens compiled C: a program, or the thread pool that runs every program."""

import ctypes
import weakref
from pathlib import Path

from substrate.compiler.build import build_library
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent

POOL_SOURCE = Path(__file__).with_name("pool.c")


def build_pool(progress: Progress = silent) -> Path:
    return build_library(POOL_SOURCE.read_text(), progress=progress)


def open_library(path: Path) -> ctypes.CDLL:
    """Its functions all return at once, so they keep the GIL: taking it back could cost milliseconds."""
    try:
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        raise SetupError(f"cannot load a compiled program: {error}") from error
    weakref.finalize(library, ctypes.CDLL(None).dlclose, ctypes.c_void_p(library._handle)).atexit = False
    return library
