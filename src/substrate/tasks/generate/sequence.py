"""A sequence of tokens, and the pages that hold the keys and values of those computed so far."""

from collections.abc import Iterable, Mapping

from substrate.tasks.generate.pages import Pages, page_key

# What the rows depend on besides their tokens, such as an image, by the position from which they do.
Marks = Mapping[int, bytes]


class Sequence:
    def __init__(
        self, tokens: Iterable[int], pool: Pages, page_rows: int, marks: Marks | None = None, scope: bytes = b""
    ) -> None:
        self.tokens = list(tokens)
        self.computed = 0
        self.pages: list[int] = []
        self._pool, self._page_rows, self._marks = pool, page_rows, marks or {}
        self._keys = [scope]  # the key before the first page, and then each page's

    def skip_cached(self, limit: int) -> int:
        """Takes over published pages, up to position `limit`. Returns the number of rows that this saves."""
        before = self.computed
        for index in range(self.computed // self._page_rows, limit // self._page_rows):
            if (page := self._pool.share(self._key(index))) is None:
                break
            self._pool.release(self.pages[index:])
            self.pages[index:] = [page]
            self.computed = (index + 1) * self._page_rows
        return self.computed - before

    def make_room(self, rows: int) -> None:
        while len(self.pages) * self._page_rows < self.computed + rows:
            self.pages.append(self._pool.take())

    def advance(self, rows: int, publish: bool = True) -> None:
        filled = range(self.computed // self._page_rows, (self.computed + rows) // self._page_rows)
        for index in filled if publish else ():
            self._pool.publish(self.pages[index], self._key(index))
        self.computed += rows

    def release(self) -> None:
        self._pool.release(self.pages)
        self.pages, self.computed = [], 0

    def _key(self, index: int) -> bytes:
        for page in range(len(self._keys) - 1, index + 1):
            start, end = page * self._page_rows, (page + 1) * self._page_rows
            marks = (mark for position, mark in self._marks.items() if start <= position < end)
            self._keys.append(page_key(b"".join([self._keys[-1], *marks]), self.tokens[start:end]))
        return self._keys[index + 1]
