"""The path through Whisper's attention, and the words that tokens make."""

import numpy as np
import pytest
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from substrate.tasks.transcribe.words import split_words, warp


@pytest.mark.parametrize("seed", range(30))
def test_the_path_is_transformers(seed):
    random = np.random.default_rng(seed)
    weights = random.standard_normal((random.integers(1, 12), random.integers(1, 30)), np.float32)
    tokens, ticks = _dynamic_time_warping(-weights)
    np.testing.assert_array_equal(warp(weights), ticks[np.diff(tokens, prepend=-1) > 0])


@pytest.mark.parametrize(
    ("pieces", "has_spaces", "expected"),
    [
        ([b" cold", b"-", b"hearted", b",", b" he"], True, [("cold-hearted,", 0, 4), ("he", 4, 5)]),
        ([b' "', b" Caf", b"\xc3", b"\xa9", b" 2"], True, [('" Café', 0, 4), ("2", 4, 5)]),
        (["東".encode()[:2], "東".encode()[2:], "京".encode(), "。".encode()], False, [("東", 0, 2), ("京。", 2, 4)]),
        ([b" a", b"\xc3"], True, [("a\ufffd", 0, 2)]),
        ([b" "], True, []),
    ],
)
def test_tokens_are_joined_into_words(pieces, has_spaces, expected):
    assert split_words(pieces, has_spaces) == expected
