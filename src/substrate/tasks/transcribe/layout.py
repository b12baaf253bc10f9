"""Where a recording has speech, and so where its windows are cut. All positions are in frames of the spectrogram.

A **voice** is a run of speech without a pause, as the voice activity detector finds it. The detector can miss singing
and whispering, so any other **sound** that is not steady is offered to Whisper too, whose words for it are doubted.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from substrate.tasks.transcribe.spectrogram import CHUNK, FRAMES_PER_S, HOP, Floats

# A voice lasts while its probability is over the first, and must be over the second in three chunks.
_MAYBE, _SURELY, _LEAST_VOICE = 0.3, 0.5, 3 * CHUNK // HOP
_LEAST_PAUSE = 25
_LONG_PAUSE = 50  # as between sentences or speakers
_BREAK = 4 * FRAMES_PER_S  # speech after a pause this long gets a new window, since Whisper loses its place in one
_MARGIN = 50  # heard before and after a window's sound, for the soft edges of words

_BLOCK = FRAMES_PER_S // 10  # loudness is measured in these, and in a few bands
_BANDS = 8
# Measured in these blocks and bands: speech 5 dB below white noise rises by 17 dB, and noise or hum alone by 2 to 6.
_LEAST_RISE_DB = 8.0
_RANGE_DB = 60.0
_QUIETEST_DB = -90.0  # a little over the rounding of 16-bit samples
_USUAL_PEAK_DB = (0.0, 35.0)  # of speech at the levels that Whisper is used to
_USUAL_DIP_DB = 13.0  # within one speaker's sentence; a deeper dip is filled, and from about 20 dB wholly


@dataclass(frozen=True, slots=True)
class Cut:
    """What one window hears."""

    frames: range
    voices: Sequence[range] = ()
    sounds: Sequence[range] = ()  # voices included
    severed: bool = False  # it had to end in the middle of a sound

    @property
    def speech_s(self) -> float:
        return sum(map(len, self.voices)) / FRAMES_PER_S

    def first_utterance(self) -> "Cut | None":
        """Up to the first long pause that follows enough speech to tell its language by, if there is one."""
        for pause in (range(before.stop, after.start) for before, after in pairwise(self.voices)):
            start, stop = self.frames.start, pause.start + min(len(pause) // 2, _MARGIN)
            if len(pause) >= _LONG_PAUSE and sum(map(len, voices := _within(self.voices, start, stop))) >= FRAMES_PER_S:
                return Cut(range(start, stop), voices, _within(self.sounds, start, stop))
        return None


@dataclass(slots=True)
class Layout:
    length: int
    decibels: Floats  # of each block
    voiced: NDArray[np.bool_]  # of each frame
    voices: list[range]
    sounds: list[range]
    stops: list[int]  # of the windows, if each is heard once
    frames_before: list[int]  # each of them

    @staticmethod
    def of(frames: Floats, probabilities: Floats, length: int, window: int) -> "Layout":
        """`frames` is the spectrogram, `probabilities` are the detector's, and `window` is the longest cut."""
        blocks = frames[: len(frames) // _BLOCK * _BLOCK].reshape(-1, _BLOCK, frames.shape[1])
        bands = np.unique(np.arange(_BANDS) * frames.shape[1] // _BANDS)
        power = sum(np.add.reduceat(10 ** blocks[:, frame], bands, axis=1) for frame in range(_BLOCK)) / _BLOCK

        chances, voiced = probabilities[np.arange(length) * HOP // CHUNK], np.zeros(length, bool)
        for run in _runs(chances > _MAYBE, _LEAST_PAUSE):
            voiced[run.start : run.stop] = np.count_nonzero(chances[run.start : run.stop] > _SURELY) >= _LEAST_VOICE
        layout = Layout(length, 10 * np.log10(np.sum(power, axis=1)), voiced, _runs(voiced, 1), [], [], [])
        rising = np.pad(np.repeat(_rising(10 * np.log10(power), window // _BLOCK), _BLOCK), (0, _BLOCK))[:length]
        layout.sounds = [run for run in _runs(rising | voiced, _LONG_PAUSE) if layout._is_worth_hearing(run)]

        cuts: list[range] = []
        while cut := layout.cut(cuts[-1].stop if cuts else 0, window):
            cuts.append(cut.frames)
        layout.stops, layout.frames_before = [each.stop for each in cuts], [0, *accumulate(map(len, cuts))]
        return layout

    def cut(self, seek: int, reach: int) -> Cut | None:
        """The next window from `seek` on, of at most `reach` frames. None if nothing is left to hear."""
        first = next(filter(self._is_worth_hearing, _within(self.sounds, seek, self.length, most=2)), None)
        if not first:
            return None
        margin = min(_MARGIN, reach // 8)
        start = seek if first.start - seek <= 2 * margin else first.start - margin
        stop = min(start + reach, self.length)
        voices = _within(self.voices, start, stop)
        if breaks := [after.start for before, after in pairwise(voices) if after.start - before.stop >= _BREAK]:
            stop = breaks[0] - margin
        elif stop < self.length:
            stop = self._best_stop(range(stop - reach // 3, stop))
            for tail in _within(self.voices, stop, self.length, most=1):
                if len(tail) < _LEAST_VOICE:  # too short for a window of its own
                    stop = tail.stop if tail.stop <= start + reach else tail.stop - _LEAST_PAUSE
        last = _within(self.sounds, start, stop)[-1]
        stop = stop if stop - last.stop <= 2 * margin else last.stop + margin
        voices = _within(self.voices, start, stop)
        goes_on = last.stop == stop < self.length
        severed = goes_on and (not voices or voices[-1].stop == stop)
        return Cut(range(start, stop), voices, _within(self.sounds, start, stop), severed)

    def after(self, frame: int) -> tuple[int, int]:
        """How many windows follow if each is heard once, and their frames in all."""
        done = bisect_right(self.stops, frame)
        return len(self.stops) - done, self.frames_before[-1] - self.frames_before[done]

    def gains(self, frames: range) -> Floats:
        """[frames, 1], to add to the spectrogram. Whisper passes over a much quieter speaker, who is lifted."""
        decibels = self.decibels[frames.start // _BLOCK : -(-frames.stop // _BLOCK)]
        times = (np.arange(len(decibels)) + frames.start // _BLOCK) * _BLOCK + _BLOCK // 2
        voiced = self.voiced[np.minimum(times, self.length - 1)]
        if not voiced.any():
            return np.zeros((len(frames), 1), np.float32)
        peak = decibels[voiced].max()
        around = np.pad(np.where(voiced, decibels, -np.inf), 5, constant_values=-np.inf)
        dips = peak - sliding_window_view(around, 11).max(axis=1)[voiced]
        lifts = np.interp(times, times[voiced], np.clip(3 * (dips - _USUAL_DIP_DB), 0, dips))
        lifts = np.minimum(lifts, np.maximum(peak - decibels, 0)) + np.clip(peak, *_USUAL_PEAK_DB) - peak
        return np.asarray(np.interp(np.arange(frames.start, frames.stop), times, lifts / 10), np.float32)[:, None]

    def _is_worth_hearing(self, sound: range) -> bool:
        """A click is not, nor the last breath of a sound that has been heard."""
        return len(sound) >= _LONG_PAUSE or int(self.voiced[sound.start : sound.stop].sum()) >= _LEAST_VOICE

    def _best_stop(self, among: range) -> int:
        """The latest place that is well inside a pause. In speech without one, the quietest moment."""
        voiced = self.voiced[among.start : among.stop]
        if pauses := _runs(~voiced, 1):
            pause = max(reversed(pauses), key=lambda each: min(len(each), _LONG_PAUSE))
            if len(pause) >= _LEAST_PAUSE:
                return among.start + pause.stop - min(len(pause) // 2, _MARGIN)
        first = among.start // _BLOCK
        return (first + int(self.decibels[first : among.stop // _BLOCK].argmin())) * _BLOCK + _BLOCK // 2


def _rising(decibels: Floats, span: int) -> NDArray[np.bool_]:
    """The blocks in which some band stands out from the usual level of the `span` of blocks that they are in."""
    rising = np.zeros(len(decibels), bool)
    for start in range(0, len(decibels), span):
        first = max(min(start, len(decibels) - span), 0)
        levels = decibels[first : first + span]
        levels = np.maximum(levels, max(levels.max() - _RANGE_DB, _QUIETEST_DB))
        usual = np.sort(levels, axis=0)[len(levels) // 5]
        rising[start : start + span] = (levels[start - first :] - usual).max(axis=1) >= _LEAST_RISE_DB
    return rising


def _runs(marked: NDArray[np.bool_], least_gap: int) -> list[range]:
    """The runs of marked places, joined across any shorter gap."""
    places = np.flatnonzero(marked)
    gaps = np.flatnonzero(np.diff(places) > least_gap)
    starts, lasts = np.r_[places[:1], places[gaps + 1]], np.r_[places[gaps], places[-1:]]
    return [range(start, last + 1) for start, last in zip(starts.tolist(), lasts.tolist(), strict=True)]


def _within(runs: Sequence[range], start: int, stop: int, most: int | None = None) -> list[range]:
    """The parts of ordered runs that lie between two places."""
    first, end = bisect_right(runs, start, key=lambda run: run.stop), bisect_left(runs, stop, key=lambda run: run.start)
    return [range(max(run.start, start), min(run.stop, stop)) for run in runs[first:end][:most]]
