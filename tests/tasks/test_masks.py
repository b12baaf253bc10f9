import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from substrate import Mask
from substrate.tasks.segment.masks import Candidate, distinct, enlarged, sure_of


def square(left, top, side):
    logits = np.full((32, 32), -9, np.float32)
    logits[top : top + side, left : left + side] = 9
    return logits


@given(st.integers(0, 99), st.integers(1, 90), st.integers(1, 90), st.sampled_from([-9, -1, 0, 1, 9]))
def test_run_lengths_are_those_of_a_bilinear_enlargement(seed, width, height, bias):
    logits = np.random.default_rng(seed).standard_normal((8, 8), np.float32) + bias
    found = enlarged(Candidate(1, logits), width, height)
    array = Mask(found.score, found.box, found.size, found.counts).array
    exact = torch.nn.functional.interpolate(torch.tensor(logits)[None, None], (height, width), mode="bilinear")[0, 0]
    assert ((array == (exact > 0).numpy()) | (exact.abs() < 1e-5).numpy()).all()
    assert all(found.counts[1:])
    ys, xs = np.nonzero(array)
    assert found.box == ((xs.min(), ys.min(), xs.max() + 1, ys.max() + 1) if array.any() else (0, 0, 0, 0))


def test_a_scene_keeps_masks_that_are_sure_stable_and_distinct():
    logits = np.array([square(0, 0, 9), square(0, 0, 9), square(0, 0, 9) / 20, square(0, 0, 0)])
    assert [each.score for each in sure_of(logits, np.array([1, 0.9, 0.95, 0.99]))] == [0.9]
    assert sure_of(logits, np.full(4, 0.6)) == []
    shapes = {0.9: square(0, 0, 20), 0.95: square(1, 1, 20), 0.89: square(2, 2, 5), 0.92: square(22, 22, 9)}
    assert [each.score for each in distinct([Candidate(*each) for each in shapes.items()])] == [0.95, 0.92, 0.89]
