"""Changes the speed of speech, and writes it in a file's format as it comes."""

import contextlib
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from substrate.core.speaking import Spoken

SAMPLE_RATE = 24_000  # of every format, as at OpenAI
Format = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]


class Encoding(NamedTuple):
    media_type: str
    container: str
    codec: str
    bit_rate: int = 0


ENCODINGS: dict[Format, Encoding] = {
    "mp3": Encoding("audio/mpeg", "mp3", "libmp3lame", 64_000),
    "opus": Encoding("audio/ogg", "ogg", "libopus", 48_000),
    "aac": Encoding("audio/aac", "adts", "aac", 64_000),
    "flac": Encoding("audio/flac", "flac", "flac"),
    "wav": Encoding("audio/wav", "wav", "pcm_s16le"),
    "pcm": Encoding("audio/pcm", "s16le", "pcm_s16le"),
}
# No tags or padding, and no holding back: by default, Ogg would gather a second of sound into each page.
_OPTIONS = {"fflags": "+bitexact+flush_packets", "id3v2_version": "0", "page_duration": "60000"}
_OPTIONS |= {"metadata_header_padding": "0"}
_SLOWEST_TEMPO = 0.5  # that one of FFmpeg's filters takes


def at_speed(samples: NDArray[np.int16], rate: int, speed: float) -> NDArray[np.int16]:
    """At the same pitch. A voice's own length scale would fall short, since it gives each phoneme whole frames."""
    if not len(samples):
        return samples
    graph, tempos = av.filter.Graph(), [speed] if speed >= _SLOWEST_TEMPO else [math.sqrt(speed)] * 2
    source = graph.add_abuffer(format="s16", sample_rate=rate, layout="mono")
    graph.link_nodes(source, *(graph.add("atempo", str(x)) for x in tempos), graph.add("abuffersink")).configure()
    graph.push(_frame(samples, rate))
    graph.push(None)
    parts = [samples[:0]]
    with contextlib.suppress(EOFError):
        while isinstance(frame := graph.pull(), av.AudioFrame):
            parts.append(np.asarray(frame.to_ndarray(), np.int16).ravel())
    return np.concatenate(parts)


class _Pipe:
    """It cannot seek, so nothing that has been written is changed later."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._parts.append(data)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


class SoundWriter:
    """What its methods return, end to end, is one file. They block."""

    def __init__(self, format: Format) -> None:
        encoding, self._pipe = ENCODINGS[format], _Pipe()
        self._file = av.open(self._pipe, "w", encoding.container, container_options=dict(_OPTIONS))
        stream = self._file.add_stream(encoding.codec, SAMPLE_RATE, layout="mono", bit_rate=encoding.bit_rate)
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        self._file.start_encoding()

    def write(self, pieces: Iterable[Spoken]) -> bytes:
        for piece in pieces:
            self._file.mux(self._stream.encode(_frame(np.frombuffer(piece.samples, np.int16), piece.sample_rate)))
        return self._pipe.take()

    def end(self) -> bytes:
        self._file.mux(self._stream.encode(None))
        self._file.close()
        return self._pipe.take()


def _frame(samples: NDArray[np.int16], rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate = rate
    return frame
