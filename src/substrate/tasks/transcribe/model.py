"""A speech model in the front end, which decodes a recording, and finds where it has speech."""

from dataclasses import replace

import numpy as np

from substrate.core.transcription import Heard, TranscribeRequest
from substrate.ipc.parcels import pack, recipe
from substrate.tasks.contract import Caller, Model, Prepared, Programs
from substrate.tasks.media.recordings import Recording
from substrate.tasks.media.resources import Lease, in_background
from substrate.tasks.transcribe.grammar import FRAMES_PER_TICK
from substrate.tasks.transcribe.job import Sound, Speech, Whisper
from substrate.tasks.transcribe.layout import Layout
from substrate.tasks.transcribe.settings import SpeechReader
from substrate.tasks.transcribe.spectrogram import HOP, SAMPLE_RATE, Spectrogram, mel_filters
from substrate.tasks.transcribe.voice import VoiceDetector


class SpeechModel(Model):
    kind = "transcribe"
    Output = Heard

    def __init__(self, reader: SpeechReader, version: str, programs: Programs) -> None:
        decoder, encoder = (plan.limits for plan in programs.plans)
        assert encoder.features
        self._reader, self.version, self.context = reader, version, decoder.context
        self._filters, self._window_frames = mel_filters(encoder.features[1]), encoder.context
        self.in_engine = recipe(Whisper, programs.recipe, reader.grammar)

    async def prepare(self, request: TranscribeRequest, caller: Caller) -> Prepared:
        def look() -> tuple[Recording, Speech]:
            samples = int((recording := Recording(request.audio)).duration_s * SAMPLE_RATE)
            language, hint = self._reader.language_of(request), self._reader.hint(request.prompt, self.context)
            return recording, Speech(
                samples, language, hint, request.temperature, request.translate, request.timestamps
            )

        recording, speech = await in_background(look)
        await caller.foresee(Prepared(pack(speech), 0))
        spectrogram, detector, lease = Spectrogram(self._filters), VoiceDetector(), Lease()
        blocks, probabilities = recording.blocks(SAMPLE_RATE), []

        def add_block() -> Prepared | None:
            if (samples := next(blocks, None)) is not None:
                lease.grow(len(samples) // HOP * self._filters[0].nbytes)
                spectrogram.add(samples)
                probabilities.append(detector.add(samples))
                return None
            frames, chances = spectrogram.finish(), np.concatenate([*probabilities, detector.finish()])
            layout = Layout.of(frames, chances, length := spectrogram.samples // HOP, self._window_frames)
            whole = replace(speech, samples=spectrogram.samples, sound=Sound(frames, layout))
            return Prepared(pack(whole), length // FRAMES_PER_TICK, lease=lease)

        while not (prepared := await in_background(add_block)):
            pass  # block by block, so that the work stops with its request
        return prepared
