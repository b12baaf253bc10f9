"""How much work a recording will be, which is known only afterwards. Admission needs a high estimate beforehand."""

import math

from substrate.tasks.transcribe.spectrogram import FRAMES_PER_S

_OVERHEAD_TOKENS = 8  # of any window: its opening, its end, and a few words even in a moment of audio
_LEAST_RATE = 3.0
_WINDOW_USE = 0.8  # a window ends in a pause, short of its full length
_HEARD_AGAIN = 0.2  # of windows, in which Whisper stops early


class Forecast:
    """Follows a quantile of about 0.95 of the tokens that a second of this model's recordings has given."""

    def __init__(self, window_frames: int) -> None:
        self._window_frames = window_frames
        self._tokens_per_s = 5.0  # brisk English, with timestamps

    def tokens(self, frames: int) -> int:
        return _OVERHEAD_TOKENS + math.ceil(self._tokens_per_s * frames / FRAMES_PER_S)

    def later_windows(self, frames: int) -> int:
        """How many follow the first, in a recording that has not been decoded yet."""
        return max(math.ceil((frames - self._window_frames) / (self._window_frames * _WINDOW_USE)), 0)

    def with_repeats(self, windows: int) -> int:
        return windows + round(windows * _HEARD_AGAIN)

    def learn(self, frames: int, tokens: int) -> None:
        self._tokens_per_s = max(self._tokens_per_s * (1.2 if tokens > self.tokens(frames) else 0.99), _LEAST_RATE)
