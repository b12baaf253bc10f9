"""One recording, window by window. Each window takes three stages.

It is encoded, as an encoder task. Then one row of the decoder tells whether it holds speech and in which language,
before any prompt can sway that. Then its words are generated. With a prompt there is a peek before that: the first few
words are written without it, to tell whether it makes Whisper skip them.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from substrate.backends.contract import Program, SampledToken, SampleRequest, Span
from substrate.core.generation import Sampling
from substrate.core.transcription import Heard, Segment
from substrate.engine.contract import EngineModel, Job
from substrate.engine.decoder import Decoder
from substrate.engine.encoder import Encoder
from substrate.engine.request import EngineRequest
from substrate.engine.sampler import Sampler
from substrate.engine.scheduler.jobs import Demand, EncoderTask, Queue
from substrate.ipc.parcels import Recipe, remote
from substrate.tasks.transcribe.grammar import WhisperGrammar
from substrate.tasks.transcribe.languages import LanguageChoice
from substrate.tasks.transcribe.layout import Cut, Layout
from substrate.tasks.transcribe.spectrogram import FRAMES_PER_S, HOP, SAMPLE_RATE, Floats, as_window
from substrate.tasks.transcribe.window import OPENING_TOKENS, SHORTEST_RETRY, Window, echo_of, words_of
from substrate.tasks.transcribe.words import Alignment

_GREEDY = Sampling(temperature=0)
_LEAST_EXPECTED = 8  # tokens, of a window that has run past its forecast
_LONGEST_UNTIMED = 10 * FRAMES_PER_S
_RIVALS = 5  # the likeliest languages, whose probabilities are compared
_OVERHEAD_TOKENS = 8  # of any window: its opening, its end, and a few words even in a moment of audio
_LEAST_RATE = 3.0
_WINDOW_USE = 0.8  # a window ends in a pause, short of its full length
_HEARD_AGAIN = 0.2  # of windows, in which Whisper stops early


@dataclass(frozen=True, slots=True)
class Sound:
    frames: Floats
    layout: Layout


@dataclass(frozen=True, slots=True)
class Speech:
    samples: int
    language: str | None  # if it need not be detected
    hint: list[int]
    temperature: float
    translate: bool
    timestamps: bool
    word_times: bool
    sound: Sound | None = None  # a job can say what it demands without it


@dataclass(frozen=True, slots=True)
class Transcribed:
    heard: Heard
    alignment: Alignment | None = None


class WorkForecast:
    """How much work a recording will be, which is known only afterwards. Admission needs a high estimate beforehand.

    It follows a quantile of about 0.95 of the tokens that a second of this model's recordings has given.
    """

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


@remote
class Whisper(EngineModel):
    Inputs = Speech

    def __init__(self, programs: Recipe[Sequence[Program]], grammar: WhisperGrammar) -> None:
        program, encoder = programs.make()
        limits = program.limits
        # To the scheduler a page is a whole sequence, since what a job holds is mostly its window's keys and values.
        # One step may take two samples for each job.
        whole = -(-limits.context // program.page_rows)
        seats = min(program.cache_pages // whole, limits.max_samples // 2)
        self.decoder = Decoder(program, Queue(limits.max_rows, seats, page_rows=2 * limits.context, pages=seats), whole)
        self.encoder, self.grammar, self.forecast = Encoder(encoder), grammar, WorkForecast(encoder.limits.context)
        self.runners = self.decoder, self.encoder

    def jobs(self, inputs: Speech, request: EngineRequest) -> list["Transcription"]:
        return [Transcription(self, inputs, request)]


class Transcription(Job):
    def __init__(self, whisper: Whisper, speech: Speech, request: EngineRequest) -> None:
        self._whisper, self._speech, self._request = whisper, speech, request
        self._given, self._hint, samples = speech.language, speech.hint, speech.samples
        self._sampler = Sampler(Sampling(temperature=speech.temperature), secrets.token_hex(), (), alternatives=0)
        self._reach = self._window_frames = whisper.encoder.program.limits.context
        self._cut = Cut(range(min(samples // HOP, self._window_frames)))
        self._later_windows, self._later_frames = whisper.forecast.later_windows(samples // HOP), self._window_frames
        self._stage: Literal["encode", "listen", "peek", "write", "ended"] = "encode"
        self._sequence = whisper.decoder.sequence([whisper.grammar.start])
        self._cross_kv: object = None
        self._languages = LanguageChoice()
        self._is_suspect = False  # the window is heard again for the sake of its language
        self._peeked: list[int] = []
        self._queries: dict[int, Floats] = {}  # by position; this and the next are kept for the times of words
        self._segments: list[Segment] = []
        if speech.sound:
            self._sound = speech.sound
            self._move_on(0)

    def demand(self) -> Demand | None:
        if self._stage == "ended":
            return None
        whisper, length = self._whisper, len(self._sequence.tokens)
        said = len(self._window.said) if self._stage == "write" else 0
        forecast = whisper.forecast.tokens(len(self._cut.frames))
        expects = min(max(forecast - said, _LEAST_EXPECTED), whisper.decoder.context)
        later = []
        if self._stage != "write" and self._hint:
            later.append(EncoderTask(whisper.decoder.queue, len(self._hint), len(self._hint) / 2))
        if self._request.terms.streamed:  # its budget is for its first words
            expects = 0 if self._languages.prevailing else expects
        elif windows := self._later_windows:
            tokens = whisper.forecast.tokens(self._later_frames)
            later.append(whisper.encoder.encoder_task([self._window_frames], windows))
            later.append(EncoderTask(whisper.decoder.queue, 1, len(self._hint) + tokens / 2, windows * tokens))
        encoder_task = whisper.encoder.encoder_task([self._window_frames]) if self._stage == "encode" else None
        return Demand(
            length - self._sequence.computed, length, encoder_task=encoder_task, later=tuple(later), expects=expects
        )

    def release(self) -> None:
        self._sequence.release()

    def encoder_spans(self) -> list[Span]:
        self._cross_kv = self._cross_kv or self._whisper.encoder.program.new_cross_kv()
        frames = self._cut.frames
        heard = self._sound.frames[frames.start : frames.stop] + self._sound.layout.gains(frames)
        features = as_window(heard, self._window_frames)
        return [Span([0] * self._window_frames, features=features, cross_kv=self._cross_kv)]

    def commit_encoded(self, output: Floats) -> None:
        self._stage = "listen"
        if self._speech.word_times:
            self._keys = output

    def span(self, rows: int) -> Span:
        sequence = self._sequence
        start, end = sequence.computed, min(sequence.computed + rows, len(sequence.tokens))
        sequence.make_room(end - start)
        requests = self._sample_requests(end - start - 1) if end == len(sequence.tokens) else []
        return Span(sequence.tokens[start:end], start, sequence.pages, requests, cross_kv=self._cross_kv)

    def commit_hidden(self, span: Span, hidden: Floats) -> None:
        if self._speech.word_times:
            self._queries.update(enumerate(hidden, span.position))

    def commit(self, span: Span, sampled: Sequence[SampledToken]) -> None:
        self._sequence.advance(len(span.tokens), publish=False)  # its rows depend on the audio too
        if self._stage == "listen":
            self._open_window(*sampled)
        elif sampled and self._stage == "peek":
            self._peek(*sampled)
        elif sampled:
            self._write(*sampled)

    def _sample_requests(self, row: int) -> list[SampleRequest]:
        grammar = self._whisper.grammar
        if self._stage == "listen":
            language = (
                [] if self._given else [SampleRequest(row, _GREEDY, banned=grammar.not_languages, alternatives=_RIVALS)]
            )
            return [SampleRequest(row, _GREEDY, given=grammar.no_speech, alternatives=0), *language]
        if self._stage == "peek":
            return [SampleRequest(row, _GREEDY, banned=grammar.banned(self._peeked, timestamps=False))]
        request, window = self._sampler.request(row, self._request.usage.output_tokens), self._window
        return [replace(request, banned=window.banned(), bloc=grammar.first_timestamp if window.timestamps else 0)]

    def _open_window(self, no_speech: SampledToken, detected: SampledToken | None = None) -> None:
        grammar, cut, chance_of_none = self._whisper.grammar, self._cut, math.exp(no_speech.logprob)
        language, shorter = self._given, cut.first_utterance()
        if detected:
            likeliest = dict([(detected.token, detected.logprob), *detected.alternatives])
            chances = {
                grammar.languages[token]: math.exp(logprob) / max(1 - chance_of_none, 1e-6)
                for token, logprob in likeliest.items()
                if token in grammar.languages
            }
            language = self._languages.choose(chances, can_cut=bool(shorter), speech_s=cut.speech_s)
        if not language:
            self._hear(shorter)
            return
        self._language, self._no_speech = language, chance_of_none
        self._peeked, self._is_prompted = [], True
        if self._hint and cut.voices:
            self._restart("peek", grammar.opening(language, self._speech.translate, timestamps=False))
        else:
            self._start_writing()

    def _peek(self, sampled: SampledToken) -> None:
        self._sequence.tokens.append(sampled.token)
        self._peeked.append(sampled.token)
        out_of_room = len(self._sequence.tokens) >= self._whisper.decoder.context
        if sampled.token == self._whisper.grammar.end or len(self._peeked) == OPENING_TOKENS or out_of_room:
            self._start_writing()

    def _start_writing(self, timestamps: bool = False) -> None:
        grammar, cut = self._whisper.grammar, self._cut
        # Only with times can it be told whether Whisper heard all of a window. One short utterance can do without.
        is_simple = len(cut.frames) <= _LONGEST_UNTIMED and len(cut.voices) <= 1 and not cut.severed
        timestamps = timestamps or self._speech.timestamps or not is_simple
        hint = self._hint if self._is_prompted else []
        echo = echo_of(words_of(grammar.text_of(hint)), words_of(grammar.text_of(self._peeked))) if hint else ()
        may_be_mixed = not (self._given or self._is_suspect) and self._languages.may_suspect
        self._window = Window(grammar, cut, timestamps, self._no_speech, echo, may_be_mixed)
        self._restart("write", [*hint, *grammar.opening(self._language, self._speech.translate, timestamps)])

    def _write(self, sampled: SampledToken) -> None:
        tokens, window = self._sequence.tokens, self._window
        tokens.append(sampled.token)
        self._request.usage.output_tokens += 1
        for piece in window.add(
            sampled.token, sampled.logprob, out_of_room=len(tokens) >= self._whisper.decoder.context
        ):
            if text := piece.text if self._languages.prevailing else piece.text.lstrip():
                self._languages.note(self._language, text)
                self._request.emit(Transcribed(Heard(text, piece.segments)))
                self._segments += piece.segments
        if window.skipped_echo:
            self._is_prompted = False
            self._start_writing()
        elif window.ended and window.needs_timestamps:
            self._start_writing(timestamps=True)
        elif window.ended:
            self._align()
            length = len(self._cut.frames)
            self._whisper.forecast.learn(length, len(window.said))
            self._reach = max(length // 2, SHORTEST_RETRY) if window.failed else 2 * self._reach
            self._is_suspect = window.seems_foreign or (self._is_suspect and window.failed)
            self._move_on(window.heard_to)

    def _align(self) -> None:
        segments, self._segments, said, end = self._segments, [], self._window.said, len(self._sequence.tokens)
        if self._speech.word_times and segments:
            queries = np.stack([self._queries[position] for position in range(end - len(said), end - 1)])
            language = "en" if self._speech.translate else self._language
            alignment = Alignment(self._keys, queries, said, segments, self._cut.frames, language)
            self._request.emit(Transcribed(Heard(), alignment), self._keys.nbytes)

    def _move_on(self, seek: int) -> None:
        self._reach = min(self._reach, self._window_frames)
        cut = self._sound.layout.cut(seek, self._reach)
        if cut and self._is_suspect:
            self._languages.suspect(self._language)
            cut = cut.first_utterance() or cut
        self._hear(cut)

    def _hear(self, cut: Cut | None) -> None:
        self._restart("encode" if cut else "ended", [self._whisper.grammar.start])
        if cut:
            windows, frames = self._sound.layout.after(cut.frames.stop)
            self._cut, self._later_windows = cut, self._whisper.forecast.with_repeats(windows)
            self._later_frames = frames // max(windows, 1)
        else:
            duration_s = self._speech.samples / SAMPLE_RATE
            self._request.emit(
                Transcribed(Heard(language=self._given or self._languages.prevailing, duration_s=duration_s))
            )

    def _restart(self, stage: Literal["encode", "peek", "write", "ended"], tokens: list[int]) -> None:
        self._sequence.release()
        self._stage, self._sequence = stage, self._whisper.decoder.sequence(list(tokens))
