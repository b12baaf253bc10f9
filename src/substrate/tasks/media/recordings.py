"""Reads an audio or video file as one channel of 16-bit samples."""

import contextlib
import io
from collections.abc import Iterator

import av
import numpy as np
from numpy.typing import NDArray

from substrate.core.errors import RequestError

MAX_DURATION_S = 90 * 60
_BLOCK_S = 20
_FORGIVEN_PACKETS = 3  # a recording that was stopped abruptly, or has a tag at its end, has one that will not decode

# Left out are playlists and the like, which would make FFmpeg open other files or addresses.
_FORMATS = "wav,w64,flac,mp3,aac,mov,ogg,matroska,aiff,caf,au,amr,asf,mpeg,mpegts,avi"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}


class Recording:
    """Making one decodes nothing. Headers often lack the length or are wrong about it, so the packets are counted."""

    def __init__(self, file: bytes) -> None:
        self._file = file
        self.duration_s = 0.0
        with self._opened() as (container, stream):
            for packet in container.demux(stream):
                self.duration_s += float((packet.duration or 0) * (stream.time_base or 0))
                _check_duration(self.duration_s)

    def blocks(self, rate: int) -> Iterator[NDArray[np.int16]]:
        """Its samples, some seconds at a time."""
        parts: list[NDArray[np.int16]] = []
        count = given = 0
        for frame in self._resampled(rate):
            # FFmpeg's own mixing would take a microphone array for a cinema, and drop the channel of the subwoofer.
            channels = np.asarray(frame.to_ndarray(), np.int16).reshape(frame.samples, -1)
            parts.append(channels.mean(axis=1, dtype=np.float32).astype(np.int16))
            _check_duration((count := count + frame.samples) / rate)
            if count - given >= _BLOCK_S * rate:
                yield np.concatenate(parts)
                parts, given = [], count
        yield np.concatenate([np.zeros(0, np.int16), *parts])

    def _resampled(self, rate: int) -> Iterator[av.AudioFrame]:
        resampler, shape = av.AudioResampler(), None
        for frame in self._frames():
            if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):  # as in joined MP3s
                yield from resampler.resample(None)
                resampler = av.AudioResampler("s16", rate=rate)
            frame.pts = None
            with _reading():
                resampled = resampler.resample(frame)
            yield from resampled
        yield from resampler.resample(None)

    def _frames(self) -> Iterator[av.AudioFrame]:
        damaged, heard_s = 0, 0.0
        with self._opened() as (container, stream):
            for packet in container.demux(stream):
                try:
                    frames = stream.codec_context.decode(packet)
                except av.InvalidDataError:
                    frames, damaged = [], damaged + 1
                if damaged > _FORGIVEN_PACKETS + heard_s / 10:
                    raise _refusal(f"is damaged after {heard_s:.1f} s")
                heard_s += sum(frame.samples / frame.sample_rate for frame in frames)
                yield from frames
        if damaged and not heard_s:
            raise _refusal("is damaged")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[av.container.InputContainer, av.AudioStream]]:
        with _reading(), av.open(io.BytesIO(self._file), "r", options=_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise _refusal("has no audio in it")
            if not container.streams.audio[0].codec_context:
                raise _refusal("has its audio in a codec that cannot be read")
            yield container, container.streams.audio[0]


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, ValueError):
        raise _refusal(
            "is damaged, or is not audio; WAV, MP3, M4A, MP4, WebM, Ogg and FLAC are among those read"
        ) from None


def _check_duration(seconds: float) -> None:
    if seconds > MAX_DURATION_S + 1:
        raise _refusal(f"is longer than the limit of {MAX_DURATION_S // 60} minutes; send it in parts")


def _refusal(reason: str) -> RequestError:
    return RequestError(f"the file {reason}", code="invalid_audio", param="file")
