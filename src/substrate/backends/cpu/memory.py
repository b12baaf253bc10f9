"""The memory that native code reads and writes, and how it goes back to the system."""

import contextlib
import ctypes
import mmap
from pathlib import Path

import numpy as np

from substrate.core.errors import SetupError
from substrate.store.cache import checksum_of_mapping, map_file

_LIBC = ctypes.CDLL(None)


class Buffer:
    """Zeroed and aligned to a cache line. Only the pages that get used become resident."""

    def __init__(self, size: int) -> None:
        whole = np.zeros(size + 63, np.uint8)
        self.bytes = whole[-whole.ctypes.data % 64 :][:size]
        self.address: int = self.bytes.ctypes.data

    def touch(self) -> None:
        """Until it is written, all of it is one shared page of zeros, which is faster to read than real memory."""
        self.bytes[:: mmap.PAGESIZE] = 0


class MappedFile:
    """A file of the cache. It stays mapped while it is unloaded, so it comes back even if the file has been deleted."""

    def __init__(self, path: Path) -> None:
        self._path, self._checksum = path, ""
        self._map()

    def load(self) -> None:
        """Reads it in now, so that no step waits for the disk, and makes sure that it is what it was at first."""
        if not self._checksum:
            self._checksum = checksum_of_mapping(self.bytes)
        elif not self._is_whole():
            with contextlib.suppress(OSError, ValueError):  # the second is for an empty file
                self._map()  # the cache may have a new copy by now
            if not self._is_whole():
                raise SetupError(f"{self._path} is damaged")

    def unload(self) -> None:
        give_back(self.bytes.ctypes.data, len(self.bytes))

    def _map(self) -> None:
        self.bytes = map_file(self._path)
        self.address: int = self.bytes.ctypes.data

    def _is_whole(self) -> bool:
        mapping = self.bytes.base.obj  # type: ignore[union-attr]
        try:
            return mapping.size() == len(mapping) and checksum_of_mapping(self.bytes) == self._checksum
        except OSError:
            return False


class LocalFile(MappedFile):
    """While it is loaded, it is read from a copy. Linux puts that on the NUMA node of the thread that writes it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._copy = Buffer(len(self.bytes))

    def load(self) -> None:
        super().load()
        self._copy.bytes[:] = self.bytes
        super().unload()
        self.address = self._copy.address

    def unload(self) -> None:
        self.address = self.bytes.ctypes.data
        give_back(self._copy.address, len(self._copy.bytes))


def give_back(address: int, size: int) -> None:
    """The whole pages in this range stop being resident. They read as their file, or else as zeros."""
    skipped = -address % mmap.PAGESIZE
    whole = max(size - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole), mmap.MADV_DONTNEED)
