"""Tells a window without speech, in which Whisper would make words up.

Steady sound is found without the model, and costs no step. Other noise is left to the model's own doubt.
"""

import numpy as np

from substrate.tasks.transcribe.spectrogram import FRAMES_PER_S, Floats

_BLOCK = FRAMES_PER_S // 10
_BANDS = 8
# Measured in these blocks and bands: speech 5 dB below white noise rises by 17 dB, and noise or hum alone by 2 to 6.
_LEAST_RISE_DB = 8.0
_RANGE_DB = 60.0

# Above each probability of no speech, the mean log-probability that the words need in order to be believed.
_DOUBTS = {0.6: -1.0, 0.85: -0.4}


class Loudness:
    def __init__(self, frames: Floats) -> None:
        blocks = frames[: len(frames) // _BLOCK * _BLOCK].reshape(-1, _BLOCK, frames.shape[1])
        bands = np.unique(np.arange(_BANDS) * frames.shape[1] // _BANDS)
        power = sum(np.add.reduceat(10 ** blocks[:, frame], bands, axis=1) for frame in range(_BLOCK))
        self._decibels = 10 * np.log10(power)

    def next_sound(self, start: int, end: int, window: int) -> int:
        """Where the next window that is worth hearing starts. After a steady one, that is just before the sound
        changes, since Whisper dates a window's first words to its start."""
        at = start
        while at < end and self.is_steady(at, min(at + window, end)):
            at = min(at + window, end)
        if start < at < end:
            last = min(at + window, end) - 2 * FRAMES_PER_S
            while at < last and self.is_steady(at - window, at + 3 * FRAMES_PER_S // 2):
                at += FRAMES_PER_S
        return at

    def is_steady(self, start: int, end: int) -> bool:
        """Under a second, a single vowel might be. So little is judged with what led to it, unless it has no sound."""
        levels = self._decibels[start // _BLOCK : end // _BLOCK]
        if len(levels) * _BLOCK < FRAMES_PER_S:
            mute = not len(levels) or bool(np.ptp(levels, axis=0).max() == 0)
            return mute or (start >= FRAMES_PER_S and self.is_steady(start - FRAMES_PER_S, end))
        levels = np.sort(np.maximum(levels, levels.max() - _RANGE_DB), axis=0)
        return bool((levels[-1] - levels[len(levels) // 5]).max() < _LEAST_RISE_DB)


def least_believable(no_speech: float) -> float | None:
    """The mean log-probability that a window's words need; None if they need none."""
    return max((logprob for doubt, logprob in _DOUBTS.items() if no_speech > doubt), default=None)
