"""When each word was said. A few heads of Whisper's cross-attention look at the sound of the token that comes next, and
dynamic time warping finds the one path through their weights that never goes back."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from substrate.core.transcription import Segment, Word
from substrate.tasks.generate.spelling import Spelling
from substrate.tasks.transcribe.grammar import FRAMES_PER_TICK
from substrate.tasks.transcribe.spectrogram import FRAMES_PER_S, Floats

_MEDIAN_OF = 7  # ticks
_WITHOUT_SPACES = "zh", "yue", "ja", "th", "lo", "my"


@dataclass(frozen=True, slots=True)
class Alignment:
    """Of one window. Its arrays have those heads side by side."""

    keys: Floats  # of each tick
    queries: Floats  # of each token that it said, but for the last
    said: list[int]
    segments: list[Segment]  # those that were kept
    frames: range
    language: str


def timed_words(alignment: Alignment, spelling: Spelling, head_size: int) -> Iterator[Word]:
    """A word lies within its segment, which is trimmed to the speech."""
    ticks, said = warp(_weights(alignment, head_size)), alignment.said
    times_s = (alignment.frames.start + FRAMES_PER_TICK * np.r_[0, ticks, ticks[-1]]) / FRAMES_PER_S
    at = 0
    for segment in alignment.segments:
        count = len(segment.tokens)
        at = next(first for first in range(at, len(said)) if tuple(said[first : first + count]) == segment.tokens)
        edges_s = times_s[at : at + count + 1].clip(segment.start_s, segment.end_s).round(2).tolist()
        pieces = list(map(spelling.spell, segment.tokens))
        for text, first, end in split_words(pieces, alignment.language not in _WITHOUT_SPACES):
            yield Word(text, edges_s[first], edges_s[end])
        at += count


def split_words(pieces: Sequence[bytes], has_spaces: bool) -> list[tuple[str, int, int]]:
    """Each with its first token and their end. Punctuation goes with the word before it, or else with the next."""
    words, decoder, first = list[tuple[str, int, int]](), codecs.getincrementaldecoder("utf-8")("replace"), 0
    text = ""
    for end, piece in enumerate(pieces, 1):
        text += decoder.decode(piece, final=end == len(pieces))
        if decoder.getstate()[0]:  # in the middle of a character
            continue
        begins = text[:1].isspace() if has_spaces else any(map(str.isalnum, text))
        if words and not (begins and any(map(str.isalnum, words[-1][0]))):
            before, first, _ = words.pop()
            text = before + text
        words.append((text, first, end))
        text, first = "", end
    return [(text.strip(), first, end) for text, first, end in words if text.strip()]


def warp(weights: Floats) -> NDArray[np.intp]:
    """For [tokens, ticks], the tick at which the heaviest path from corner to corner reaches each token."""
    totals, entries = np.r_[0.0, np.full(weights.shape[1] - 1, -np.inf)], []
    for token, row in enumerate(weights.astype(np.float64)):
        # The path enters a row from above or from the corner, and then goes along it.
        diagonal = np.r_[-np.inf, totals[:-1]] if token else np.full_like(totals, -np.inf)
        along = np.cumsum(row)
        entering = np.maximum(totals, diagonal) - (along - row)
        best = np.maximum.accumulate(entering)
        entries.append((np.maximum.accumulate(np.where(entering == best, np.arange(len(row)), 0)), diagonal > totals))
        totals = best + along
    ticks, tick = np.zeros(len(weights), np.intp), weights.shape[1] - 1
    for token, (entered_at, is_from_the_corner) in reversed(list(enumerate(entries))):
        ticks[token] = tick = entered_at[tick]
        tick -= is_from_the_corner[tick]
    return ticks


def _weights(alignment: Alignment, head_size: int) -> Floats:
    """[tokens, ticks]: the mean over the heads, each standardised across the tokens and smoothed in time."""
    ticks, heads = max(len(alignment.frames) // FRAMES_PER_TICK, 1), alignment.keys.shape[1] // head_size
    total = np.zeros((len(alignment.queries), ticks), np.float32)
    for queries, keys in zip(np.hsplit(alignment.queries, heads), np.hsplit(alignment.keys, heads), strict=True):
        scores = queries @ keys.T * np.float32(head_size**-0.5)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = (weights / weights.sum(axis=1, keepdims=True))[:, :ticks]
        weights = (weights - weights.mean(axis=0)) / (weights.std(axis=0) + np.float32(1e-20))
        around = sliding_window_view(np.pad(weights, [(0, 0), (_MEDIAN_OF // 2,) * 2], "reflect"), _MEDIAN_OF, axis=1)
        total += np.sort(around)[..., _MEDIAN_OF // 2]
    return np.asarray(total / heads, np.float32)
