"""Drafts of a choice's next tokens, each with the chance that it and those before it are right.

A draft never changes an answer. Its row is computed as the true token's would be, and is kept only if the model itself
chose that token. Chances start from what is usual, and are learned from each choice's own tokens, so no request learns
anything from another.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from substrate.engine.scheduler.jobs import Draft

MAX_DRAFT_TOKENS = 15  # which fills a band of the widest kernel, and a page
_LEAST_CHANCE = 0.1
_PRIOR_TRIES = 4
_WORTH_A_STOP = 0.4  # a draft with a lesser chance saves less than the device gains by running ahead

# How often a text goes on as it did where its last 1, 2, 3... tokens stood before.
_LOOKUP_ODDS = 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85


class Odds:
    """How often each kind of draft token has been right."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._hits, self._tries = [prior * _PRIOR_TRIES for prior in priors], [float(_PRIOR_TRIES)] * len(priors)

    def of(self, kind: int) -> float:
        return self._hits[kind] / self._tries[kind]

    def learn(self, kind: int, hit: bool) -> None:
        fade = 0.97  # an answer may begin or cease to quote
        self._hits[kind], self._tries[kind] = self._hits[kind] * fade + hit, self._tries[kind] * fade + 1


class Proposer:
    """This one drafts nothing."""

    def __init__(self) -> None:
        self.draft_tokens: list[int] = []
        self.chances: tuple[float, ...] = ()

    @property
    def offer(self) -> Draft | None:
        """A step of another model that would add a draft token."""
        return None

    def note(self, token: int) -> None:
        """The sequence has grown by this token."""

    def take_hidden(self, position: int, rows: NDArray[np.float32]) -> None:
        """The model's last hidden rows from this position on, if it has a head that drafts from them."""

    @property
    def match(self) -> int:
        """It wants a run of repeats to end once so many last tokens have occurred before. 0 is never."""
        return 0

    def renew(self, most: int, could_repeat: bool = False) -> None:
        """Between steps. If the job `could_repeat`, a draft costs it that run."""

    def release(self) -> None:
        self.draft_tokens, self.chances = [], ()


class PromptLookup(Proposer):
    """Finds where the sequence's last tokens stood before, and predicts that it goes on as it did there."""

    def __init__(self, tokens: Sequence[int]) -> None:
        super().__init__()
        self._text = "".join(map(chr, tokens))  # a character for each token, since Python searches strings fast
        self._matched = self._source = 0  # the last `_matched` tokens also stand just before `_source`
        self._odds = Odds(_LOOKUP_ODDS)

    def note(self, token: int) -> None:
        self._text = text = self._text + chr(token)
        if self._matched:
            self._odds.learn(self._matched - 1, hit := text[self._source] == text[-1])
            if hit and self._matched == len(_LOOKUP_ODDS):
                self._source += 1
                return
        self._matched = 0
        while self._matched < len(_LOOKUP_ODDS) and (found := text.rfind(text[-self._matched - 1 :], 0, -1)) >= 0:
            self._matched += 1
            self._source = found + self._matched

    @property
    def match(self) -> int:
        if self.chances:  # a good draft has been passed over, and so would the next be
            return 0
        return next((kind + 1 for kind in range(len(_LOOKUP_ODDS)) if self._odds.of(kind) >= _WORTH_A_STOP), 0)

    def renew(self, most: int, could_repeat: bool = False) -> None:
        chances, chance = [], 1.0
        is_worthwhile = self._matched and not (could_repeat and self._odds.of(self._matched - 1) < _WORTH_A_STOP)
        found = self._text[self._source : self._source + most] if is_worthwhile else ""
        for matched in range(self._matched, self._matched + len(found)):
            if (chance := chance * self._odds.of(min(matched, len(_LOOKUP_ODDS)) - 1)) < _LEAST_CHANCE:
                break
            chances.append(chance)
        self.draft_tokens, self.chances = list(map(ord, found[: len(chances)])), tuple(chances)
