"""Which nodes a node follows: it keeps a link to them, hears their heartbeats, and sends requests only to them.

Their number depends on the models and on the node's own load, and not on the size of the Grid. Each node ranks the
others by a hash of both names (rendezvous hashing). So each is followed about as often as any other, and a node that
joins or leaves changes only its own place in the ranks.
"""

import bisect
import functools
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from substrate.core.clock import now_ms

NEIGHBOURS = 7  # are followed whatever they hold, so in a Grid of up to eight all follow all
NEAR, FAR = 6, 2  # of a model's nodes in the node's own region, and in each other pool
_WATCHED = 2
_WIDE_MS = 60_000  # after a node last had so many requests under way, it goes on following more

Pool = tuple[str, str, str]  # a model, a region, and the tenant that its nodes are dedicated to
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Known:
    """A node, as far as the choice depends on it."""

    name: str
    pools: Iterable[tuple[Pool, bool]] = ()  # each with whether it would be sent requests only as a last resort
    is_up: bool = True  # or has not been tried
    is_given_up: bool = False  # by those that watch it


@functools.lru_cache(2**16)
def score(*names: str) -> bytes:
    return hashlib.blake2b("\0".join(names).encode(errors="replace"), digest_size=8).digest()


def ring_from(ring: Sequence[tuple[bytes, T]], name: str) -> Iterator[T]:
    """`ring` is sorted by `score`. Each of it once, from the place of this name on."""
    start = bisect.bisect(ring, score(name), key=lambda each: each[0])
    return (ring[(start + n) % len(ring)][1] for n in range(len(ring)))


def choose(me: str, region: str, others: Sequence[Known], widths: Mapping[Pool, int]) -> tuple[set[str], set[str]]:
    """Those to follow; and among them those to watch, whose loss this node tells the Grid of."""
    ranked = sorted(others, key=lambda each: score(me, each.name))
    pools: dict[Pool, list[tuple[bool, Known]]] = {}
    for node in ranked:
        for pool, is_spare in node.pools:
            pools.setdefault(pool, []).append((is_spare, node))
    # Ranks could leave a node that nobody follows. On a ring, each has its watchers.
    ring = sorted(((score(each.name), each) for each in others), key=lambda each: each[0])
    watched = _first(ring_from(ring, me), _WATCHED)
    followed = watched | {each.name for each in ranked[:NEIGHBOURS]}
    for pool, nodes in pools.items():
        width = max(NEAR if pool[1] == region else FAR, widths.get(pool, 0))
        followed |= _first((node for _, node in sorted(nodes, key=lambda each: each[0])), width)
    return followed, watched


def _first(nodes: Iterable[Known], count: int) -> set[str]:
    """So many that are up, and those before them that may be back soon."""
    names = set()
    for node in nodes:
        if not count:
            break
        if not node.is_given_up:
            names.add(node.name)
            count -= node.is_up
    return names


class Widths:
    """How many of each pool a node needs for its own load. A front end may keep hundreds of slow nodes busy."""

    def __init__(self) -> None:
        self.by_pool: dict[Pool, int] = {}
        self._under_way, self._needed_ms = Counter[Pool](), dict[Pool, float]()

    def note(self, pool: Pool, more: int) -> None:
        """Of requests that were accepted there, or with -1 that have ended."""
        self._under_way[pool] += more
        wanted = 1 << (self._under_way[pool] * 3 // 2 - 1).bit_length()  # a power of two, so that it seldom changes
        if wanted > FAR and wanted >= self.by_pool.get(pool, 0):
            self.by_pool[pool], self._needed_ms[pool] = wanted, now_ms()

    def shrink(self) -> None:
        for pool in [pool for pool, at_ms in self._needed_ms.items() if now_ms() - at_ms > _WIDE_MS]:
            self.by_pool[pool], self._needed_ms[pool] = self.by_pool[pool] // 2, now_ms()
            if self.by_pool[pool] <= FAR:
                del self.by_pool[pool], self._needed_ms[pool]
