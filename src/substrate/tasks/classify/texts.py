"""A classifier of texts or of their tokens in the front end. The engine runs it as any encoder of texts."""

from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from substrate.core.classification import Classification, ClassifyRequest
from substrate.core.embedding import EmbedRequest, Vectors
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.tasks.classify.entities import Labelled, entities_in
from substrate.tasks.classify.scores import Scorer
from substrate.tasks.contract import Caller, Prepared, Programs
from substrate.tasks.embed.model import TextModel
from substrate.tasks.embed.texts import TextReader
from substrate.tasks.resources import in_background

_MAX_SCORES = 2**20  # in one answer


class TextClassifier(TextModel):
    kind = "classify"

    def __init__(self, reader: TextReader, scorer: Scorer, version: str, programs: Programs) -> None:
        super().__init__(reader, version, programs)
        self._scorer, self._labels_tokens = scorer, scorer.head.task == "TokenClassification"

    async def prepare(self, request: ClassifyRequest, caller: Caller) -> Prepared:
        self._check(request)
        texts = EmbedRequest(request.model, request.inputs, request.truncate_to, keep_end=request.keep_end)
        waiting = deque(request.inputs)

        async def finish(outputs: list[Vectors], _: Usage) -> AsyncIterator[list[Classification]]:
            logits = np.frombuffer(b"".join(each.values for each in outputs), "<f4").reshape(-1, self.width)
            if self._labels_tokens:
                yield await in_background(self._find_entities, texts, waiting, logits)
            else:
                yield await self._scorer.classify(logits, request.top_k)

        return replace(await self.read(texts, texts.inputs), finish=finish)

    def _check(self, request: ClassifyRequest) -> None:
        if request.image:
            raise RequestError(f"{request.model} labels texts; give input, and no image", param="image")
        if self._labels_tokens and request.keep_end:
            message = f"{request.model} labels tokens, and cuts only a text's end"
            raise RequestError(message, code="unsupported_parameter", param="truncation_side")
        if len(request.inputs) > (most := _MAX_SCORES // self.width):
            raise RequestError(f"input has {len(request.inputs)} texts; {request.model} takes {most}", param="input")

    def _find_entities(
        self, request: EmbedRequest, texts: deque[str], logits: NDArray[np.float32]
    ) -> list[Classification]:
        """Of the next of `texts`, as far as `logits` has their rows."""
        scores, results = self._scorer.scores(logits), []
        rows = deque(zip(scores.argmax(axis=1).tolist(), scores.max(axis=1).tolist(), strict=True))
        while rows:
            offsets = self.reader.offsets(request, text := texts.popleft())
            own = [(offset, rows.popleft()) for offset in offsets]
            tokens = [Labelled(*offset, self._scorer.labels[best], score) for offset, (best, score) in own]
            results.append(Classification(None, [], [], self.width, entities_in(text, tokens)))
        return results
