"""A vision-language model in the engine. Each tile of a prompt is encoded before the decoder reads past it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Program, Span
from substrate.engine.encoder import Encoder
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Demand
from substrate.ipc.parcels import Recipe, remote
from substrate.tasks.generate.job import Choice, Generator, ImageTile, Prompts
from substrate.tasks.generate.reply import PlainReply
from substrate.tasks.generate.spelling import Spelling


@remote
class VisionGenerator(Generator):
    def __init__(self, programs: Recipe[Sequence[Program]], spelling: Spelling, places: list[int]) -> None:
        """`places` are the positions of a tile's patches."""
        super().__init__(programs, spelling, None)
        self.encoder, self.places = Encoder(self.programs[1]), places
        self.runners = self.decoder, self.encoder

    def choice(self, index: int, prompts: Prompts, reply: PlainReply, request: EngineRequest) -> Choice:
        return (VisionChoice if prompts.images else Choice)(self, index, prompts, reply, request)


class VisionChoice(Choice):
    def __init__(
        self, model: VisionGenerator, index: int, prompts: Prompts, reply: PlainReply, request: EngineRequest
    ) -> None:
        super().__init__(model, index, prompts, reply, request)
        assert prompts.images
        self._tiles, self._encoder, self._places = prompts.images.tiles, model.encoder, model.places
        self._encoding: ImageTile | None = None

    def demand(self) -> Demand | None:
        if (demand := super().demand()) and (missing := self._missing()):
            encoder_task = self._encoder.encoder_task([self._encoder.program.limits.context], count=len(missing))
            return dataclasses.replace(demand, encoder_task=encoder_task)
        return demand

    def encoder_spans(self) -> list[Span]:
        self.use_cache()
        self._encoding = tile = next(iter(self._missing()), None)
        return [Span(self._places, features=tile.patches)] if tile and tile.patches is not None else []

    def commit_encoded(self, output: NDArray[np.float32]) -> None:
        assert self._encoding
        self._encoding.rows, self._encoding.patches = output, None

    def span(self, rows: int) -> Span:
        self.use_cache()
        if missing := self._missing():  # the cache stood in for this tile, and has lost it since
            rows = min(rows, max(missing[0].start - self._sequence.computed, 0))
        span = super().span(rows)
        start, end, features = span.position, span.position + len(span.tokens), None
        for tile in self._tiles:
            if tile.rows is not None and (first := max(start, tile.start)) < (last := min(end, tile.end)):
                features = np.zeros((end - start, tile.rows.shape[1]), np.float32) if features is None else features
                features[first - start : last - start] = tile.rows[first - tile.start : last - tile.start]
        return span if features is None else dataclasses.replace(span, features=features)

    def _missing(self) -> list[ImageTile]:
        """A tile whose rows are all in the prefix cache is never encoded."""
        return [tile for tile in self._tiles if tile.rows is None and tile.end > self._sequence.computed]
