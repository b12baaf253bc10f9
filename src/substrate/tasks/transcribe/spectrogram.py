"""Whisper's view of sound: the logarithm of the power in mel bands, a hundred times a second."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

SAMPLE_RATE, HOP, FRAMES_PER_S = 16_000, 160, 100
CHUNK = 512  # samples that get one probability from the voice detector
_SPAN = 400  # samples in one frame
SILENCE = -10.0
_FAINTEST = np.float32(1e-20)  # far below SILENCE, since a very quiet recording is lifted later
_RANGE = 8.0  # 80 dB: what is further below a window's peak is not told apart


def magnitudes(frames: Floats) -> Floats:
    """The spectrum along the last axis, under a Hann window."""
    span = frames.shape[-1]
    # Asked for no scaling, NumPy would compute in float64 and take three times as long. So the window undoes one.
    window = (np.hanning(span + 1)[:-1] * span).astype(np.float32)
    return np.asarray(np.abs(np.fft.rfft(frames * window, norm="forward")), np.float32)


def mel_filters(bands: int) -> Floats:
    """[frequencies, bands]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz and then not."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / growth, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    hertz = np.fft.rfftfreq(_SPAN, 1 / SAMPLE_RATE)[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    triangles = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clip(0)
    return np.asarray(triangles * 2 / (high - low), np.float32)


class Spectrogram:
    """Grows by blocks of samples from -1 to 1, and keeps none of them."""

    def __init__(self, filters: Floats) -> None:
        self.samples = 0
        self._filters = filters
        self._parts = [np.zeros((0, filters.shape[1]), np.float32)]
        self._rest = np.zeros(0, np.float32)

    def add(self, samples: Floats) -> None:
        if not self.samples and len(samples):  # a frame is centred on its time, so the first reaches before the start
            self._rest = np.pad(samples[:_SPAN], (0, _SPAN))[_SPAN // 2 : 0 : -1]
        self.samples += len(samples)
        self._consume(samples)

    def finish(self) -> Floats:
        """[frames, bands]. The last few frames hear the sound fade into the silence that follows it."""
        self._consume(np.zeros(_SPAN, np.float32))
        parts, self._parts = self._parts, []
        return np.concatenate(parts)

    def _consume(self, samples: Floats) -> None:
        self._rest = np.concatenate([self._rest, samples])
        if len(self._rest) >= _SPAN:
            frames = np.lib.stride_tricks.sliding_window_view(self._rest, _SPAN)[::HOP]
            power = np.square(magnitudes(frames))
            self._parts.append(np.log10(np.maximum(power @ self._filters, _FAINTEST)))
            self._rest = self._rest[len(frames) * HOP :]


def as_window(frames: Floats, length: int) -> Floats:
    """The encoder's input: filled up with silence, limited in range, and scaled to about ±1."""
    window = np.full((length, frames.shape[1]), SILENCE, np.float32)
    window[: len(frames)] = frames
    np.maximum(window, max(window.max() - _RANGE, SILENCE), out=window)
    window += 4
    window /= 4
    return window
