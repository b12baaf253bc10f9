"""Cuts live audio into turns, at its pauses or where the caller says. Positions are in samples at 16 kHz."""

import io
import wave
from dataclasses import dataclass
from typing import Literal

import av
import numpy as np

from substrate.tasks.transcribe.spectrogram import CHUNK, SAMPLE_RATE
from substrate.tasks.transcribe.voice import VoiceDetector

Codec = Literal["pcm_s16le", "pcm_mulaw", "pcm_alaw"]

PER_MS = SAMPLE_RATE // 1000
MAX_TURN_S = 120
_LEAST_VOICE = 3  # chunks over the threshold, as for a file. A click has fewer.
_STILL_VOICE = 0.7  # of the threshold: under this, a pause begins
_LONGEST_ONSET = SAMPLE_RATE  # of doubtful sound that is kept before a voice is certain


@dataclass(frozen=True, slots=True)
class VadSettings:
    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500


@dataclass(frozen=True, slots=True)
class Started:
    at_ms: int


@dataclass(frozen=True, slots=True)
class Ended:
    at_ms: int
    audio: bytes  # a WAV file
    was_started: bool


def as_wav(pcm: bytes | bytearray) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(pcm)
    return file.getvalue()


class PcmDecoder:
    """From one channel without a container, in pieces of any size, to 16-bit samples at 16 kHz."""

    def __init__(self, codec: Codec, rate: int) -> None:
        self._context = av.CodecContext.create(codec, "r")
        assert isinstance(self._context, av.AudioCodecContext)
        self._context.sample_rate, self._context.layout = rate, "mono"
        self._width, self._rest = 2 if codec == "pcm_s16le" else 1, b""
        self._resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
        self.bytes_per_s = rate * self._width

    def decode(self, data: bytes) -> bytes:
        data = self._rest + data
        whole = len(data) - len(data) % self._width
        self._rest = data[whole:]
        assert isinstance(self._context, av.AudioCodecContext)
        return self._resample(*self._context.decode(av.Packet(data[:whole]))) if whole else b""

    def flush(self) -> bytes:
        """The millisecond or two that the resampler holds back."""
        rest, self._resampler = self._resample(None), av.AudioResampler("s16", "mono", SAMPLE_RATE)
        return rest

    def _resample(self, *frames: av.AudioFrame | None) -> bytes:
        return b"".join(each.to_ndarray().tobytes() for frame in frames for each in self._resampler.resample(frame))


class TurnBuffer:
    """Holds the turn that has not ended. Between turns that is only the padding, unless `detection` is None."""

    def __init__(self) -> None:
        self.detection: VadSettings | None = VadSettings()
        self.is_started = False
        self.voiced_until = 0
        self._detector, self._pcm = VoiceDetector(), bytearray()
        self._start = self._judged = 0  # of what is held; and how far the detector has come
        self._onset: int | None = None
        self._voiced = 0  # chunks since the onset
        self._pause: int | None = None  # where it began

    @property
    def length_ms(self) -> float:
        return len(self._pcm) / 2 / PER_MS

    @property
    def is_speaking(self) -> bool:
        return self._voiced >= _LEAST_VOICE and self._pause is None

    def so_far(self) -> bytes:
        return as_wav(self._pcm)

    def add(self, pcm: bytes) -> list[Started | Ended]:
        self._pcm += pcm
        changes: list[Started | Ended] = []
        for chance in self._detector.add(np.divide(np.frombuffer(pcm, np.int16), 32768, dtype=np.float32)).tolist():
            self._judged += CHUNK
            if change := self._judge(chance):
                changes.append(change)
        return changes

    def end(self, at: int | None = None) -> Ended:
        at = self._start + len(self._pcm) // 2 if at is None else at
        ended = Ended(at // PER_MS, as_wav(self._take(at)), self.is_started)
        self.is_started, self._onset, self._voiced, self._pause = False, None, 0, None
        return ended

    def _judge(self, chance: float) -> Started | Ended | None:
        detection, now = self.detection or VadSettings(), self._judged
        if chance > detection.threshold:
            self._voiced, self._pause, self.voiced_until = self._voiced + 1, None, now
            self._onset = now - CHUNK if self._onset is None else self._onset
        elif chance <= detection.threshold * _STILL_VOICE and self._pause is None:
            self._pause = now - CHUNK
        if now - self._start >= MAX_TURN_S * SAMPLE_RATE and (self.is_started or not self.detection):
            return self.end(now)
        if not self.detection:
            return None
        if self.is_started:
            is_over = self._pause is not None and now - self._pause >= detection.silence_duration_ms * PER_MS
            return self.end(now) if is_over else None
        if self._pause is not None:
            self._onset, self._voiced = None, 0
        onset = now if self._onset is None else max(self._onset, now - _LONGEST_ONSET)
        self._take(onset - detection.prefix_padding_ms * PER_MS)
        self.is_started = self._voiced >= _LEAST_VOICE
        return Started(self._start // PER_MS) if self.is_started else None

    def _take(self, until: int) -> bytearray:
        size = 2 * max(until - self._start, 0)
        taken, self._start = self._pcm[:size], self._start + size // 2
        del self._pcm[:size]
        return taken
