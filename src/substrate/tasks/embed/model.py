"""An embedding model and a reranker in the front end, which turns their texts into tokens."""

import functools
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence, Sized
from dataclasses import replace

import numpy as np

from substrate.backends.contract import Span
from substrate.compiler.limits import Limits
from substrate.core.embedding import MANY_TEXTS, EmbedRequest, RerankRequest, Vectors
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.core.tokenizing import Tokenized, TokenizeRequest
from substrate.ipc.parcels import pack, recipe, remote
from substrate.models.checkpoint import Remembered
from substrate.tasks.contract import Caller, Model, Prepared, Programs
from substrate.tasks.embed.job import TextEncoder, Texts
from substrate.tasks.embed.texts import TextReader
from substrate.tasks.resources import in_background, in_worker, stop_if_abandoned

# A processor's products are as fast with this many rows as they get, and the rest of a step is left for other callers'
# texts. An engine whose steps are larger joins bundles.
_BUNDLE_ROWS = 384
_SHORT_CHARACTERS = 1000  # reading these takes less time than handing them to a thread and back would
_LONG_CHARACTERS = 2**18  # more go to a worker. Computing so much takes far longer than starting one


class TextModel(Model):
    Output = Vectors

    def __init__(self, reader: TextReader, version: str, programs: Programs) -> None:
        self.reader, self.version, self.in_engine = reader, version, recipe(TextEncoder, programs.recipe)
        self.context, self.width = programs.plans[0].limits.context, programs.plans[0].width

    async def read(self, request: EmbedRequest | RerankRequest, texts: Sequence[Sized], beside: int = 0) -> Prepared:
        """`beside` counts the characters that are read with each text."""
        if len(texts) > MANY_TEXTS or (size := sum(map(len, texts)) + (20 + beside) * len(texts)) > _LONG_CHARACTERS:
            return await in_worker(_read_in_worker, *self.reader.for_workers, request)
        reading = self.reader.read(request)
        return bundled(reading) if size < _SHORT_CHARACTERS else await in_background(bundled, reading)

    async def tokenize(self, request: TokenizeRequest) -> Tokenized:
        if request.is_long:
            return await in_worker(_tokenize_in_worker, *self.reader.for_workers, request)
        return await in_background(self.reader.tokenize, request)


class EmbeddingModel(TextModel):
    kind = "embed"

    async def prepare(self, request: EmbedRequest, caller: Caller) -> Prepared:
        if (dimensions := request.dimensions or self.width) > self.width:
            message = f"{request.model} gives vectors of at most {self.width} dimensions"
            raise RequestError(message, code="unsupported_parameter", param="dimensions")
        if request.normalized not in (None, normalized := self.reader.sentences.normalized):
            message = f"{request.model} gives only vectors that are {'' if normalized else 'not '}normalised"
            raise RequestError(message, code="unsupported_parameter", param="normalize")
        prepared = await self.read(request, request.inputs)
        shorten = functools.partial(_shorten, dimensions, normalized)
        return replace(prepared, finish=shorten) if dimensions < self.width else prepared


class Reranker(TextModel):
    kind = "rerank"

    async def prepare(self, request: RerankRequest, caller: Caller) -> Prepared:
        return await self.read(request, request.documents, len(request.query) + len(request.instruction or ""))


async def _shorten(dimensions: int, normalizes: bool, outputs: list[Vectors], _: Usage) -> AsyncIterator[Vectors]:
    for vectors in outputs:
        kept = np.frombuffer(vectors.values, "<f4").reshape(-1, vectors.width)[:, :dimensions]
        lengths = np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12) if normalizes else 1
        yield Vectors((kept / lengths).tobytes(), dimensions)


@remote
def _read_in_worker(files: bytes, limits: Limits, request: EmbedRequest | RerankRequest) -> Prepared:
    return bundled(_reader(files, limits).read(request))


@remote
def _tokenize_in_worker(files: bytes, limits: Limits, request: TokenizeRequest) -> Tokenized:
    return _reader(files, limits).tokenize(request)


@functools.lru_cache(2)
def _reader(files: bytes, limits: Limits) -> TextReader:
    return TextReader(Remembered.unpacked(files), limits)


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
