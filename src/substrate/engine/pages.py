"""Who holds which page of the KV cache, and which pages can serve another prompt that starts the same way.

A full page is known by a hash of every token up to its end, so the cache holds no token and no text.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.blake2b(previous_key + array("i", tokens).tobytes(), digest_size=32).digest()


class Pages:
    def __init__(self, count: int, discard: Callable[[int], None] = lambda page: None) -> None:
        self._allowed, self._discard = count, discard
        self._blank = list(reversed(range(count)))  # pages that take no memory yet, and so are used last
        self._free: list[int] = []
        self._holders = [0] * count
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle = OrderedDict[int, None]()  # published but not held, least recently used first

    @property
    def held(self) -> int:
        return self._resident - len(self._free) - len(self._idle)

    def allow(self, count: int) -> None:
        """Pages beyond this many are discarded as soon as nobody holds them."""
        self._allowed = count
        self._trim()

    def take(self) -> int:
        """Returns a page to write. There always is one, since the scheduler never gives out more than exist."""
        # Without a limit, old prefixes would in time make the whole cache resident.
        full = len(self._idle) > self._allowed // 4 or (not self._free and self._resident >= self._allowed)
        page = self._forget_oldest() if self._idle and full else (self._free or self._blank).pop()
        self._holders[page] = 1
        return page

    def has(self, key: bytes) -> bool:
        return key in self._by_key

    def share(self, key: bytes) -> int:
        """Returns the published page with this key, which has one more holder now."""
        self._holders[page := self._by_key[key]] += 1
        self._idle.pop(page, None)
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page to other sequences. It must be full, and is not written again."""
        if key not in self._by_key:
            self._by_key[key], self._keys[page] = page, key

    def forget(self, keys: Sequence[bytes]) -> None:
        for key in filter(self.has, keys):
            del self._keys[page := self._by_key.pop(key)]
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is forgotten before its beginning
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)
        self._trim()

    @property
    def _resident(self) -> int:
        return len(self._holders) - len(self._blank)

    def _forget_oldest(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        return page

    def _trim(self) -> None:
        while self._resident > self._allowed and (self._free or self._idle):
            self._discard(page := self._free.pop() if self._free else self._forget_oldest())
            self._blank.append(page)
