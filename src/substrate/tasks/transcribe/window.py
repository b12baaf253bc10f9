"""The words of one window of audio: from the decoder's tokens to text and segments, and to what is still unheard."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from statistics import fmean

from substrate.core.transcription import Heard, Segment
from substrate.tasks.generate.detokenizer import Detokenizer
from substrate.tasks.transcribe.grammar import FRAMES_PER_TICK, WhisperGrammar, loop_in
from substrate.tasks.transcribe.layout import Cut
from substrate.tasks.transcribe.spectrogram import FRAMES_PER_S

SHORTEST_RETRY = 4 * FRAMES_PER_S  # a window no longer than this is not heard again in halves
_DRIFT = FRAMES_PER_S  # how far Whisper's times may be from the edges of the speech
_LEAD = 30  # frames before a voice, from which it is heard again
_LOOP_TOKENS = 40  # a phrase that fills this many may be a loop, which small models fall into
_MISCOUNTED_TOKENS = 8  # a phrase that is repeated across pauses, and fills this many, is easily miscounted
_MOST_TOKENS_PER_S = 10  # of a phrase that is really being repeated
_FEWEST_TOKENS_PER_S = 1.5  # of speech; a long segment with fewer has left words out
_USUAL_TOKENS_PER_S = 2.5  # slow speech; without timestamps, fewer are the only sign that Whisper stopped early

# Above each probability of no speech, the mean log-probability that words need if the detector found next to no voice.
_DOUBTS = {0.6: -1.0, 0.85: -0.4}
_VOICELESS_DOUBTS = _DOUBTS | {0.2: -1.0}
_LEAST_VOICELESS_LOGPROB = -0.7  # of a segment between voices

# With whisper-tiny, clear English measured -0.05 to -0.5, and German or Spanish that was taken for it -0.95 to -1.6.
_FOREIGN_LOGPROB = -0.9
_SHAKY_LOGPROB = -0.5  # a segment under this may have taken in the first words of a foreign one that follows

OPENING_TOKENS = 8  # these are first written without the prompt
_ECHO_WITHIN = OPENING_TOKENS + 6  # the prompt may spell the same words in more tokens
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # in Chinese and Japanese, each character


@dataclass(slots=True)
class _Unfinished:
    start: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    detokenizer: Detokenizer = field(default_factory=lambda: Detokenizer(()))


class Window:
    """Text is let out only once it is sure to stay: with timestamps, by whole segments; in doubt, at the end.

    Once it has `ended`, the next window starts at `heard_to`. If it has `failed`, that one has to be shorter. If
    it `seems_foreign`, which only one that `may_be_mixed` can, that one has to be a single utterance.
    """

    def __init__(
        self,
        grammar: WhisperGrammar,
        cut: Cut,
        timestamps: bool,
        no_speech: float,
        echo: Sequence[str] = (),
        may_be_mixed: bool = False,
    ) -> None:
        self.said: list[int] = []
        self.ended = self.failed = self.seems_foreign = False
        self.heard_to = cut.frames.stop
        self._grammar, self._cut, self.timestamps, self._no_speech = grammar, cut, timestamps, no_speech
        self._speech_s = cut.speech_s
        has_speech = self._speech_s >= 1
        doubts = {} if has_speech else _DOUBTS if cut.voices else _VOICELESS_DOUBTS
        self._least_logprob = max((logprob for doubt, logprob in doubts.items() if no_speech > doubt), default=None)
        self._may_fail = timestamps and has_speech and len(cut.frames) > SHORTEST_RETRY
        self._logprobs: dict[int, float] = {}  # when first said, since a loop soon grows sure of itself
        self._open = None if timestamps else _Unfinished(cut.frames.start)
        self._closed_at = self._dated_to = cut.frames.start  # where the last segment ends: for Whisper, and as told
        self._held: list[Heard] = []
        self._echo, self._may_be_mixed = echo, may_be_mixed and timestamps
        self._before_shaky: tuple[int, int] | None = None  # `_closed_at` and `_dated_to`, before the segments held

    def banned(self) -> list[range]:
        """A window that cannot be heard again breaks a loop, once that is longer than anybody could have said."""
        sayable = int(_MOST_TOKENS_PER_S * self._speech_s)
        onward = None if self._may_fail else loop_in(self._words, max(_LOOP_TOKENS, sayable))
        return self._grammar.banned(self.said, self.timestamps, onward)

    def add(self, token: int, logprob: float, out_of_room: bool) -> list[Heard]:
        self.said.append(token)
        self._logprobs.setdefault(token, logprob)
        if token >= self._grammar.first_timestamp:
            frames = self._cut.frames
            self._stamp(min(frames.start + (token - self._grammar.first_timestamp) * FRAMES_PER_TICK, frames.stop))
        elif token != self._grammar.end:
            self._write(token, logprob)
        if not self.ended and (token == self._grammar.end or out_of_room):
            self._end(complete=token == self._grammar.end)
        if self._echo:
            spelled = words_of(self._grammar.text_of(self._words))
            self._echo = () if " ".join(self._echo) in " ".join(spelled) else self._echo
        if self._echo or (self._before_shaky and not self.ended):
            return []
        if self.needs_timestamps or (self._least_logprob is not None and not (self.ended and self._believable)):
            return []
        pieces, self._held = self._held, []
        return pieces

    @property
    def needs_timestamps(self) -> bool:
        """It has none, and so far too few words for its speech. If it ends like this, it is written again."""
        return not self.timestamps and len(self.said) < _USUAL_TOKENS_PER_S * (self._speech_s - 1)

    @property
    def skipped_echo(self) -> bool:
        """It lacks the words that open the speech and are in the prompt too, so it is written again without that."""
        return bool(self._echo) and (self.ended or len(self._words) >= _ECHO_WITHIN)

    @property
    def _words(self) -> list[int]:
        return [token for token in self.said if token < self._grammar.end]

    @property
    def _believable(self) -> bool:
        return self._least_logprob is None or fmean(self._logprobs.values()) >= self._least_logprob

    @property
    def _has_progressed(self) -> bool:
        return self._closed_at - self._cut.frames.start >= (_LEAD if self._cut.voices else FRAMES_PER_S)

    def _write(self, token: int, logprob: float) -> None:
        segment = self._open
        assert segment
        text, _ = segment.detokenizer.add(self._grammar.spelling.spell(token), None, last=False)
        segment.text, segment.logprob = segment.text + text, segment.logprob + logprob
        segment.tokens.append(token)
        if not self.timestamps:
            self._held.append(Heard(text))
        elif self._may_fail and self._repeats(segment):
            self._fail()  # a phrase that is really repeated comes fewer times in a shorter window, and a loop goes away

    def _repeats(self, segment: _Unfinished) -> bool:
        may_span_pauses = sum(voice.stop > segment.start for voice in self._cut.voices) > 1
        if may_span_pauses and loop_in(segment.tokens, _MISCOUNTED_TOKENS) is not None:
            return True
        return loop_in(self._words, _LOOP_TOKENS) is not None

    def _stamp(self, frame: int) -> None:
        if self._open:
            self._close(self._open, frame)
        elif self._has_progressed and (unheard := self._unheard_before(frame)) is not None:
            self.ended, self.heard_to = True, unheard
        else:
            self._open = _Unfinished(frame)

    def _close(self, segment: _Unfinished, end: int) -> None:
        self._open = None
        if not segment.text.strip():
            return
        start, mean = segment.start, segment.logprob / len(segment.tokens)
        overlaps = {voice: frames for voice in self._cut.voices if (frames := _overlap(voice, start, end))}
        spoken_s = sum(overlaps.values()) / FRAMES_PER_S
        if self._may_fail and len(segment.tokens) < _FEWEST_TOKENS_PER_S * (spoken_s - 2):
            self._fail()
            return
        if self._may_be_mixed:
            is_shaky = mean < _SHAKY_LOGPROB
            self._before_shaky = (self._before_shaky or (self._closed_at, self._dated_to)) if is_shaky else None
            if mean < _FOREIGN_LOGPROB and spoken_s >= 1 and self._ends_as_foreign(end):
                return
        self._closed_at = end
        # Whisper's times take in the pauses around the words, and often a little of the voice beyond.
        if voices := [each for each in overlaps if overlaps[each] >= min(_DRIFT, len(each) / 2)] or [*overlaps]:
            start, end = max(start, voices[0].start), min(end, voices[-1].stop)
        elif self._is_made_up(start, end, mean):
            return
        self._dated_to = end
        window_s, start_s, end_s = (frame / FRAMES_PER_S for frame in (self._cut.frames.start, start, end))
        whole = Segment(window_s, start_s, end_s, segment.text, tuple(segment.tokens), mean, self._no_speech)
        self._held.append(Heard(segment.text, (whole,)))

    def _ends_as_foreign(self, end: int) -> bool:
        """Takes back the shaky segments up to `end`, unless a window for their speech would be this one again."""
        assert self._before_shaky
        kept = self._closed_at, self._dated_to
        self._closed_at, self._dated_to = self._before_shaky
        unheard = self._unheard_before(end)
        if unheard is None or not (self._has_progressed or self._cut.first_utterance()):
            self._closed_at, self._dated_to = kept
            return False
        self.ended = self.seems_foreign = True
        self.heard_to = unheard
        self._held = [each for each in self._held if each.segments[0].end_s <= self._dated_to / FRAMES_PER_S]
        return True

    def _is_made_up(self, start: int, end: int, mean_logprob: float) -> bool:
        """Of a segment that has none of the window's voices. It might be sung, or be dated a little late."""
        if not self._cut.voices or any(_overlap(each, start - _LEAD, end) for each in self._cut.voices):
            return False
        has_sound = any(_overlap(each, start, end) for each in self._cut.sounds)
        return mean_logprob < _LEAST_VOICELESS_LOGPROB or not has_sound

    def _end(self, complete: bool) -> None:
        self.ended = True
        if not (self.timestamps and self._believable):
            return
        stop, unfinished = self._cut.frames.stop, self._open if self._open and self._open.tokens else None
        if unfinished and complete and not (self._cut.severed and self._has_progressed):
            self._close(unfinished, stop)
        elif self._has_progressed:  # Whisper may have stopped early, or left a segment for the next window
            unheard = self._unheard_before(stop)
            goes_on = unfinished or (self._open and self._cut.severed)
            self.heard_to = unheard or (self._closed_at if goes_on else stop)
        elif self._may_fail:
            self._fail()
        elif unfinished:
            self._close(unfinished, stop)

    def _fail(self) -> None:
        self.ended = self.failed = True
        self.heard_to = max(self._closed_at, self._cut.voices[0].start - _LEAD)

    def _unheard_before(self, frame: int) -> int | None:
        """Where speech begins that lies between the last segment and `frame`, if there is any."""
        closed_at, pause = self._closed_at, self._cut.frames.start
        for voice in self._cut.voices:
            missed, rest = _overlap(voice, closed_at, frame), _overlap(voice, self._cut.frames.start, frame)
            heard, to_come = rest - missed, len(voice) - rest
            if missed >= _DRIFT or missed > max(heard, to_come):
                before_voice = max((pause + voice.start) // 2, voice.start - _LEAD)
                is_at_pause = heard < _DRIFT and pause > self._cut.frames.start
                return max(before_voice, self._dated_to) if is_at_pause else max(closed_at, voice.start - _LEAD)
            pause = voice.stop
        return None


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def echo_of(prompt: Sequence[str], opening: Sequence[str]) -> Sequence[str]:
    """Words of the prompt with which the speech opens. Whisper may take them to be written already, and skip them."""
    start, _, size = SequenceMatcher(None, opening, prompt, autojunk=False).find_longest_match()
    return opening[start : start + size] if size > 1 else [word for word in prompt[-1:] if word in opening[:2]]


def _overlap(run: range, start: int, stop: int) -> int:
    return max(min(run.stop, stop) - max(run.start, start), 0)
