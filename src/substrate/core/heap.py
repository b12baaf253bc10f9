"""How glibc's heap gives back to Linux what has been freed. With another C library, none of this does anything.

Each thread allocates in one of several arenas. `malloc_trim` leaves the free end of all but the first, so in time every
thread would keep up to 4 MiB. That end goes only when a block of 64 KiB or more is freed in its arena.
"""

import ctypes
import sys
import threading

_LIBC = ctypes.CDLL(None)
_LIBC.realloc.argtypes, _LIBC.realloc.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_void_p
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK = 4 * 2**20  # above a step's temporary arrays, and where NumPy starts to ask for huge pages
_ANCHOR_BYTES, _SWOLLEN_BYTES = 2048, 96 * 1024  # a smaller anchor might come from a cache, and so from any arena
_OBJECT_BYTES = 64  # about what one of Python's small objects takes, which it keeps outside glibc's heap

_anchors: list[int] = []  # a block in each lasting thread's arena, where it stays whichever thread resizes it
_trimming = threading.Lock()
_kept_bytes = 128 * 1024  # of an arena's free end; glibc's own limit at first


class _HeapInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def keep_large_blocks_off_the_heap() -> None:
    """Left alone, glibc raises both limits with each large block that is freed. Then every thread that has decoded a
    picture keeps up to 64 MiB."""
    set_heap_limits(_LARGE_BLOCK, _LARGE_BLOCK)


def set_heap_limits(mapped_apart_bytes: int, kept_bytes: int) -> None:
    """The size from which a block gets a mapping of its own, and how much of an arena's free end stays; -1 for all."""
    global _kept_bytes
    if set_option := getattr(_LIBC, "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, mapped_apart_bytes)
        set_option(_M_TRIM_THRESHOLD, _kept_bytes := kept_bytes)


def anchor_this_thread() -> None:
    """Lets `trim_heap` reach its arena. It is for a thread that lasts, since the anchor is never freed."""
    _anchors.append(_LIBC.realloc(None, _ANCHOR_BYTES))


def trim_heap() -> None:
    """glibc keeps what Python has freed, until it is asked."""
    if not hasattr(_LIBC, "malloc_trim"):
        return
    with _trimming:
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 0)
        for place, anchor in enumerate(_anchors):
            _anchors[place] = _LIBC.realloc(_LIBC.realloc(anchor, _SWOLLEN_BYTES), _ANCHOR_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _kept_bytes)
    _LIBC.malloc_trim(0)


def heap_bytes() -> int:
    """What is allocated and not freed, garbage included, if glibc is 2.33 or newer."""
    if not (read := getattr(_LIBC, "mallinfo2", None)):
        return 0
    read.restype = _HeapInfo
    return int((info := read()).uordblks + info.hblkhd) + _OBJECT_BYTES * sys.getallocatedblocks()
