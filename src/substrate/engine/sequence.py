"""A sequence of tokens, and the pages that hold the keys and values of those computed so far."""

from collections.abc import Mapping
from functools import partial

from substrate.backends.contract import Recurrence
from substrate.compiler.formats import MAX_REPLAYED
from substrate.engine.pages import Pages, page_key
from substrate.engine.states import States

# Hashes of what rows depend on besides their tokens, such as an image. Each is under the first position that it
# affects.
Marks = Mapping[int, bytes]

_GONE = -1  # in the place of a page that has left its table's window


class Sequence:
    def __init__(
        self,
        tokens: list[int],
        pool: Pages,
        page_rows: int,
        marks: Marks | None = None,
        scope: bytes = b"",
        windows: tuple[int, ...] = (0,),
        longrope_threshold: int = 0,
        state_pages: int = 0,
    ) -> None:
        """It keeps `tokens` itself, and that list grows. Only sequences of one `scope` share pages. The last three
        arguments are its program's limits."""
        self.tokens = tokens
        self.computed = 0
        self.pages: list[int] = []  # for every `page_rows` positions, one page of each table
        self._pool, self._page_rows, self._marks = pool, page_rows, marks or {}
        self._windows, self._longrope_threshold = windows, longrope_threshold
        self._keys = [scope]  # the key before the first page, and then each page's
        self._began_again = False
        hash_before = partial(_hash_before, self._keys, self._marks, page_rows)  # a method would make a reference cycle
        self._states = (
            States(pool, state_pages, len(self.tokens), partial(hash_before, self.tokens)) if state_pages else None
        )

    def skip_cached(self, limit: int) -> int:
        """Takes over published pages, up to position `limit`. Returns the number of rows that this saves."""
        before, start = self.computed, self.computed // self._page_rows
        if (end := self._cached_until(start, limit // self._page_rows)) == start:
            return 0
        self.computed = end * self._page_rows
        if self._states:
            self._states.begin_at(self.computed)
        unfilled = self.pages[start * len(self._windows) :]
        self.pages[start * len(self._windows) :] = [
            self._pool.share(self._key(index, table)) if index >= self._first_seen(window, self.computed) else _GONE
            for index in range(start, end)
            for table, window in enumerate(self._windows)
        ]
        self._give_back(unfilled)
        self._slide(before)
        return 0 if self._began_again else self.computed - before

    def make_room(self, rows: int) -> None:
        while (index := len(self.pages) // len(self._windows)) * self._page_rows < self.computed + rows:
            for window in self._windows:
                self.pages.append(self._pool.take() if index >= self._first_seen(window, self.computed) else _GONE)

    def recurrence(self, known: int, takes_snapshots: bool = True) -> Recurrence | None:
        """Plans the recurrent states of its next span. The first `known` rows are its tokens, and the rest are draft
        tokens."""
        return self._states.plan(self.computed, known, takes_snapshots) if self._states else None

    def rows_to_spare(self, least: int = 0) -> int:
        """How many rows may follow that of its last token. Those are the rest of its page, or `least` if that is more,
        but they never cross the longrope threshold."""
        spare, short = max(-len(self.tokens) % self._page_rows, least), self._longrope_threshold - len(self.tokens)
        spare = min(spare, MAX_REPLAYED) if self._states else spare
        return min(spare, short) if short >= 0 else spare

    def advance(self, rows: int, publish: bool = True) -> None:
        """Commits `rows` computed rows. Only now do pages leave a window, so a step that is dropped can be made
        again."""
        before, tables = self.computed, len(self._windows)
        self.computed += rows
        for index in range(before // self._page_rows, self.computed // self._page_rows) if publish else ():
            for table in range(tables):
                self._pool.publish(self.pages[index * tables + table], self._key(index, table))
        if self._states:
            self._states.commit()
        if any(self._windows):
            self._slide(before)
        if self.computed == self._longrope_threshold == len(self.tokens):  # its next token changes every key and value
            self.release()
            self._began_again = True

    def release(self) -> None:
        self._give_back(self.pages)
        self.pages, self.computed = [], 0
        if self._states:
            self._states.release()

    def _first_seen(self, window: int, position: int) -> int:
        """The index of the first page that the row at `position` attends to."""
        return max(position + 1 - window, 0) // self._page_rows if window else 0

    def _cached_until(self, start: int, limit: int) -> int:
        """The index of the last page at which the sequence could go on from the cache. Pages that lie before a window
        may be missing."""
        ends, missing = list[int](), dict[int, int]()  # for each window, the last page that the cache lacks
        for index in range(start, limit):
            for table, window in enumerate(self._windows):
                if not self._pool.has(self._key(index, table)):
                    missing[window] = index
            if 0 in missing:
                break
            if all(gap < self._first_seen(window, (index + 1) * self._page_rows) for window, gap in missing.items()):
                ends.append(index + 1)
        if not self._states or not ends:
            return max(ends, default=start)
        self._states.shared_until = ends[-1] * self._page_rows
        return next((end for end in reversed(ends) if self._states.has_snapshot(end * self._page_rows)), start)

    def _slide(self, before: int) -> None:
        """Gives back the pages that the row at `before` saw, and that its next row does not."""
        left = []
        for table, window in enumerate(self._windows):
            for index in range(self._first_seen(window, before), self._first_seen(window, self.computed)):
                left.append(self.pages[place := index * len(self._windows) + table])
                self.pages[place] = _GONE
        self._give_back(left)

    def _give_back(self, pages: list[int]) -> None:
        self._pool.release([page for page in pages if page != _GONE])

    def _key(self, index: int, table: int) -> bytes:
        key = _hash_before(self._keys, self._marks, self._page_rows, self.tokens, (index + 1) * self._page_rows)
        return b"%b%d,%d" % (key, table, 0 < self._longrope_threshold < len(self.tokens))


def _hash_before(hashes: list[bytes], marks: Marks, page_rows: int, tokens: list[int], position: int) -> bytes:
    """The hash of everything before `position`, which is at a page's end. `hashes` begins with the hash before the
    first page, and remembers each page's as it is computed."""
    for page in range(len(hashes) - 1, position // page_rows):
        start, end = page * page_rows, (page + 1) * page_rows
        own = (mark for place, mark in marks.items() if start <= place < end)
        hashes.append(page_key(b"".join([hashes[-1], *own]), tokens[start:end]))
    return hashes[position // page_rows]
