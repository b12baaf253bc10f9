"""Who holds which page of the KV cache, and which pages can serve another prompt that starts the same way.

A full page is known by a hash of every token up to its end, so the cache holds no token and no text.
"""

import hashlib
from array import array
from collections.abc import Sequence


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.blake2b(previous_key + array("i", tokens).tobytes(), digest_size=32).digest()


class Pages:
    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))  # a stack, so that memory never used is the last to be touched
        self._holders = [0] * count
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: dict[int, None] = {}  # published but not held, least recently used first
        # Without a limit, old prefixes would in time make the whole cache resident.
        self._idle_limit = count // 4

    @property
    def held(self) -> int:
        return len(self._holders) - len(self._free) - len(self._idle)

    def take(self) -> int:
        """The scheduler never promises more pages than there are."""
        if self._free and len(self._idle) <= self._idle_limit:
            page = self._free.pop()
        else:
            page = next(iter(self._idle))
            del self._idle[page], self._by_key[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """The published page with this key, held once more."""
        if (page := self._by_key.get(key)) is not None:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return page

    def publish(self, page: int, key: bytes) -> None:
        """The page is full, and will not be written again."""
        if key not in self._by_key:
            self._by_key[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is forgotten before its beginning
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)
