"""A request for the words in a recording, and the pieces of its answer."""

from dataclasses import dataclass

from substrate.core.requests import Request


@dataclass(frozen=True, slots=True)
class Segment:
    window_s: float  # where the window begins that it was heard in
    start_s: float
    end_s: float
    text: str
    tokens: tuple[int, ...]
    mean_logprob: float
    no_speech: float  # the model's probability that its window holds no speech


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    start_s: float
    end_s: float


@dataclass(frozen=True, slots=True)
class Heard:
    """More of the text, and the segments that have ended. The last piece of an answer has its `duration_s`."""

    text: str = ""
    segments: tuple[Segment, ...] = ()
    language: str | None = None
    duration_s: float | None = None
    words: tuple[Word, ...] = ()  # of the window that has just ended, if their times were asked for


@dataclass(frozen=True)
class TranscribeRequest(Request[Heard]):
    kind = "transcribe"
    audio: bytes
    translate: bool = False  # into English
    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0
    timestamps: bool = False
    word_times: bool = False
