"""A speech model in the front end, which decodes a recording, and finds where it has speech."""

from collections.abc import AsyncIterator
from dataclasses import replace

import numpy as np

from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.core.transcription import Heard, TranscribeRequest
from substrate.ipc.parcels import pack, recipe, remote
from substrate.tasks.contract import Caller, Model, Prepared, Programs
from substrate.tasks.media.recordings import Recording
from substrate.tasks.resources import Lease, in_background, in_worker, stop_if_abandoned
from substrate.tasks.transcribe.grammar import FRAMES_PER_TICK
from substrate.tasks.transcribe.job import Sound, Speech, Transcribed, Whisper
from substrate.tasks.transcribe.layout import Layout
from substrate.tasks.transcribe.settings import SpeechReader
from substrate.tasks.transcribe.spectrogram import HOP, SAMPLE_RATE, Floats, Spectrogram, mel_filters
from substrate.tasks.transcribe.voice import VoiceDetector
from substrate.tasks.transcribe.words import timed_words

# A recording past either goes to a worker. Transcribing it takes far longer than starting one.
_LARGE_BYTES, _LONG_S = 2**23, 120


class SpeechModel(Model):
    kind = "transcribe"
    Output = Transcribed

    def __init__(self, reader: SpeechReader, version: str, programs: Programs) -> None:
        decoder, encoder = (plan.limits for plan in programs.plans)
        assert encoder.features
        self._reader, self.version, self.context = reader, version, decoder.context
        self._filters, self._window_frames = mel_filters(encoder.features[1]), encoder.context
        self._times_words = programs.plans[0].hidden is not None
        self.in_engine = recipe(Whisper, programs.recipe, reader.grammar)

    async def prepare(self, request: TranscribeRequest, caller: Caller) -> Prepared:
        if request.word_times and not self._times_words:
            reason = "its generation_config.json has no usable alignment_heads, or it is a bundle of 0.1.0"
            message = f"{request.model} cannot time words: {reason}"
            raise RequestError(message, code="unsupported_parameter", param="timestamp_granularities")
        recording: Recording | bytes = request.audio
        if len(request.audio) > _LARGE_BYTES:
            duration_s = await in_worker(_duration_s, request.audio)
        else:
            duration_s = (recording := await in_background(Recording, request.audio)).duration_s
        language = self._reader.language_of(request)
        hint = await in_background(self._reader.hint, request.prompt, self.context) if request.prompt else []
        samples, timestamps = int(duration_s * SAMPLE_RATE), request.timestamps or request.word_times
        speech = Speech(samples, language, hint, request.temperature, request.translate, timestamps, request.word_times)
        await caller.foresee(Prepared(pack(speech), 0))
        lease = Lease(samples // HOP * self._filters[0].nbytes)
        is_long = len(request.audio) > _LARGE_BYTES or duration_s > _LONG_S
        terms = request.audio if is_long else recording, speech, self._filters, self._window_frames
        prepared = await (in_worker if is_long else in_background)(_listen, *terms)
        return replace(prepared, finish=self._finish, lease=lease)

    async def _finish(self, outputs: list[Transcribed], _: Usage) -> AsyncIterator[Heard]:
        for each in outputs:
            words = each.alignment and timed_words(
                each.alignment, self._reader.grammar.spelling, self._reader.head_size
            )
            yield Heard(words=await in_background(tuple, words)) if words else each.heard


@remote
def _duration_s(audio: bytes) -> float:
    return Recording(audio).duration_s


@remote
def _listen(given: Recording | bytes, speech: Speech, filters: Floats, window_frames: int) -> Prepared:
    spectrogram, detector, probabilities = Spectrogram(filters), VoiceDetector(), []
    for samples in (Recording(given) if isinstance(given, bytes) else given).blocks(SAMPLE_RATE):
        stop_if_abandoned()
        spectrogram.add(samples)
        probabilities.append(detector.add(samples))
    frames, chances = spectrogram.finish(), np.concatenate([*probabilities, detector.finish()])
    layout = Layout.of(frames, chances, length := spectrogram.samples // HOP, window_frames)
    whole = replace(speech, samples=spectrogram.samples, sound=Sound(frames, layout))
    return Prepared(pack(whole), length // FRAMES_PER_TICK)
