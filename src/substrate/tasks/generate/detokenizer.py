"""Turns a choice's tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections import deque

from substrate.core.generation import TokenScore


class Detokenizer:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stop: str | None = None  # that has been found
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._sent = 0
        # The tokens whose text waits, each with where that starts and ends. A score spells its token, so it waits too.
        self._tokens: deque[tuple[int, int, TokenScore | None]] = deque()

    @property
    def held_back(self) -> int:
        """The tokens that have not been sent whole."""
        return len(self._tokens)

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def add(
        self, piece: bytes, score: TokenScore | None, *, last: bool, may_stop: bool = True
    ) -> tuple[str, tuple[TokenScore, ...]]:
        """What can be sent now. After the last piece nothing is held back, but half a character is dropped."""
        start = self._sent + len(self._held)
        text = self._held + self._decoder.decode(piece)
        unfinished = bool(self._decoder.getstate()[0])  # the piece ends inside a character
        self._tokens.append((start, self._sent + len(text) + unfinished, score))
        if found := [(index, stop) for stop in self._stops if may_stop and (index := text.find(stop)) >= 0]:
            cut, self.stop = min(found)
        else:
            cut = len(text) if last or not may_stop else self._first_doubt(text)
        self._held, self._sent = text[cut:], self._sent + cut

        scores = []
        while self._tokens:
            start, end, _ = self._tokens[0]
            if not (start < self._sent if self.stopped else last or end <= self._sent):
                break
            scores.append(self._tokens.popleft()[2])
        return text[:cut], tuple(filter(None, scores))

    def _first_doubt(self, text: str) -> int:
        """Where the longest ending begins that could still grow into a stop string."""
        if not self._stops:
            return len(text)
        endings = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        return next(endings, len(text))
