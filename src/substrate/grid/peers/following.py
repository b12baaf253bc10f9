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

NEIGHBOURS = 7  # are followed whatever they hold, so in a Grid of up to eight all follow all
NEAR, FAR = 6, 2  # of a model's nodes in the node's own region, and in each other pool
_WATCHED = 2
_SMOOTHING = 0.15  # of each tick's count of requests under way, so that a moment's stall makes no links
_WIDE_TICKS = 600  # after a node last needed so many, it goes on following them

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
        self._under_way = Counter[Pool]()  # its requests that were accepted there
        self._lately, self._idle_ticks = dict[Pool, float](), Counter[Pool]()

    def tick(self) -> None:
        self._under_way = +self._under_way
        for pool in self._under_way.keys() | self._lately.keys():
            lately = self._lately.get(pool, 0)
            self._lately[pool] = lately = lately + (self._under_way[pool] - lately) * _SMOOTHING
            wanted = 1 << int(lately * 1.5).bit_length()  # a power of two, so that it seldom changes
            self._idle_ticks[pool] = 0 if wanted >= self.by_pool.get(pool, 1) else self._idle_ticks[pool] + 1
            if wanted > FAR and self._idle_ticks[pool] in (0, _WIDE_TICKS):
                self.by_pool[pool], self._idle_ticks[pool] = wanted, 0
            elif self._idle_ticks[pool] >= _WIDE_TICKS or (pool not in self.by_pool and lately < 0.01):
                self.by_pool.pop(pool, None)
                del self._lately[pool], self._idle_ticks[pool]

    def note(self, pool: Pool, more: int) -> None:
        self._under_way[pool] += more
