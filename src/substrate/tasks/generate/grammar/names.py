"""Keeps an object from having one name twice, which no grammar can do for names that its schema does not list."""

import json
import re
from collections.abc import Mapping, Sequence

from substrate.tasks.generate.grammar.matcher import Mask

_IN_STRING = re.compile(rb'["\\]')


class NameTracker:
    """Reads JSON as it is written."""

    def __init__(self) -> None:
        self.has_repeated = False
        self._open: list[set[bytes] | None] = []  # for each object its names so far, and for each list None
        self._name: bytearray | None = None  # that is being written
        self._name_is_next = self._in_string = self._escaped = False

    def read(self, piece: bytes) -> None:
        if self._in_string and self._name is None and not self._escaped and not _IN_STRING.search(piece):
            return
        for byte in piece:
            if self._in_string:
                self._in_string = self._escaped or byte != ord('"')
                self._escaped = byte == ord("\\") and not self._escaped
                if self._name is not None and self._in_string:
                    self._name.append(byte)
                elif self._name is not None:
                    self._note(bytes(self._name))
            elif byte == ord('"'):
                self._in_string, self._name = True, bytearray() if self._name_is_next else None
                self._name_is_next = False
            elif byte in b"{[,]}":
                if byte in b"{[":
                    self._open.append(set() if byte == ord("{") else None)
                elif byte in b"]}":
                    del self._open[-1:]
                self._name_is_next = byte in b"{," and bool(self._open) and self._open[-1] is not None

    def without_repeats(self, mask: Mask, closers: Mapping[bytes, Sequence[int]]) -> Mask:
        """Takes out the tokens that would close a name which the object has, unless there are no others."""
        if (begun := self._name) is None or not (names := self._open[-1]):
            return mask
        narrowed = mask.copy()
        for name in names:
            for token in closers.get(name[len(begun) :], ()) if name.startswith(begun) else ():
                narrowed[token // 32] &= 0xFFFFFFFF ^ 1 << token % 32
        return narrowed if narrowed.any() else mask

    def _note(self, name: bytes) -> None:
        if b"\\" in name:
            name = json.dumps(json.loads(b'"%b"' % name), ensure_ascii=False).encode(errors="surrogatepass")[1:-1]
        names, self._name = self._open[-1], None
        assert names is not None
        self.has_repeated |= name in names
        names.add(name)


def has_repeats(text: str) -> bool:
    (names := NameTracker()).read(text.encode())
    return names.has_repeated
