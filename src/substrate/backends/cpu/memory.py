"""The memory that native code reads and writes, and how it goes back to the system."""

import contextlib
import ctypes
import mmap
import sys
from pathlib import Path

import numpy as np

from substrate.core.errors import SetupError
from substrate.store.cache import checksum_of_mapping, map_file

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK = 4 * 2**20  # above a step's temporary arrays, and where NumPy starts to ask for huge pages
_OBJECT_BYTES = 64  # about what one of Python's small objects takes, which it keeps outside glibc's heap


class _HeapInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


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


def keep_large_blocks_off_the_heap() -> None:
    """Left alone, glibc raises both limits with each large block that is freed. Then every thread that has decoded a
    picture keeps up to 64 MiB, which not even `trim_heap` gives back."""
    if set_option := getattr(_LIBC, "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
        set_option(_M_TRIM_THRESHOLD, _LARGE_BLOCK)


def trim_heap() -> None:
    """glibc keeps what Python has freed, until it is asked."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def heap_bytes() -> int:
    """What is allocated and not freed, if glibc is 2.33 or newer. Resident memory is more, and drifts by tens of
    megabytes, since each thread's heap keeps some of what was freed."""
    if not (read := getattr(_LIBC, "mallinfo2", None)):
        return 0
    read.restype = _HeapInfo
    return int((info := read()).uordblks + info.hblkhd) + _OBJECT_BYTES * sys.getallocatedblocks()
