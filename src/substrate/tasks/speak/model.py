"""A voice in the front end: from a text to phonemes, and from each sentence's sound to the caller's events."""

from collections.abc import AsyncIterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from substrate.backends.onnx.program import OnnxProgram
from substrate.core.errors import RequestError, SetupError, UnavailableError
from substrate.core.requests import Usage
from substrate.core.speaking import MAX_CHARACTERS, MAX_SPEED, MIN_SPEED, SpeakRequest, Spoken
from substrate.ipc.parcels import Recipe, pack, recipe
from substrate.models.voices import VoiceConfig
from substrate.tasks.contract import Caller, Model, Prepared
from substrate.tasks.resources import in_background
from substrate.tasks.speak.job import Script, Synthesizer
from substrate.tasks.speak.phonemes import Phonemizer
from substrate.tasks.speak.sound import at_speed

MAX_PHONEMES = 4 * MAX_CHARACTERS  # prose has about one for a character, and digits and symbols have many
_PIECE_SAMPLES = 2**13  # a reader may be only so many events behind, so their size bounds its memory
_SAMPLE_TEXTS = "17.", "17 42 85 63 29 51."  # every language can say these


class Voice(Model):
    kind = "speak"
    Output = NDArray[np.int16]

    def __init__(
        self, config: VoiceConfig, version: str, programs: Recipe[Sequence[OnnxProgram]], files: object
    ) -> None:
        """`files` last for as long as something refers to them."""
        self.version, self._config, self._files, self._phonemizer = version, config, files, Phonemizer(config)
        try:
            sentences = [self._phonemizer.sentences(text)[0] for text in _SAMPLE_TEXTS]
        except (UnavailableError, IndexError):
            raise SetupError(f"espeak-ng gives no phonemes for the language {config.espeak.voice!r}") from None
        samples = [Script([self._phonemizer.ids(each)], self._speaker(None)) for each in sentences]
        self.in_engine = recipe(Synthesizer, programs, config, samples)

    async def prepare(self, request: SpeakRequest, caller: Caller) -> Prepared:
        request.check_size(self.context)
        if not MIN_SPEED <= request.speed <= MAX_SPEED:
            raise RequestError(f"speed must be from {MIN_SPEED:g} to {MAX_SPEED:g}", param="speed")
        return await in_background(self._read, request, self._speaker(request.voice))

    def _read(self, request: SpeakRequest, speaker: int | None) -> Prepared:
        if not (sentences := self._phonemizer.sentences(request.text)):
            raise RequestError("input has nothing that can be spoken", param="input")
        if (count := sum(map(len, sentences))) > MAX_PHONEMES:
            message = f"input has {count:,} phonemes, and at most {MAX_PHONEMES:,} are spoken at once; send it in parts"
            raise RequestError(message, code="context_length_exceeded", param="input")
        script = Script(list(map(self._phonemizer.ids, sentences)), speaker, request.speed)
        return Prepared(pack(script), input_tokens=count, finish=partial(self._finish, request.speed))

    def _speaker(self, voice: str | None) -> int | None:
        count, names = self._config.num_speakers, self._config.speaker_id_map
        if count <= 1:
            return None
        if voice is None:
            return self._config.default_speaker_id
        if voice in names:
            return names[voice]
        if voice.isdecimal() and len(voice) < 10 and int(voice) < count:
            return int(voice)
        known = ", ".join(list(names)[:20]) + f" and {len(names) - 20} more" * (len(names) > 20)
        message = f"there is no voice {voice[:100]!r}; give a number from 0 to {count - 1}"
        raise RequestError(message + f", or one of {known}" * bool(names), param="voice")

    async def _finish(self, speed: float, sentences: list[NDArray[np.int16]], _: Usage) -> AsyncIterator[Spoken]:
        rate = self._config.audio.sample_rate
        for sound in sentences:
            samples = sound if speed == 1 else await in_background(at_speed, sound, rate, speed)
            for at in range(0, len(samples), _PIECE_SAMPLES):
                yield Spoken(samples[at : at + _PIECE_SAMPLES].tobytes(), rate)
