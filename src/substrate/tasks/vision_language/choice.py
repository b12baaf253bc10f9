"""A choice whose prompt holds tiles. It has each one encoded, as an encoder task, before the decoder reads past it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Span
from substrate.engine.encoder import Encoder
from substrate.engine.scheduler.jobs import Demand
from substrate.tasks.generate.choice import Choice
from substrate.tasks.media.resources import Lease


@dataclasses.dataclass(eq=False, slots=True)
class Tile:
    """The choices of one request share it."""

    start: int  # its positions in the prompt
    end: int
    lease: Lease
    patches: Span | None = None  # from when its picture is decoded until it is encoded
    rows: NDArray[np.float32] | None = None


class VisionChoice(Choice):
    def __init__(self, tiles: Sequence[Tile], encoder: Encoder, *choice: Any) -> None:
        super().__init__(*choice)
        self._tiles, self._encoder = tiles, encoder
        self._encoding: Tile | None = None

    def demand(self) -> Demand | None:
        if (demand := super().demand()) and (missing := self._missing()):
            encoder_task = self._encoder.encoder_task([self._encoder.program.limits.context], count=len(missing))
            return dataclasses.replace(demand, encoder_task=encoder_task)
        return demand

    def encoder_spans(self) -> list[Span]:
        self.use_cache()
        self._encoding = tile = next(iter(self._missing()), None)
        return [tile.patches] if tile and tile.patches else []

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

    def _missing(self) -> list[Tile]:
        """A tile whose rows are all in the prefix cache is never encoded."""
        return [tile for tile in self._tiles if tile.rows is None and tile.end > self._sequence.computed]
