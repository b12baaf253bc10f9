"""The native sampler against transformers' own processors."""

import numpy as np
import pytest
import torch
import transformers

from substrate.backends.contract import SampleRequest, Span
from substrate.core.generation import Sampling
from tests.support.checkpoints import make_checkpoint
from tests.support.programs import GREEDY, load_program, log_softmax

TOKENS = 4500  # two whole slices and a part of a third


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    def sharpen(tensors):
        tensors["lm_head.weight"] *= 3

    return load_program(make_checkpoint(tmp_path_factory.mktemp("wide"), edit=sharpen, vocab_size=TOKENS))


async def draw(device, program, draws):
    step = program.prepare([Span([65], 0, [0], draws)])
    await device.run(step)
    return step.sampled(), step.output()[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.3},
        {"top_k": 1},
        {"top_k": 7},
        {"top_p": 0.0},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"temperature": 1.7, "top_k": 40, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.8},
    ],
)
async def test_draws_follow_the_distribution(wide, device, options):
    program, sampling, count = wide, Sampling(**options), 64 * 50
    repeated, drawn = range(0, TOKENS, 2), []
    biases = [(token, True, 0.0) for token in repeated]
    for first in range(0, count, 64):  # evenly spread numbers give each token its share, to within one draw
        draws = [SampleRequest(0, sampling, (i + 0.5) / count, biases) for i in range(first, first + 64)]
        picks, logits = await draw(device, program, draws)
        drawn += [pick.token for pick in picks]

    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or TOKENS),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
    )
    expected = processors(torch.tensor([list(repeated)]), torch.tensor(logits[None])).softmax(-1)[0].numpy()
    np.testing.assert_allclose(np.bincount(drawn, minlength=TOKENS), expected * count, atol=1.01)
    assert expected[drawn].all()


async def test_log_probabilities_are_the_models_own(wide, device):
    biased = SampleRequest(0, Sampling(temperature=0.2), 0.5, [(9, False, 100.0)], alternatives=20)
    picks, logits = await draw(device, wide, [biased, SampleRequest(0, GREEDY, given=3, alternatives=0)])
    expected = log_softmax(logits)
    assert [(pick.token, pick.logprob) for pick in picks] == [(t, pytest.approx(expected[t], abs=1e-5)) for t in (9, 3)]
    assert picks[0].alternatives == [(t, pytest.approx(expected[t], abs=1e-5)) for t in np.argsort(-logits)[:20]]


async def test_logits_that_overflow_give_no_token(tmp_path, device):
    def inflate(tensors):
        for name in tensors:
            tensors[name] *= 1e13

    picks, logits = await draw(
        device, load_program(make_checkpoint(tmp_path, edit=inflate)), [SampleRequest(0, GREEDY)]
    )
    assert not np.isfinite(logits).all()
    assert picks[0].token == -1


async def test_only_allowed_tokens_are_drawn_however_the_others_are_favoured(wide, device):
    program, allowed = wide, np.zeros(141, np.uint32)
    allowed[[0, 64, 140]] = 1 << 31, 1, 1 << 7
    draws = [SampleRequest(0, Sampling(20), (i + 0.5) / 63, [(5, False, 100.0)], allowed=allowed) for i in range(63)]
    picks, logits = await draw(device, program, [SampleRequest(0, GREEDY, allowed=allowed), *draws])
    assert {pick.token for pick in picks} == {31, 2048, 4487}
    assert picks[0].token == max((31, 2048, 4487), key=lambda token: logits[token])
    with pytest.raises(ValueError, match="mask"):
        await draw(device, program, [SampleRequest(0, GREEDY, allowed=allowed[:8])])


async def test_bans_and_blocs_reach_across_slices(wide, device):
    requests = [
        SampleRequest(0, GREEDY, banned=[range(2100), range(2101, TOKENS)]),
        SampleRequest(0, GREEDY, banned=[range(1, 2000)], bloc=2000),
        SampleRequest(0, GREEDY, bloc=TOKENS - 1),
    ]
    picks, logits = await draw(device, wide, requests)
    assert [pick.token for pick in picks] == [2100, 2000 + logits[2000:].argmax(), logits.argmax()]
