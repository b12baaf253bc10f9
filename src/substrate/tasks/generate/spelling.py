"""Each token's bytes, which is all that an engine knows of a tokenizer.

The engine spells tokens itself because their text decides what comes next: a stop string ends a choice, and the
opening of a tool call turns its grammar on. Asking the front end would put each of its stalls into a step.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Spelling:
    size: int
    text: bytes  # of each token; and then of each again as a message's first, unless that is the same for all
    starts: NDArray[np.int32]
    controls: frozenset[int]  # which add nothing to a text

    @staticmethod
    def of(pieces: Sequence[bytes], first_pieces: Sequence[bytes], controls: Iterable[int]) -> "Spelling":
        starts = np.fromiter(itertools.accumulate(map(len, [*pieces, *first_pieces]), initial=0), np.int32)
        return Spelling(len(pieces), b"".join([*pieces, *first_pieces]), starts, frozenset(controls))

    def spell(self, token: int) -> bytes:
        return self.text[self.starts[token] : self.starts[token + 1]]

    def output(self, token: int, *, first: bool) -> bytes:
        """What a token adds to an answer. SentencePiece puts a space before a text's `first` word; that is not text."""
        if token in self.controls:
            return b""
        return self.spell(token + self.size if first and len(self.starts) > self.size + 1 else token)
