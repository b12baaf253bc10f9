"""What a child process may compute with, and how it gives that back.

Each has some memory of its own, and borrows the rest from a pool that all of a node's share. Only one runs at a time,
so it may borrow all that the others do not hold just then. Linux refuses it more, and that step then fails.
"""

import contextlib
import mmap
import resource
from dataclasses import dataclass
from pathlib import Path

from substrate.core.heap import set_heap_limits, trim_heap

OUT_OF_MEMORY = "it needs more memory than --memory leaves"
POOL_PAGE_BYTES = 2**20  # a node deals out its memory in pages
IDLE_S = 2.0  # without a step, after which a child gives back all that it computed with
# Every thread uses one heap, which can all be given back. Huge pages make it cheap to fill that heap again.
# No small block is kept aside for reuse: one near the heap's end would leave all before it mapped, and so counted.
_TUNABLES = ("arena_max=1", "hugetlb=1", "tcache_count=0", "mxfast=0")
HEAP_SETTINGS = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{each}" for each in _TUNABLES)}

_MOST_KEPT = 256 * 2**20  # of what it has borrowed, from one step to the next
_MAPPED_APART_BYTES = 32 * 2**20  # a block this large gets a mapping of its own, so it leaves no hole in the heap


@dataclass
class Pool:
    """Its size changes as models come and go."""

    size: int


@dataclass(frozen=True, slots=True)
class Allowance:
    own: int
    pool: Pool


@dataclass(frozen=True, slots=True)
class Heap:
    """A child's memory, with its size just after the file was loaded. The limit is on what is mapped."""

    pid: int
    mapped: int
    resident: int

    @classmethod
    def after_loading(cls, pid: int) -> "Heap":
        """For the child itself. From here on, glibc holds the smaller blocks that are freed until `trim_heap`."""
        trim_heap()
        set_heap_limits(_MAPPED_APART_BYTES, kept_bytes=-1)
        return cls(pid, *_sizes(pid))

    @property
    def held(self) -> int:
        with contextlib.suppress(OSError):  # the process has ended
            return max(_sizes(self.pid)[1] - self.resident, 0)
        return 0

    def limit(self, size: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            soft = self.mapped + size if hard == resource.RLIM_INFINITY else min(self.mapped + size, hard)
            resource.prlimit(self.pid, resource.RLIMIT_DATA, (soft, hard))

    def give_back_if_large(self, own: int) -> None:
        """What ordinary steps need is kept for the next, but most of the pool stays free for other models."""
        borrowable = resource.getrlimit(resource.RLIMIT_DATA)[0] - self.mapped - own
        if self.held > own + min(borrowable // 4, _MOST_KEPT):
            trim_heap()


def _sizes(pid: int) -> tuple[int, int]:
    """Of its writable memory: the bytes that are mapped, and those that are resident."""
    _, resident, from_files, _, _, mapped, _ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    return mapped * mmap.PAGESIZE, (resident - from_files) * mmap.PAGESIZE
