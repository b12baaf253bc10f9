"""Whisper's special tokens, and the rules of what may follow what.

A window is decoded from `[previous, ...prompt] start [language task] [no_timestamps]`. With timestamps, its answer is
segments of the form `timestamp ...text timestamp`, and then `end`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from substrate.tasks.generate.spelling import Spelling

FRAMES_PER_TICK = 2  # timestamps count fiftieths of a second

_LOOP_TIMES, _LONGEST_PHRASE = 4, 24  # how often a phrase comes in a loop at least, and its most tokens


@dataclass(frozen=True, slots=True)
class WhisperGrammar:
    spelling: Spelling
    start: int
    end: int
    no_timestamps: int  # the token before it stands for no speech, and those after it are timestamps
    languages: dict[int, str]
    tasks: dict[str, int]
    not_languages: list[range]
    never: list[range]
    not_first: list[range]
    latest_start: int | None  # the last timestamp that a window may begin with, in ticks

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def text_of(self, tokens: Sequence[int]) -> str:
        return b"".join(self.spelling.spell(token) for token in tokens if token < self.end).decode(errors="ignore")

    def opening(self, language: str, translate: bool, timestamps: bool) -> list[int]:
        tokens = [self.start]
        if self.languages:
            task = self.tasks["translate" if translate else "transcribe"]
            tokens += [next(token for token, code in self.languages.items() if code == language), task]
        return tokens if timestamps else [*tokens, self.no_timestamps]

    def banned(self, said: Sequence[int], timestamps: bool, word: int | None = None) -> list[range]:
        """The tokens that cannot follow those that a window has `said` so far, and one more `word`."""
        zero, size = self.first_timestamp, self.spelling.size
        banned = [*self.never, *each_of(None if word is None else [word], size)]
        if not timestamps:
            return [*banned, *([] if said else self.not_first), range(zero, size)]
        if not said:
            latest = self.latest_start
            return [range(zero), range(size if latest is None else min(zero + latest + 1, size), size)]
        stamps = [token for token in said if token >= zero]
        if len(stamps) % 2 == 0:  # between segments: the next may begin where the last one ended
            return [*self.never, range(self.end), range(zero, stamps[-1])]
        return [*banned, range(zero, size if said[-1] >= zero else stamps[-1] + 1)]


def each_of(tokens: list[int] | None, size: int) -> list[range]:
    return [range(token, token + 1) for token in tokens or () if token < size]


def loop_in(text: list[int], least_tokens: int) -> int | None:
    """If the text ends in one phrase over and over, the token that would carry that on."""
    for period in range(1, _LONGEST_PHRASE + 1):
        length = max(least_tokens, _LOOP_TIMES * period)
        if len(text) >= length and text[-length:-period] == text[period - length :]:
            return text[-period]
    return None
