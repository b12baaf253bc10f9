"""Turns a choice's tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections import deque

from substrate.core.generation import TokenScore


class Transcript:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._sent = 0
        # A token's score spells the token, so it waits with its text. Each with where that text starts and ends.
        self._scores: deque[tuple[int, int, TokenScore]] = deque()

    def add(self, piece: bytes, score: TokenScore | None, *, last: bool) -> tuple[str, tuple[TokenScore, ...]]:
        """What can be sent now. After the last piece nothing is held back, but half a character is dropped."""
        start = self._sent + len(self._held)
        text = self._held + self._decoder.decode(piece)
        if score:
            unfinished = bool(self._decoder.getstate()[0])  # the piece ends inside a character
            self._scores.append((start, self._sent + len(text) + unfinished, score))
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped, cut = True, min(found)
        else:
            cut = len(text) if last else self._first_doubt(text)
        self._held, self._sent = text[cut:], self._sent + cut

        scores = []
        while self._scores:
            start, end, _ = self._scores[0]
            if not (start < self._sent if self.stopped else last or end <= self._sent):
                break
            scores.append(self._scores.popleft()[2])
        return text[:cut], tuple(scores)

    def _first_doubt(self, text: str) -> int:
        """Where the longest ending begins that could still grow into a stop string."""
        if not self._stops:
            return len(text)
        endings = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        return next(endings, len(text))
