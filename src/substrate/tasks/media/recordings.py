"""Reads an audio or video file as one channel of samples, with the sound and the times that a player would give it."""

import contextlib
import io
import itertools
from collections.abc import Iterator

import av
import numpy as np
from av.stream import Disposition
from numpy.typing import NDArray

from substrate.core.errors import RequestError
from substrate.tasks.media.joined import MAX_PARTS, outruns_its_header, parts_of

Samples = NDArray[np.float32]

MAX_DURATION_S = 90 * 60
_BLOCK_S = 20
_FORGIVEN_PACKETS = 3  # a recording that was stopped abruptly, or has a tag at its end, has one that will not decode
_HEADER_BYTES = 2**14  # with its tags and padding
_AMR_PAUSE_BYTES = 6  # a frame no longer than this stands for silence, and FFmpeg does not decode it
_LOUDEST = 2.0**31  # floats are meant to end at 1, but some programs store integers' values in them

# Left out are playlists and the like, which would make FFmpeg open other files or addresses.
_FORMATS = "wav,w64,flac,mp3,aac,mov,ogg,matroska,aiff,caf,au,amr,asf,mpeg,mpegts,avi"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# By default FFmpeg searches seconds of a WAV's samples for another codec, and hands them over in tiny packets.
_WAV_OPTIONS = _OPTIONS | {"max_probe_packets": "1", "max_size": "16384"}


class Recording:
    """Making one decodes nothing. Headers often lack the length or are wrong about it, so the packets are counted."""

    def __init__(self, file: bytes) -> None:
        self._parts = list(itertools.islice(parts_of(file), MAX_PARTS + 1))
        self.duration_s = 0.0
        if len(self._parts) > MAX_PARTS:
            raise _refusal(f"is over {MAX_PARTS:,} recordings joined end to end; send it in parts")
        if len(self._parts) > 1:
            self._parts = [part for part in self._parts if not _is_stray_header(part)] or self._parts
        for part in self._parts:
            with _opened(part) as (container, stream):
                clock = _Clock(container)
                for packet in container.demux(stream):
                    length_s = _length_s(packet)
                    self.duration_s += clock.silence_before(packet, length_s) + length_s
                    _check_duration(self.duration_s)

    def blocks(self, rate: int) -> Iterator[Samples]:
        """Its samples, from -1 to 1, some seconds at a time."""
        parts: list[Samples] = []
        count = given = 0
        for samples in self._mixed(rate):
            parts.append(samples)
            _check_duration((count := count + len(samples)) / rate)
            if count - given >= _BLOCK_S * rate:
                yield np.concatenate(parts)
                parts, given = [], count
        yield np.concatenate([np.zeros(0, np.float32), *parts])

    def _mixed(self, rate: int) -> Iterator[Samples]:
        """A second at a time. The channels and the rate may change on the way, as in joined MP3s."""
        for shape, run in itertools.groupby(self._sounds(), _shape_of):
            if not shape:
                _check_duration(silence_s := sum(each for each in run if isinstance(each, float)))
                length = round(silence_s * rate)
                yield from (np.zeros(min(rate, length - at), np.float32) for at in range(0, length, rate))
                continue
            resampler = av.AudioResampler("flt", rate=rate, frame_size=rate)
            for frame in itertools.chain((each for each in run if isinstance(each, av.AudioFrame)), [None]):
                with _reading():
                    resampled = resampler.resample(frame)
                yield from map(_mono, resampled)

    def _sounds(self) -> Iterator[av.AudioFrame | float]:
        """Decoded frames, and between them the seconds of any silence that the file does not spell out."""
        damaged, heard_s = 0, 0.0
        for part in self._parts:
            with _opened(part) as (container, stream):
                clock, is_amr = _Clock(container), stream.codec_context.name.startswith("amr")
                for packet in container.demux(stream):
                    frames = None
                    try:
                        if not (is_amr and 0 < packet.size <= _AMR_PAUSE_BYTES):
                            frames = stream.codec_context.decode(packet)
                    except av.InvalidDataError:
                        damaged += 1
                    if damaged > _FORGIVEN_PACKETS + heard_s / 10:
                        raise _refusal(f"is damaged after {heard_s:.1f} s")
                    if frames is None:
                        yield clock.silence_before(packet, _length_s(packet)) + _length_s(packet)
                    for frame in frames or ():
                        heard_s += (length_s := frame.samples / frame.sample_rate)
                        if silence_s := clock.silence_before(frame, length_s):
                            yield silence_s
                        frame.pts = None
                        yield frame
        if damaged and not heard_s:
            raise _refusal("is damaged")


class _Clock:
    """Follows a track's timestamps, to find where it starts late or has a hole."""

    _JITTER_S = 0.1
    _LONGEST_LEAD_S = 60  # a file that starts later is a piece of a longer stream, and is played from its own start
    _LONGEST_BROADCAST_HOLE_S = 10  # in a broadcast, a longer jump is a change of clock

    def __init__(self, container: av.container.InputContainer) -> None:
        name, start_s = container.format.name.partition(",")[0], (container.start_time or 0) / av.time_base
        self._has_times = name in ("matroska", "mov", "ogg", "asf", "mpeg", "mpegts")  # others' are FFmpeg's guesses
        self._longest_hole_s = self._LONGEST_BROADCAST_HOLE_S if name.startswith("mpeg") else float("inf")
        self._due_s = 0.0 if name in ("matroska", "mov") and start_s <= self._LONGEST_LEAD_S else start_s

    def silence_before(self, sound: "av.Packet[av.AudioStream] | av.AudioFrame", length_s: float) -> float:
        late_s = 0.0
        if self._has_times and sound.pts is not None and sound.time_base:
            late_s = sound.pts * float(sound.time_base) - self._due_s
        self._due_s += length_s + (late_s if abs(late_s) > self._JITTER_S else 0)
        return late_s if self._JITTER_S < late_s <= self._longest_hole_s else 0.0


def _length_s(packet: "av.Packet[av.AudioStream]") -> float:
    return max(packet.duration or 0, 0) * float(packet.time_base or 0)


def _shape_of(sound: av.AudioFrame | float) -> tuple[str, str, int] | None:
    return None if isinstance(sound, float) else (sound.format.name, sound.layout.name, sound.sample_rate)


def _mono(frame: av.AudioFrame) -> Samples:
    """FFmpeg's own mixing would take a microphone array for a cinema, and drop the channel of the subwoofer."""
    channels = np.nan_to_num(np.asarray(frame.to_ndarray(), np.float32), posinf=0, neginf=0).reshape(frame.samples, -1)
    channels = channels.clip(-_LOUDEST, _LOUDEST)
    if channels.shape[1] == 1:
        return channels[:, 0]
    # A channel that is wired the other way round would cancel the loudest one, so it is turned over.
    products = np.cov(channels.T, bias=True)
    loudest = int(products.diagonal().argmax())
    opposed = products[loudest] < -0.3 * np.sqrt(products.diagonal() * products[loudest, loudest])
    signs = np.where(opposed == opposed[0], 1, -1)
    return np.asarray(channels @ (signs / len(signs)).astype(np.float32))


def _is_stray_header(part: bytes) -> bool:
    """A recorder that is started again, or stopped at once, leaves a header or the start of one with no sound."""
    if len(part) > _HEADER_BYTES:
        return False
    try:
        with _opened(part):
            return False
    except RequestError:
        return True


@contextlib.contextmanager
def _opened(file: bytes) -> Iterator[tuple[av.container.InputContainer, av.AudioStream]]:
    """With the track that a player would choose: the first that is marked as the default, or else the first."""
    options = _OPTIONS
    if file.startswith(b"RIFF") and file.startswith(b"WAVE", 8):
        options = _WAV_OPTIONS | {"ignore_length": str(int(outruns_its_header(file)))}
    with _reading(), av.open(io.BytesIO(file), "r", options=options, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise _refusal("has no audio in it")
        stream = max(container.streams.audio, key=lambda each: bool(each.disposition & Disposition.default))
        if not stream.codec_context:
            raise _refusal("has its audio in a codec that cannot be read")
        yield container, stream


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
