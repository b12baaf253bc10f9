"""An embedding model and a reranker, as the node sees them. A request is one job, however many texts it has."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Program, Span
from substrate.core.embedding import EmbedRequest, RerankRequest, Vectors
from substrate.core.errors import RequestError
from substrate.core.requests import Kind
from substrate.engine.contract import Job
from substrate.engine.encoder import Encoder
from substrate.engine.scheduler.jobs import Demand, EncoderTask
from substrate.tasks.contract import Caller
from substrate.tasks.embed.texts import TextReader
from substrate.tasks.media.resources import in_background, stop_if_abandoned

# Products are as fast with this many rows as they get, and the rest of a step is left for other callers' texts.
_BUNDLE_ROWS = 384
_SHORT_CHARACTERS = 1000  # reading these takes less time than handing them to a thread and back would


class Texts(Job):
    """Its texts go through the encoder in order, one bundle for each encoder task."""

    def __init__(self, spans: Sequence[Span], encoder: Encoder, emit: Callable[[Vectors], None]) -> None:
        self._emit = emit
        bundles: list[list[Span]] = []
        rows = _BUNDLE_ROWS
        for span in spans:
            if (rows := rows + len(span.tokens)) > _BUNDLE_ROWS:
                rows = len(span.tokens)
                bundles.append([])
            bundles[-1].append(span)
        self._left: list[tuple[list[Span], Demand]] = []  # the last bundle first
        rows, pairs = 0, 0.0
        for count, bundle in enumerate(reversed(bundles)):
            encoder_task = encoder.encoder_task([len(span.tokens) for span in bundle])
            later = (EncoderTask(encoder.queue, rows // count, pairs / rows, count),) if count else ()
            self._left.append((bundle, Demand(encoder_task=encoder_task, later=later)))
            rows, pairs = rows + encoder_task.rows, pairs + encoder_task.rows * encoder_task.keys

    def demand(self) -> Demand | None:
        return self._left[-1][1] if self._left else None

    def encoder_spans(self) -> list[Span]:
        return self._left[-1][0]

    def commit_encoded(self, output: NDArray[np.float32]) -> None:
        self._left.pop()
        self._emit(Vectors(output.astype("<f4").tobytes(), output.shape[1]))


class _TextEncoder:
    def __init__(self, reader: TextReader, version: str, program: Program) -> None:
        self.version, self.context, self.reader = version, program.limits.context, reader
        self.runners = (Encoder(program),)

    async def _open(self, reading: Iterator[Span], size: int, caller: Caller[Vectors]) -> list[Texts]:
        def make_job() -> Texts:
            spans = []
            for span in reading:
                stop_if_abandoned()
                spans.append(span)
            caller.usage.input_tokens = sum(len(span.tokens) for span in spans)
            return Texts(spans, self.runners[0], caller.emit)

        return [make_job() if size < _SHORT_CHARACTERS else await in_background(make_job)]


class EmbeddingModel(_TextEncoder):
    kind: Kind = "embed"

    async def open(self, request: EmbedRequest, caller: Caller[Vectors]) -> list[Texts]:
        if request.dimensions not in (None, width := self.runners[0].program.width):
            message = f"{request.model} gives vectors of {width} dimensions, and no other number"
            raise RequestError(message, code="unsupported_parameter", param="dimensions")
        if request.normalized not in (None, normalized := self.reader.sentences.normalized):
            message = f"{request.model} gives only vectors that are {'' if normalized else 'not '}normalised"
            raise RequestError(message, code="unsupported_parameter", param="normalize")
        size = sum(len(text) + 20 for text in request.inputs)
        return await self._open(self.reader.read_inputs(request), size, caller)


class Reranker(_TextEncoder):
    kind: Kind = "rerank"

    async def open(self, request: RerankRequest, caller: Caller[Vectors]) -> list[Texts]:
        size = len(request.query) + sum(len(text) + 20 for text in request.documents)
        return await self._open(self.reader.read_pairs(request), size, caller)
