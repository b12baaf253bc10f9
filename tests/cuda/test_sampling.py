"""The GPU's sampler against transformers' own processors, on more tokens than one of its blocks holds."""

import numpy as np
import pytest
import torch
import transformers

from substrate.backends.contract import SampleRequest, Span
from substrate.compiler.cuda import tiles
from substrate.core.generation import Sampling
from tests.support.checkpoints import make_checkpoint
from tests.support.programs import GREEDY, load_on_the_gpu, log_softmax

WORDS = 8500
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    def sharpen(tensors):
        tensors["lm_head.weight"] *= 2

    return make_checkpoint(tmp_path_factory.mktemp("wordy"), edit=sharpen, vocab_size=WORDS, **SIZES)


async def draw(device, folder, draws):
    await device.run(step := load_on_the_gpu(folder, pages=1).prepare([Span([65], 0, [0], draws)]))
    return step.sampled(), step.output()[0]


async def test_a_draw_takes_the_token_under_its_random_number(wordy, device):
    options = [
        *({}, {"temperature": 0.3}, {"top_k": 1}, {"top_k": 7}, {"top_p": 0.0}, {"top_p": 0.6}, {"min_p": 0.3}),
        {"temperature": 1.7, "top_k": 400, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.8},
    ]
    repeated = range(0, WORDS, 2)
    biases = [(token, True, 0.0) for token in repeated]
    draws = [SampleRequest(0, Sampling(**each), uniform, biases) for each in options for uniform in (0.37, 0.993)]
    picks, logits = await draw(device, wordy, draws)
    for each, pick in zip(draws, picks, strict=True):
        processors = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(each.sampling.repetition_penalty),
                transformers.TemperatureLogitsWarper(each.sampling.temperature),
                transformers.TopKLogitsWarper(each.sampling.top_k or WORDS),
                transformers.TopPLogitsWarper(each.sampling.top_p),
                transformers.MinPLogitsWarper(each.sampling.min_p),
            ]
        )
        odds = processors(torch.tensor([list(repeated)]), torch.tensor(logits[None])).double().softmax(-1)[0].numpy()
        assert odds[pick.token] > 0
        assert odds[: pick.token].sum() - 1e-5 <= each.uniform <= odds[: pick.token + 1].sum() + 1e-5
    assert max(pick.token for pick in picks) > 8192


async def test_cuts_are_exact_where_the_likeliest_tokens_share_a_lane(tmp_path, device, monkeypatch):
    monkeypatch.setattr(tiles, "_SAMPLED_LANES", 64)
    options = [*({"top_k": k} for k in (2, 90, 400)), *({"top_p": p} for p in (0.2, 0.7, 0.99))]
    draws = [SampleRequest(0, Sampling(**each), 0.5) for each in options]
    picks, logits = await draw(device, make_checkpoint(tmp_path, vocab_size=700, **SIZES), draws)
    odds, order = np.exp(log_softmax(logits.astype(float))), np.argsort(-logits)
    for each, pick in zip(draws, picks, strict=True):
        kept = np.sort(order[: each.sampling.top_k or np.searchsorted(odds[order].cumsum(), each.sampling.top_p) + 1])
        assert pick.token == kept[np.searchsorted(odds[kept].cumsum(), odds[kept].sum() / 2)]


async def test_masks_bans_and_biases_choose_and_leave_log_probabilities_alone(wordy, device):
    allowed, some = np.zeros(-(-WORDS // 32), np.uint32), (31, 128, 8487)
    allowed[[0, 4, 265]] = 1 << 31, 1, 1 << 7
    draws = [
        SampleRequest(0, Sampling(temperature=0.2), 0.5, [(9, False, 100.0)], alternatives=20),
        SampleRequest(0, GREEDY, given=3, alternatives=0),
        SampleRequest(0, GREEDY, biases=[(5, False, 100.0)], allowed=allowed),
        SampleRequest(0, GREEDY, biases=[(5, False, 100.0)], banned=[range(8300), range(8400, WORDS)]),
        SampleRequest(0, GREEDY, banned=[range(8, 4000)], bloc=8),
        SampleRequest(0, GREEDY, biases=[(5, False, 100.0)], bloc=8),
        *(SampleRequest(0, Sampling(50), uniform, allowed=allowed) for uniform in (0.0, 0.5, 0.9999999)),
    ]
    picks, logits = await draw(device, wordy, draws)
    best = [max(tokens, key=logits.item) for tokens in (some, range(8300, 8400), range(4000, WORDS))]
    assert [pick.token for pick in picks] == [9, 3, *best, 5, *some]
    expected = log_softmax(logits)
    assert [pick.logprob for pick in picks[:2]] == pytest.approx(expected[[9, 3]], abs=1e-4)
    assert picks[0].alternatives == [(t, pytest.approx(expected[t], abs=1e-4)) for t in np.argsort(-logits)[:20]]


async def test_logits_that_overflow_give_no_token(tmp_path, device):
    def inflate(tensors):
        for name in tensors:
            tensors[name] *= 1e13

    picks, logits = await draw(
        device, make_checkpoint(tmp_path, edit=inflate), [SampleRequest(0, GREEDY, alternatives=2)]
    )
    assert not np.isfinite(logits).all()
    assert picks[0].token == -1
