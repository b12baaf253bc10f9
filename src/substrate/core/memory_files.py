"""Files that lie in memory and have no name on any disk."""

import ctypes
import os

_LIBC = ctypes.PyDLL(None, use_errno=True)  # which keeps the GIL, or the event loop would wait to get it back
_CLOSE_ON_EXEC = 1


def new_memory_file(name: str) -> int:
    """Its descriptor. A Python that was built to run on old systems too, as conda's is, has no `os.memfd_create`."""
    if (descriptor := int(_LIBC.memfd_create(os.fsencode(name), _CLOSE_ON_EXEC))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor
