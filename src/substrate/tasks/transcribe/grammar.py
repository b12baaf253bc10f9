"""Whisper's special tokens, and the rules of what may follow what.

A window is decoded from `[previous, ...prompt] start [language task] [no_timestamps]`. With timestamps, its answer is
segments of the form `timestamp ...text timestamp`, and then `end`.
"""

import itertools
from collections.abc import Sequence
from typing import Annotated

import msgspec

from substrate.core.errors import RequestError, SetupError
from substrate.core.transcription import TranscribeRequest
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Token
from substrate.tasks.generate.vocabulary import Vocabulary
from substrate.tasks.transcribe.languages import code_of

FRAMES_PER_TICK = 2  # timestamps count fiftieths of a second

_LOOP_TIMES, _LONGEST_PHRASE = 4, 24  # how often a phrase comes in a loop at least, and its most tokens


class _Settings(msgspec.Struct):
    decoder_start_token_id: Token
    eos_token_id: Token | Annotated[list[Token], msgspec.Meta(min_length=1)]
    no_timestamps_token_id: Token
    prev_sot_token_id: Token | None = None
    lang_to_id: dict[str, Token] = {}
    task_to_id: dict[str, Token] = {}
    suppress_tokens: list[Token] | None = None
    begin_suppress_tokens: list[Token] | None = None
    max_initial_timestamp_index: Token | None = 50
    language: str | None = None  # a model that was tuned for one language or task says so
    task: str | None = None


class _Shape(msgspec.Struct):
    encoder_layers: int
    decoder_layers: int


class Grammar:
    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        self.vocabulary = Vocabulary(checkpoint)
        self._escaper = self.vocabulary.escaper()
        self._settings = settings = checkpoint.read_as("generation_config.json", _Settings)
        self._size = size
        ends = settings.eos_token_id
        self.start, self.end = settings.decoder_start_token_id, min(ends) if isinstance(ends, list) else ends
        self.no_speech, self.first_timestamp = settings.no_timestamps_token_id - 1, settings.no_timestamps_token_id + 1
        self.languages = {token: name.strip("<|>") for name, token in settings.lang_to_id.items()}
        self._previous = settings.prev_sot_token_id or self.no_speech - 1
        specials = [self.start, self._previous, self.no_speech, *self.languages, *settings.task_to_id.values()]
        in_order = self.end < min(specials) and max(specials) < self.first_timestamp < size - 1
        if not in_order or (self.languages and {"transcribe", "translate"} - settings.task_to_id.keys()):
            raise SetupError(f"{checkpoint}: generation_config.json does not have Whisper's special tokens")
        if self.end in (settings.suppress_tokens or ()):
            raise SetupError(f"{checkpoint}: generation_config.json suppresses the token that ends a text")
        gaps = (range(after + 1, before) for after, before in itertools.pairwise([-1, *sorted(self.languages), size]))
        self.not_languages = list(filter(None, gaps))
        self._never = [*_each(settings.suppress_tokens, size), range(self.end + 1, self.first_timestamp)]
        self._not_first = _each(settings.begin_suppress_tokens, size)
        tuned_for = code_of((settings.language or "").strip("<|>"))
        self._own_language = (tuned_for if tuned_for in self.languages.values() else None) if self.languages else "en"
        # Turbo and the distilled models keep a few of the decoder's layers, and were trained again without translation.
        shape = checkpoint.read_as("config.json", _Shape)
        self._translates = shape.decoder_layers * 3 > shape.encoder_layers or settings.task == "translate"

    def language_of(self, request: TranscribeRequest) -> str | None:
        """None if it has to be detected."""
        code = code_of(request.language or "auto")
        if code not in ("auto", *(self.languages.values() or ["en"])):
            known = "an ISO 639-1 code such as en or de" if self.languages else "English only"
            raise RequestError(f"{request.model} does not know that language; it takes {known}", param="language")
        if request.translate and not self.languages:
            raise RequestError(f"{request.model} knows English only, so it cannot translate", param="model")
        if request.translate and not self._translates:
            reason = "like every turbo or distilled Whisper, it was trained to transcribe only"
            raise RequestError(f"{request.model} cannot translate: {reason}; use whisper-large-v3", param="model")
        return self._own_language if code == "auto" else code

    def hint(self, prompt: str, context: int) -> list[int]:
        """What goes before `start`. Whisper heeds only the end of a long prompt."""
        if not prompt.strip():
            return []
        room = max(context // 2 - 1, 1)
        text = self._escaper.text(" " + prompt.strip()[-room * self.vocabulary.longest_token :])
        return [self._previous, *self.vocabulary.encode(text, framed=False)[-room:]]

    def text_of(self, tokens: Sequence[int]) -> str:
        return b"".join(self.vocabulary.spell(token) for token in tokens if token < self.end).decode(errors="ignore")

    def opening(self, language: str, translate: bool, timestamps: bool) -> list[int]:
        settings, tokens = self._settings, [self.start]
        if self.languages:
            task = settings.task_to_id["translate" if translate else "transcribe"]
            tokens += [next(token for token, code in self.languages.items() if code == language), task]
        return tokens if timestamps else [*tokens, settings.no_timestamps_token_id]

    def banned(self, said: Sequence[int], timestamps: bool, word: int | None = None) -> list[range]:
        """The tokens that cannot follow those that a window has `said` so far, and one more `word`."""
        zero, size = self.first_timestamp, self._size
        banned = [*self._never, *_each(None if word is None else [word], size)]
        if not timestamps:
            return [*banned, *([] if said else self._not_first), range(zero, size)]
        if not said:
            latest = self._settings.max_initial_timestamp_index
            return [range(zero), range(size if latest is None else min(zero + latest + 1, size), size)]
        stamps = [token for token in said if token >= zero]
        if len(stamps) % 2 == 0:  # between segments: the next may begin where the last one ended
            return [*self._never, range(self.end), range(zero, stamps[-1])]
        return [*banned, range(zero, size if said[-1] >= zero else stamps[-1] + 1)]


def _each(tokens: list[int] | None, size: int) -> list[range]:
    return [range(token, token + 1) for token in tokens or () if token < size]


def loop_in(text: list[int], least_tokens: int) -> int | None:
    """If the text ends in one phrase over and over, the token that would carry that on."""
    for period in range(1, _LONGEST_PHRASE + 1):
        length = max(least_tokens, _LOOP_TIMES * period)
        if len(text) >= length and text[-length:-period] == text[period - length :]:
            return text[-period]
    return None
