"""An embedding model and a reranker in the front end, which turns their texts into tokens."""

from array import array
from collections.abc import Iterator

import numpy as np

from substrate.backends.contract import Span
from substrate.core.embedding import EmbedRequest, RerankRequest, Vectors
from substrate.core.errors import RequestError
from substrate.ipc.parcels import pack, recipe
from substrate.tasks.contract import Caller, Model, Prepared, Programs
from substrate.tasks.embed.job import TextEncoder, Texts
from substrate.tasks.embed.texts import TextReader
from substrate.tasks.media.resources import in_background, stop_if_abandoned

# Products are as fast with this many rows as they get, and the rest of a step is left for other callers' texts.
_BUNDLE_ROWS = 384
_SHORT_CHARACTERS = 1000  # reading these takes less time than handing them to a thread and back would


class _TextModel(Model):
    Output = Vectors

    def __init__(self, reader: TextReader, version: str, programs: Programs) -> None:
        self.reader, self.version, self.in_engine = reader, version, recipe(TextEncoder, programs.recipe)
        self.context, self.width = programs.plans[0].limits.context, programs.plans[0].width


class EmbeddingModel(_TextModel):
    kind = "embed"

    async def prepare(self, request: EmbedRequest, caller: Caller) -> Prepared:
        if request.dimensions not in (None, self.width):
            message = f"{request.model} gives vectors of {self.width} dimensions, and no other number"
            raise RequestError(message, code="unsupported_parameter", param="dimensions")
        if request.normalized not in (None, normalized := self.reader.sentences.normalized):
            message = f"{request.model} gives only vectors that are {'' if normalized else 'not '}normalised"
            raise RequestError(message, code="unsupported_parameter", param="normalize")
        return await _read(self.reader.read_inputs(request), sum(len(text) + 20 for text in request.inputs))


class Reranker(_TextModel):
    kind = "rerank"

    async def prepare(self, request: RerankRequest, caller: Caller) -> Prepared:
        size = len(request.query) + sum(len(text) + 20 for text in request.documents)
        return await _read(self.reader.read_pairs(request), size)


async def _read(reading: Iterator[Span], size: int) -> Prepared:
    return bundled(reading) if size < _SHORT_CHARACTERS else await in_background(bundled, reading)


def bundled(spans: Iterator[Span]) -> Prepared:
    tokens, lengths, seconds, ends, rows = array("i"), list[int](), list[int](), list[int](), 0
    for span in spans:
        stop_if_abandoned()
        if (rows := rows + len(span.tokens)) > _BUNDLE_ROWS and lengths:
            rows = len(span.tokens)
            ends.append(len(lengths))
        tokens.extend(span.tokens)
        lengths.append(len(span.tokens))
        seconds.append(span.second_segment)
    ends += [len(lengths)] if lengths else []
    texts = Texts(np.frombuffer(tokens, np.int32), lengths, seconds, ends, sum(n * n for n in lengths))
    return Prepared(pack(texts), len(tokens))
