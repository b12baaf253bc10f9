"""A sequence of tokens, and the pages that hold the keys and values of those computed so far."""

from collections.abc import Iterable

from substrate.tasks.generate.pages import Pages, page_key


class Sequence:
    def __init__(self, tokens: Iterable[int], pool: Pages, page_rows: int) -> None:
        self.tokens = list(tokens)
        self.computed = 0
        self.pages: list[int] = []
        self._pool, self._page_rows = pool, page_rows
        self._keys = [b""]  # the key before the first page, and then each page's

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

    def advance(self, rows: int) -> None:
        for index in range(self.computed // self._page_rows, (self.computed + rows) // self._page_rows):
            self._pool.publish(self.pages[index], self._key(index))
        self.computed += rows

    def release(self) -> None:
        self._pool.release(self.pages)
        self.pages, self.computed = [], 0

    def _key(self, index: int) -> bytes:
        for page in range(len(self._keys) - 1, index + 1):
            start = page * self._page_rows
            self._keys.append(page_key(self._keys[-1], self.tokens[start : start + self._page_rows]))
        return self._keys[index + 1]
