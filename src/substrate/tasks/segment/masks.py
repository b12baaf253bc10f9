"""From the decoder's small maps of logits to masks: which to keep, and their run lengths at the image's size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.core.vision import Mask

Floats = NDArray[np.floating[Any]]

_CLEAR_MARGIN, _CLEAR_STABILITY = 0.05, 0.98  # SAM 2's own
# Milder than those of transformers' mask-generation pipeline, which were made for a grid four times as dense.
_SCENE_MARGIN, _SCENE_STABILITY, _SCENE_SCORE, _SCENE_OVERLAP = 0.7, 0.92, 0.7, 0.7


@dataclass(frozen=True, slots=True)
class Candidate:
    score: float
    logits: Floats


def best_of(logits: Floats, scores: Floats, ambiguous: bool) -> Candidate:
    """Of one prompt's four. A lone click may mean a button, a shirt or a person, and the last three are for that."""
    clear = not ambiguous and _stability(logits[0], _CLEAR_MARGIN) >= _CLEAR_STABILITY
    index = 0 if clear else 1 + int(scores[1:].argmax())
    return Candidate(float(scores[index]), logits[index].copy())


def sure_of(logits: Floats, scores: Floats) -> list[Candidate]:
    """Those of one click's masks that are worth a place in a scene."""
    return [
        Candidate(float(score), each.copy())
        for each, score in zip(logits[1:], scores[1:], strict=True)
        if score > _SCENE_SCORE and (each > 0).any() and _stability(each, _SCENE_MARGIN) > _SCENE_STABILITY
    ]


def distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The best first, without any whose box is much like that of a better one."""
    kept, boxes = list[Candidate](), np.zeros((0, 4))
    for candidate in sorted(candidates, key=lambda each: -each.score):
        rows, columns = (np.flatnonzero((candidate.logits > 0).any(axis=axis)) for axis in (1, 0))
        box = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])
        shared = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(axis=1)
        both = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
        if not (shared > _SCENE_OVERLAP * both).any():
            kept, boxes = [*kept, candidate], np.vstack([boxes, box])
    return kept


def enlarged(candidate: Candidate, width: int, height: int) -> Mask:
    """Where the logits, enlarged bilinearly, are above zero.

    The image's pixels are never visited. Down one of its columns the logit is linear between two rows of the map, so a
    run ends only between rows that differ in sign, at a place that one division gives.
    """
    map_rows, map_columns = candidate.logits.shape
    at = ((np.arange(width) + 0.5) * map_columns / width - 0.5).clip(0, map_columns - 1)
    left, logits = at.astype(int), np.ascontiguousarray(candidate.logits.T)
    share = (at - left).astype(np.float32)[:, None]
    levels = logits[left] * (1 - share) + logits[np.minimum(left + 1, map_columns - 1)] * share  # [width, map_rows]
    inside = levels > 0
    x, row = np.nonzero(inside[:, 1:] != inside[:, :-1])
    crossing = row + levels[x, row].astype(float) / (levels[x, row] - levels[x, row + 1])
    y = np.ceil((crossing + 0.5) * height / map_rows - 0.5).clip(0, height).astype(int)
    tops, bottoms = np.flatnonzero(inside[:, 0]) * height, (np.flatnonzero(inside[:, -1]) + 1) * height
    places, times = np.unique(np.concatenate([tops, x * height + y, bottoms]), return_counts=True)
    edges = places[times % 2 == 1]  # two at one place cancel
    counts = np.diff(edges[edges < width * height], prepend=0, append=width * height)
    return Mask(round(candidate.score, 6), _box_of(edges, height), (height, width), counts.tolist())


def _box_of(edges: NDArray[Any], height: int) -> tuple[float, float, float, float]:
    if not len(edges):
        return 0, 0, 0, 0
    (first_x, first_y), (last_x, last_y) = np.divmod(edges[::2], height), np.divmod(edges[1::2] - 1, height)
    top, bottom = (0, height) if (first_x != last_x).any() else (first_y.min(), last_y.max() + 1)
    return int(first_x[0]), int(top), int(last_x[-1]) + 1, int(bottom)


def _stability(logits: Floats, margin: float) -> float:
    """How little the mask changes when its threshold moves by `margin` either way."""
    outer = np.count_nonzero(logits > -margin)
    return float(np.count_nonzero(logits > margin) / outer) if outer else 1.0
