"""From a classifier's logits to its labels, with the scores that transformers' pipelines give."""

import numpy as np
from numpy.typing import NDArray

from substrate.core.classification import Classification, ScoredLabel
from substrate.models.checkpoint import Checkpoint
from substrate.models.labels import Head
from substrate.tasks.resources import in_background

_DIGITS = 8
_FEW_SCORES = 2000  # the event loop reads so many itself


class Scorer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.head = checkpoint.read_as("config.json", Head)
        self.labels = self.head.labels

    def scores(self, logits: NDArray[np.float32]) -> NDArray[np.float64]:
        """[rows, labels]"""
        wide = logits.astype(np.float64)
        if self.head.problem_type == "regression":
            return wide
        if self.head.problem_type == "multi_label_classification" or len(self.labels) == 1:
            return np.asarray(np.exp(-np.logaddexp(0, -wide)))
        return np.asarray(np.exp(wide - np.logaddexp.reduce(wide, axis=1, keepdims=True)))

    async def classify(self, logits: NDArray[np.float32], top_k: int) -> list[Classification]:
        if logits.size > _FEW_SCORES:
            return await in_background(self._classify, logits, top_k)
        return self._classify(logits, top_k)

    def _classify(self, logits: NDArray[np.float32], top_k: int) -> list[Classification]:
        results, rankings = [], np.argsort(-logits, axis=1, kind="stable")[:, : max(top_k, 1)].tolist()
        for probs, best in zip(self.scores(logits).round(_DIGITS).tolist(), rankings, strict=True):
            top = [ScoredLabel(self.labels[index], probs[index]) for index in best]
            results.append(Classification(top[0].label, probs, top[:top_k], len(probs)))
        return results
