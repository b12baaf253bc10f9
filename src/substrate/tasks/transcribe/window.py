"""The words of one window of audio: from the decoder's tokens to text and segments, and to where the next starts."""

from dataclasses import dataclass, field
from statistics import fmean

from substrate.core.transcription import Heard, Segment
from substrate.tasks.generate.transcript import Transcript
from substrate.tasks.transcribe.grammar import FRAMES_PER_TICK, Grammar
from substrate.tasks.transcribe.silence import least_believable
from substrate.tasks.transcribe.spectrogram import FRAMES_PER_S


@dataclass(slots=True)
class _Unfinished:
    start: int = 0  # in frames of the window
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    transcript: Transcript = field(default_factory=lambda: Transcript(()))


class Window:
    """Text is let out only once it is sure to stay: with timestamps, by whole segments; in doubt, at the end."""

    def __init__(self, grammar: Grammar, frames: range, last: bool, timestamps: bool, no_speech: float) -> None:
        self.said: list[int] = []
        self.ended = False
        self.heard_frames = len(frames)  # the next window starts after these
        self._grammar, self._frames, self._last, self._timestamps = grammar, frames, last, timestamps
        self._no_speech, self._least_logprob = no_speech, least_believable(no_speech)
        self._logprobs: dict[int, float] = {}  # when first said, since a loop soon grows sure of itself
        self._open: _Unfinished | None = None if timestamps else _Unfinished()
        self._closed_at = 0
        self._held: list[Heard] = []

    def add(self, token: int, logprob: float, out_of_room: bool) -> list[Heard]:
        self.said.append(token)
        self._logprobs.setdefault(token, logprob)
        if token >= self._grammar.first_timestamp:
            self._stamp(min((token - self._grammar.first_timestamp) * FRAMES_PER_TICK, len(self._frames)))
        elif token != self._grammar.end:
            self._write(token, logprob)
        if token == self._grammar.end or out_of_room:
            self._end(complete=token == self._grammar.end)
        if self._least_logprob is not None and not (self.ended and self._believable):
            return []
        pieces, self._held = self._held, []
        return pieces

    @property
    def _believable(self) -> bool:
        return self._least_logprob is None or fmean(self._logprobs.values()) >= self._least_logprob

    def _write(self, token: int, logprob: float) -> None:
        segment = self._open
        assert segment
        text, _ = segment.transcript.add(self._grammar.vocabulary.spell(token), None, last=False)
        segment.text, segment.logprob = segment.text + text, segment.logprob + logprob
        segment.tokens.append(token)
        if not self._timestamps:
            self._held.append(Heard(text))

    def _stamp(self, frame: int) -> None:
        if self._open:
            self._close(self._open, frame)
        else:
            self._open = _Unfinished(frame)

    def _close(self, segment: _Unfinished, end: int) -> None:
        self._open, self._closed_at = None, end
        if segment.text.strip():
            window_s, start_s, end_s = ((self._frames.start + at) / FRAMES_PER_S for at in (0, segment.start, end))
            mean = segment.logprob / len(segment.tokens)
            whole = Segment(window_s, start_s, end_s, segment.text, tuple(segment.tokens), mean, self._no_speech)
            self._held.append(Heard(segment.text, (whole,)))

    def _end(self, complete: bool) -> None:
        self.ended = True
        if not (self._timestamps and self._believable) or (complete and not self._open):
            return
        # A segment that the window's edge cut off is heard again, whole, in the next; if that is any progress.
        words = bool(self._open and self._open.tokens)
        nothing_follows = self._last and complete and (words or len(self._frames) - self._closed_at < FRAMES_PER_S)
        if self._closed_at >= FRAMES_PER_S and not nothing_follows:
            self.heard_frames = self._closed_at
        elif self._open:
            self._close(self._open, len(self._frames))
