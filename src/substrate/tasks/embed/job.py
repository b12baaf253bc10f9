"""Embedding and reranking in the engine. A request is one job, however many texts it has."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Program, Span
from substrate.core.embedding import Vectors
from substrate.engine.contract import EngineModel, Job
from substrate.engine.encoder import Encoder
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Demand, EncoderTask
from substrate.ipc.parcels import Recipe, remote


@dataclass(frozen=True, slots=True)
class Texts:
    tokens: NDArray[np.int32]  # of one text after another
    lengths: list[int]
    second_segments: list[int]  # where the second text of each pair begins
    bundle_ends: list[int]  # the texts go through the encoder in bundles, each of which ends before one of these
    attention_pairs: int  # of a row and a key: the sum of the lengths' squares

    def in_bundles_of(self, most_rows: int) -> "Texts":
        """With neighbouring bundles joined, as far as they then have at most so many rows."""
        ends, rows = list[int](), 0
        for start, end in itertools.pairwise([0, *self.bundle_ends]):
            if (rows := rows + (own := sum(self.lengths[start:end]))) <= most_rows and ends:
                ends[-1] = end
            else:
                rows = own
                ends.append(end)
        return replace(self, bundle_ends=ends)


class TextEncoding(Job):
    """Each bundle is an encoder task."""

    def __init__(self, texts: Texts, encoder: Encoder, request: EngineRequest) -> None:
        self._texts, self._encoder, self._request = texts, encoder, request
        self._bundle = self._text = self._row = 0  # the first of each that is still to do
        self._attention_pairs = float(texts.attention_pairs)
        self._demand = self._next_demand()

    def demand(self) -> Demand | None:
        return self._demand

    def encoder_spans(self) -> list[Span]:
        texts, end = self._texts, self._texts.bundle_ends[self._bundle]
        bounds = itertools.pairwise(itertools.accumulate(texts.lengths[self._text : end], initial=self._row))
        return [
            Span(texts.tokens[start:stop].tolist(), second_segment=second)
            for (start, stop), second in zip(bounds, texts.second_segments[self._text : end], strict=True)
        ]

    def commit_encoded(self, output: NDArray[np.float32]) -> None:
        assert self._demand and self._demand.encoder_task
        self._text, self._bundle = self._texts.bundle_ends[self._bundle], self._bundle + 1
        self._row += self._demand.encoder_task.rows
        self._demand = self._next_demand()
        self._request.emit(Vectors(output.tobytes(), output.shape[1]))

    def _next_demand(self) -> Demand | None:
        texts = self._texts
        if (count := len(texts.bundle_ends) - self._bundle - 1) < 0:
            return None
        task = self._encoder.encoder_task(texts.lengths[self._text : texts.bundle_ends[self._bundle]])
        self._attention_pairs -= task.rows * task.keys
        rows = len(texts.tokens) - self._row - task.rows
        later = (EncoderTask(task.queue, rows // count, self._attention_pairs / rows, count),) if count else ()
        return Demand(encoder_task=task, later=later)


@remote
class TextEncoder(EngineModel):
    Inputs = Texts

    def __init__(self, programs: Recipe[Sequence[Program]]) -> None:
        self._encoder = Encoder(*programs.make())
        self.runners = (self._encoder,)

    def jobs(self, inputs: Texts, request: EngineRequest) -> list[TextEncoding]:
        return [TextEncoding(inputs.in_bundles_of(self._encoder.queue.task_rows), self._encoder, request)]
