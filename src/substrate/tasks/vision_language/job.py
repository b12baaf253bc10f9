"""A vision-language model in the engine. Each tile of a prompt is encoded before the decoder reads past it."""

import dataclasses
from collections import Counter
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
    def __init__(
        self,
        programs: Recipe[Sequence[Program]],
        spelling: Spelling,
        draft: Recipe[Sequence[Program]] | None,
        places: list[int],
    ) -> None:
        """`places` are the positions of a tile's patches, if all tiles are of one size."""
        super().__init__(programs, spelling, draft)
        self.encoder, self.places = Encoder(self.programs[1]), places
        self.runners = [*self.runners, self.encoder]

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
        self._coordinates = coordinates = prompts.images.coordinates
        seeing = (tile for tile in self._tiles if coordinates is not None and coordinates[tile.start, -1])
        self._uncut = tuple(range(tile.start, tile.end) for tile in seeing)

    def demand(self) -> Demand | None:
        if not (demand := super().demand()) or self._sequence.computed >= self._tiles[-1].end:
            return demand
        sizes = Counter(tile.patch_count for tile in self._missing())
        tasks = [self._encoder.encoder_task([size], count) for size, count in sizes.items()]
        return dataclasses.replace(
            demand, encoder_task=next(iter(tasks), None), later=tuple(tasks[1:]), uncut=self._uncut
        )

    def encoder_spans(self) -> list[Span]:
        planned = self.demand()  # the cache may now have that tile, and the next be larger
        self.use_cache()
        self._encoding = tile = next(iter(self._missing()), None)
        if not (tile and planned and planned.encoder_task and tile.patch_count <= planned.encoder_task.rows):
            return []
        return [Span(self._places or [0] * tile.patch_count, features=tile.patches, coordinates=tile.coordinates)]

    def commit_encoded(self, output: NDArray[np.float32]) -> None:
        assert self._encoding
        self._encoding.rows, self._encoding.patches = output, None

    def span(self, rows: int) -> Span:
        self.use_cache()
        if missing := self._missing():  # the cache stood in for this tile, and has lost it since
            rows = min(rows, max(missing[0].start - self._sequence.computed, 0))
        span = super().span(Demand(uncut=self._uncut).cut(self._sequence.computed, rows))
        start, end, features = span.position, span.position + len(span.tokens), None
        for tile in self._tiles:
            if tile.rows is not None and (first := max(start, tile.start)) < (last := min(end, tile.end)):
                features = np.zeros((end - start, tile.rows.shape[1]), np.float32) if features is None else features
                features[first - start : last - start] = tile.rows[first - tile.start : last - tile.start]
        coordinates = None if self._coordinates is None else self._coordinates.take(range(start, end), 0, mode="clip")
        return dataclasses.replace(span, features=features, coordinates=coordinates)

    def _missing(self) -> list[ImageTile]:
        """A tile whose rows are all in the prefix cache is never encoded."""
        return [tile for tile in self._tiles if tile.rows is None and tile.end > self._sequence.computed]
