"""A speech model, as the node sees it: a request is one job."""

import numpy as np

from substrate.backends.contract import Program
from substrate.core.requests import Kind
from substrate.core.transcription import Heard, TranscribeRequest
from substrate.engine.decoder import Decoder
from substrate.engine.encoder import Encoder
from substrate.engine.scheduler.jobs import Queue
from substrate.tasks.contract import Caller
from substrate.tasks.media.recordings import Recording
from substrate.tasks.media.resources import Lease, in_background
from substrate.tasks.transcribe.forecast import Forecast
from substrate.tasks.transcribe.grammar import Grammar
from substrate.tasks.transcribe.job import Sound, Transcription, Whisper
from substrate.tasks.transcribe.layout import Layout
from substrate.tasks.transcribe.spectrogram import HOP, SAMPLE_RATE, Spectrogram, mel_filters
from substrate.tasks.transcribe.voice import VoiceDetector


class SpeechModel:
    kind: Kind = "transcribe"

    def __init__(self, grammar: Grammar, version: str, program: Program, encoder: Program) -> None:
        limits = program.limits
        self.version, self.context = version, limits.context
        # To the scheduler a page is a whole sequence, since what a job holds is mostly its window's keys and values.
        # One step may take two draws for each job.
        whole = -(-limits.context // program.page_rows)
        seats = min(program.cache_pages // whole, limits.max_draws // 2)
        decoder = Decoder(program, Queue(limits.max_rows, seats, page_rows=2 * limits.context, pages=seats), whole)
        self._whisper = Whisper(Encoder(encoder), decoder, grammar, Forecast(encoder.limits.context))
        self.runners = decoder, self._whisper.encoder
        assert encoder.limits.features
        self._filters = mel_filters(encoder.limits.features[1])

    async def open(self, request: TranscribeRequest, caller: Caller[Heard]) -> list[Transcription]:
        def look() -> tuple[Recording, Transcription]:
            recording = Recording(request.audio)
            return recording, Transcription(self._whisper, request, caller, int(recording.duration_s * SAMPLE_RATE))

        recording, job = await in_background(look)
        caller.foresee([job])
        spectrogram, detector, lease = Spectrogram(self._filters), VoiceDetector(), Lease()
        blocks, probabilities = recording.blocks(SAMPLE_RATE), []

        def add_block() -> Sound | None:
            if (samples := next(blocks, None)) is not None:
                lease.grow(len(samples) // HOP * self._filters[0].nbytes)
                spectrogram.add(samples)
                probabilities.append(detector.add(samples))
                return None
            frames, chances = spectrogram.finish(), np.concatenate([*probabilities, detector.finish()])
            layout = Layout(frames, chances, spectrogram.samples // HOP, self._whisper.encoder.program.limits.context)
            return Sound(frames, layout, spectrogram.samples, lease)

        while not (sound := await in_background(add_block)):
            pass  # block by block, so that the work stops with its request
        job.begin(sound)
        return [job]
