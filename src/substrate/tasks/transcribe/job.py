"""One recording, window by window. Each window takes three stages.

It is encoded, as an errand. Then one row of the decoder tells whether it holds speech and in which language, before any
prompt can sway that. Then its words are generated.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from substrate.backends.contract import Draw, Pick, Span
from substrate.core.generation import Sampling
from substrate.core.transcription import Heard, TranscribeRequest
from substrate.scheduler.jobs import Demand, Errand
from substrate.tasks.contract import Caller, Job
from substrate.tasks.engines.decoder import Decoder
from substrate.tasks.engines.encoder import Encoder
from substrate.tasks.generate.sampler import Sampler
from substrate.tasks.media.resources import Lease
from substrate.tasks.transcribe.forecast import Forecast
from substrate.tasks.transcribe.grammar import FRAMES_PER_TICK, Grammar
from substrate.tasks.transcribe.silence import Loudness
from substrate.tasks.transcribe.spectrogram import HOP, SAMPLE_RATE, Floats, as_window
from substrate.tasks.transcribe.window import Window

_GREEDY = Sampling(temperature=0)
_LEAST_EXPECTED = 8  # tokens, of a window that has run past its forecast


@dataclass(frozen=True, slots=True)
class Whisper:
    """What all of one model's jobs share."""

    encoder: Encoder
    decoder: Decoder
    grammar: Grammar
    forecast: Forecast


@dataclass(frozen=True, slots=True)
class Sound:
    frames: Floats
    loudness: Loudness
    samples: int
    lease: Lease


class Transcription(Job):
    """It can say what it demands from the recording's length alone. `begin` gives it the sound."""

    def __init__(self, whisper: Whisper, request: TranscribeRequest, caller: Caller[Heard], samples: int) -> None:
        self._whisper, self._request, self._caller = whisper, request, caller
        self._language = whisper.grammar.language_of(request)
        self._hint = whisper.grammar.hint(request.prompt, whisper.decoder.context)
        self._sampler = Sampler(Sampling(temperature=request.temperature), 0, (), alternatives=0)
        self._window_frames = whisper.encoder.program.limits.context
        self._seek, self._total = 0, samples // HOP
        self._stage: Literal["encode", "listen", "write", "ended"] = "encode"
        self._sequence = whisper.decoder.sequence([whisper.grammar.start])
        self._memory: object = None
        self._has_spoken = False

    def begin(self, sound: Sound) -> None:
        self._sound, self._total = sound, sound.samples // HOP
        self._caller.usage.input_tokens = self._total // FRAMES_PER_TICK
        self._move_on(0)

    def demand(self) -> Demand | None:
        if self._stage == "ended":
            return None
        whisper, length = self._whisper, len(self._sequence.tokens)
        said = len(self._window.said) if self._stage == "write" else 0
        expects = min(max(whisper.forecast.tokens(len(self._frames)) - said, _LEAST_EXPECTED), whisper.decoder.context)
        later = []
        if self._stage != "write" and self._hint:
            later.append(Errand(whisper.decoder.lane, len(self._hint), len(self._hint) / 2))
        if self._caller.streamed:  # its budget is for its first words
            expects = 0 if self._has_spoken else expects
        elif windows := whisper.forecast.later_windows(self._total - self._seek):
            tokens = whisper.forecast.tokens(self._window_frames)
            later.append(whisper.encoder.errand([self._window_frames], windows))
            later.append(Errand(whisper.decoder.lane, 1, len(self._hint) + tokens / 2, windows * tokens))
        errand = whisper.encoder.errand([self._window_frames]) if self._stage == "encode" else None
        return Demand(length - self._sequence.computed, length, errand=errand, later=tuple(later), expects=expects)

    def release(self) -> None:
        self._sequence.release()

    def errand_spans(self) -> list[Span]:
        self._memory = self._memory or self._whisper.encoder.program.new_memory()
        features = as_window(self._sound.frames[self._seek :][: self._window_frames], self._window_frames)
        return [Span([0] * self._window_frames, features=features, memory=self._memory)]

    def commit_errand(self, output: Floats) -> None:
        self._stage = "listen"

    def span(self, rows: int) -> Span:
        sequence = self._sequence
        start, end = sequence.computed, min(sequence.computed + rows, len(sequence.tokens))
        sequence.make_room(end - start)
        draws = self._draws(end - start - 1) if end == len(sequence.tokens) else []
        return Span(sequence.tokens[start:end], start, sequence.pages, draws, memory=self._memory)

    def commit(self, span: Span, picks: Sequence[Pick]) -> None:
        self._sequence.advance(len(span.tokens), publish=False)  # its rows depend on the audio too
        if self._stage == "listen":
            self._open_window(*picks)
        elif picks:
            self._write(*picks)

    @property
    def _frames(self) -> range:
        return range(self._seek, min(self._seek + self._window_frames, self._total))

    @property
    def _timestamps(self) -> bool:
        """A long recording needs them, to know where to cut."""
        return self._request.timestamps or self._total > self._window_frames

    def _draws(self, row: int) -> list[Draw]:
        grammar = self._whisper.grammar
        if self._stage == "listen":
            language = [] if self._language else [Draw(row, _GREEDY, banned=grammar.not_languages)]
            return [Draw(row, _GREEDY, given=grammar.no_speech, alternatives=0), *language]
        draw = self._sampler.draw(row, self._caller.usage.output_tokens)
        banned = grammar.banned(self._window.said, self._timestamps)
        return [replace(draw, banned=banned, bloc=grammar.first_timestamp if self._timestamps else 0)]

    def _open_window(self, no_speech: Pick, language: Pick | None = None) -> None:
        grammar, last = self._whisper.grammar, self._frames.stop == self._total
        self._guess = grammar.languages[language.token] if language else self._language or "en"
        self._window = Window(grammar, self._frames, last, self._timestamps, math.exp(no_speech.logprob))
        self._restart("write", [*self._hint, *grammar.opening(self._guess, self._request.translate, self._timestamps)])

    def _write(self, pick: Pick) -> None:
        tokens, window = self._sequence.tokens, self._window
        tokens.append(pick.token)
        self._caller.usage.output_tokens += 1
        for piece in window.add(pick.token, pick.logprob, out_of_room=len(tokens) >= self._whisper.decoder.context):
            if text := piece.text if self._has_spoken else piece.text.lstrip():
                self._has_spoken, self._language = True, self._guess  # noise before the first words decides nothing
                self._caller.emit(Heard(text, piece.segments))
        if window.ended:
            self._whisper.forecast.learn(len(self._frames), len(window.said))
            self._move_on(window.heard_frames)

    def _move_on(self, frames: int) -> None:
        self._seek = self._sound.loudness.next_sound(self._seek + frames, self._total, self._window_frames)
        self._restart("encode" if self._frames else "ended", [self._whisper.grammar.start])
        if not self._frames:
            self._caller.emit(Heard(language=self._language, duration_s=self._sound.samples / SAMPLE_RATE))

    def _restart(self, stage: Literal["encode", "write", "ended"], tokens: list[int]) -> None:
        self._sequence.release()
        self._stage, self._sequence = stage, self._whisper.decoder.sequence(tokens)
