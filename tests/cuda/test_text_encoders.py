"""Biases for distance, and a window to both sides, on the GPU against the graphs' NumPy evaluation."""

import numpy as np
import pytest

from substrate.backends.contract import Span
from substrate.graph.evaluate import Given
from tests.support.programs import load_on_the_gpu, output_of, random_tokens, reference, relative_error
from tests.support.text_encoders import make_encoder


@pytest.mark.parametrize(("family", "changes"), [("MPNet", {"num_hidden_layers": 1}), ("ModernBert", {})])
async def test_texts_that_share_a_step_get_their_own_logits(tmp_path, device, family, changes):
    make_encoder(tmp_path, family, "ForTokenClassification", num_attention_heads=2, **changes)
    texts = random_tokens(5), random_tokens(40, seed=1)
    logits = await output_of(device, load_on_the_gpu(tmp_path), list(map(Span, texts)))
    assert relative_error(logits, np.vstack([reference(tmp_path, Given(tokens)) for tokens in texts])) < 0.02
