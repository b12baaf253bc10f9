import functools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tokenizers import Tokenizer, models

from substrate.compiler.calibrate import factors_for, sample_for
from substrate.registry.blueprints.sources import Source
from substrate.tasks.tokenizer import encode_whole
from tests.support.checkpoints import BOS, make_checkpoint
from tests.support.programs import load_program, logits_of, random_tokens, reference_logits, relative_error

SQUARES = arrays(np.float64, 40, elements=st.floats(0, 1e200))


async def test_channels_far_larger_than_the_rest_cost_no_accuracy(tmp_path, device):
    """The model computes the same with them, since their weights are as much smaller."""

    def with_outliers(tensors):
        for name, tensor in tensors.items():
            if "norm" in name:
                tensor[::16] *= 64
            elif any(part in name for part in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")):
                tensor[:, ::16] /= 64

    tokens, errors = random_tokens(64), []
    for edit in (None, with_outliers):
        folder = make_checkpoint(tmp_path / str(len(errors)), edit=edit)
        logits = await logits_of(device, load_program(folder), tokens)
        errors.append(relative_error(logits, reference_logits(folder, tokens)))
    assert errors[1] < 2.5 * errors[0]  # without smoothing it is over ten times


@given(SQUARES, SQUARES)
def test_factors_are_moderate_and_a_sums_last_bits_seldom_move_them(inputs, weights):
    factors = factors_for(inputs, weights)
    assert (np.abs(np.log2(factors)) < 16).all()
    assert np.abs(np.log2(factors_for(inputs * (1 + 1e-12), weights) / factors)).max() < 0.26


def test_the_sample_keeps_its_opening_token_and_fits_the_model(tmp_path):
    def sample(**changes):
        blueprint = Source(str(make_checkpoint(tmp_path, **changes))).read()
        return blueprint.sample_for(blueprint.plans[0])

    assert (len(whole := sample()), whole[0]) == (256, BOS)
    assert len(sample(max_position_embeddings=9)) == 9
    assert max(sample(vocab_size=60)) < 60


def test_a_tokenizer_that_cannot_spell_the_text_gets_a_sample_too(tiny):
    letters = Tokenizer(models.Unigram([(letter, -1.0) for letter in "abc "]))
    encode = functools.partial(encode_whole, letters, framed=True)
    assert len(set(sample_for(encode, Source(str(tiny)).read().plans[0].limits))) == 256
