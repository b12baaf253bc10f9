"""What a Whisper checkpoint says of its tokens and languages, and a request's language and prompt in those terms."""

import itertools
from typing import Annotated

import msgspec

from substrate.core.errors import RequestError, SetupError
from substrate.core.transcription import TranscribeRequest
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Token
from substrate.tasks.generate.vocabulary import Vocabulary
from substrate.tasks.transcribe.grammar import WhisperGrammar, each_of
from substrate.tasks.transcribe.languages import code_of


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
    d_model: int
    decoder_attention_heads: int


class SpeechReader:
    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        self.vocabulary = Vocabulary(checkpoint)
        self._escaper = self.vocabulary.escaper()
        settings = checkpoint.read_as("generation_config.json", _Settings)
        ends, no_timestamps = settings.eos_token_id, settings.no_timestamps_token_id
        start, end = settings.decoder_start_token_id, min(ends) if isinstance(ends, list) else ends
        self._languages = languages = {token: name.strip("<|>") for name, token in settings.lang_to_id.items()}
        self._previous = settings.prev_sot_token_id or no_timestamps - 2
        specials = [start, self._previous, no_timestamps - 1, *languages, *settings.task_to_id.values()]
        in_order = end < min(specials) and max(specials) <= no_timestamps < size - 2
        if not in_order or (languages and {"transcribe", "translate"} - settings.task_to_id.keys()):
            raise SetupError(f"{checkpoint}: generation_config.json does not have Whisper's special tokens")
        if end in (settings.suppress_tokens or ()):
            raise SetupError(f"{checkpoint}: generation_config.json suppresses the token that ends a text")
        gaps = (range(after + 1, before) for after, before in itertools.pairwise([-1, *sorted(languages), size]))
        self.grammar = WhisperGrammar(
            spelling=self.vocabulary.spelling(size),
            start=start,
            end=end,
            no_timestamps=no_timestamps,
            languages=languages,
            tasks=settings.task_to_id,
            not_languages=list(filter(None, gaps)),
            never=[*each_of(settings.suppress_tokens, size), range(end + 1, no_timestamps + 1)],
            not_first=each_of(settings.begin_suppress_tokens, size),
            latest_start=settings.max_initial_timestamp_index,
        )
        tuned_for = code_of((settings.language or "").strip("<|>"))
        self._own_language = (tuned_for if tuned_for in self._languages.values() else None) if self._languages else "en"
        # Turbo and the distilled models keep a few of the decoder's layers, and were trained again without translation.
        shape = checkpoint.read_as("config.json", _Shape)
        self.head_size = shape.d_model // shape.decoder_attention_heads
        self._translates = shape.decoder_layers * 3 > shape.encoder_layers or settings.task == "translate"

    def language_of(self, request: TranscribeRequest) -> str | None:
        """None if it has to be detected."""
        code = code_of(request.language or "auto")
        if code not in ("auto", *(self._languages.values() or ["en"])):
            known = "an ISO 639-1 code such as en or de" if self._languages else "English only"
            raise RequestError(f"{request.model} does not know that language; it takes {known}", param="language")
        if request.translate and not self._languages:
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
