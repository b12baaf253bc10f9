"""A sequence's recurrent state, which lies in pages of the cache, and the snapshots of it that serve as a prefix cache.

Keys and values can be shared up to any page. A state is of use only at the very position where it was taken, and has
tens of megabytes. So only a few snapshots are kept: at intervals, near the prompt's end, and where the prompt begins to
differ from an earlier one.
"""

from collections.abc import Callable

from substrate.backends.contract import Recurrence
from substrate.compiler.formats import PAGE_ROWS
from substrate.engine.pages import Pages

STATES_HELD = 4  # at most, by one sequence: the old state, the new, the step's snapshot and the prompt end's
_INTERVAL = 256
_LEAST_GAIN = 32  # rows that a snapshot must save
_PERIODIC_KEPT = 2  # how many of the snapshots that are taken at intervals stay in the cache


class States:
    def __init__(self, pool: Pages, size: int, prompt_length: int, key_at: Callable[[int], bytes]) -> None:
        """A state has `size` pages. `key_at` gives the hash of all before a position, which is at a page's end."""
        self._pool, self._size, self._key_at = pool, size, key_at
        # A chat template renders the opening of a turn differently once that turn is past. So the prompt's last tokens
        # will not be in the next prompt, and the snapshot is taken a page before them.
        self._prompt_end = (prompt_length - PAGE_ROWS) // PAGE_ROWS * PAGE_ROWS
        self.shared_until = 0  # the end of the keys and values that the cache has for this prompt
        self._old, self._new, self._snapshot = list[int](), list[int](), list[int]()
        self._kept: list[int] = []  # the snapshot at the prompt's end, held so that later ones cannot push it out
        self._position = self._last_snapshot = 0
        self._is_shared = False  # the old state is a snapshot, and must not be written
        # The positions of the step's new state and of its snapshot, and whether that snapshot is to last.
        self._planned: tuple[int, int, bool] | None = None
        self._periodic: list[int] = []

    def has_snapshot(self, position: int) -> bool:
        return all(map(self._pool.has, self._keys(position, 1))) and all(map(self._pool.has, self._keys(position)))

    def begin_at(self, position: int) -> None:
        """Goes on from the snapshot at this position."""
        shared = list(map(self._pool.share, self._keys(position)))
        self.release()
        self._old, self._is_shared, self._position, self._last_snapshot = shared, True, position, position

    def plan(self, start: int, known: int, takes_snapshots: bool) -> Recurrence:
        """Plans a span whose first `known` rows are no draft tokens. Earlier draft tokens that were right are
        replayed."""
        replayed, end = start - self._position if self._old else 0, start + known
        if not known:
            self._planned = None
            return Recurrence(self._old, replayed)
        snapshot, lasts = self._snapshot_in(start, end) if takes_snapshots else (0, False)
        self._new, self._planned = self._new or self._take(), (end, snapshot, lasts)
        if not snapshot:
            return Recurrence(self._old, replayed, self._new, known)
        self._snapshot = self._snapshot or self._take()
        return Recurrence(self._old, replayed, self._new, known, self._snapshot, snapshot - start)

    def commit(self) -> None:
        if not self._planned:
            return
        before = self._position
        (self._position, snapshot, lasts), self._planned = self._planned, None
        self._old, self._new = self._new, self._old
        if self._is_shared:
            self._let_go(self._new, before)
            self._new, self._is_shared = [], False
        if snapshot:
            for page, key in zip(self._snapshot, self._keys(snapshot), strict=True):
                self._pool.publish(page, key)
            self._last_snapshot = snapshot
            self._periodic += [] if lasts else [snapshot]
        self._let_go(self._snapshot, snapshot)
        self._snapshot = []
        if len(self._periodic) > _PERIODIC_KEPT:
            self._pool.forget(self._keys(self._periodic.pop(0)))

    def release(self) -> None:
        self._pool.release([*self._kept, *self._old, *self._new, *self._snapshot])
        self._kept, self._old, self._new, self._snapshot, self._planned = [], [], [], [], None
        self._position = self._last_snapshot = 0
        self._is_shared = False

    def _let_go(self, snapshot: list[int], position: int) -> None:
        if position and position == self._prompt_end:
            snapshot, self._kept = self._kept, snapshot
        self._pool.release(snapshot)

    def _snapshot_in(self, start: int, end: int) -> tuple[int, bool]:
        """Chooses a step's one snapshot. Returns its position or 0, and whether it is to last. It is always less than
        an interval before the step's end."""
        first, last = max(start, self._last_snapshot + _LEAST_GAIN), end // PAGE_ROWS * PAGE_ROWS
        marked = [position for position in (self.shared_until, self._prompt_end) if first <= position <= end]
        due = max(self._last_snapshot + _INTERVAL, -(-start // PAGE_ROWS) * PAGE_ROWS)
        wanted = [*marked, *[due, last] * (due <= end)]
        return min((x for x in wanted if x > end - _INTERVAL), default=last * bool(wanted)), bool(marked)

    def _take(self) -> list[int]:
        return [self._pool.take() for _ in range(self._size)]

    def _keys(self, position: int, count: int | None = None) -> list[bytes]:
        key = self._key_at(position)
        return [b"%bs%d" % (key, index) for index in range(count or self._size)]
