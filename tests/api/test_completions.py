import json

import numpy as np
import pytest

from substrate.api.openai.replies import finite
from tests.support.checkpoints import BOS, RECITAL
from tests.support.programs import log_softmax, random_tokens, reference_logits


def complete(stock, prompt, model="reciter", **options):
    return stock.completions.create(model=model, prompt=prompt, temperature=0, **options)


@pytest.mark.parametrize("prompt", [">", [">"], [BOS, 62], [[BOS, 62]]])
def test_a_prompt_is_text_or_tokens(stock, prompt):
    assert complete(stock, prompt, max_tokens=50).choices[0].text == RECITAL
    assert "".join(chunk.choices[0].text for chunk in complete(stock, prompt, max_tokens=50, stream=True)) == RECITAL


def test_choices_are_numbered_prompt_by_prompt_and_each_prompt_counts_once(stock):
    answer = complete(stock, ["w", "E"], n=2, max_tokens=2)
    assert [(choice.index, choice.text) for choice in answer.choices] == [(0, "xE"), (1, "xE"), (2, "ND"), (3, "ND")]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 8)


def test_the_default_length_is_16(stock):
    assert complete(stock, ">").usage.completion_tokens == 16


def test_echo_repeats_the_prompt_with_offsets(stock):
    choice = complete(stock, "é>", echo=True, max_tokens=2, logprobs=0).choices[0]
    assert choice.text == "é>Hi"
    assert choice.logprobs.tokens == ["<s>", r"\xc3", r"\xa9", ">", "H", "i"]
    assert choice.logprobs.text_offset == [0, 0, 0, 1, 2, 3]
    spelled = complete(stock, "<eot>a>", echo=True, max_tokens=1, logprobs=0).choices[0]
    assert (spelled.text, spelled.logprobs.text_offset) == ("<eot>a>H", [0, 0, 5, 6, 7])


def test_echo_scores_every_prompt_token_even_when_the_prefix_is_cached(stock, tiny):
    tokens = random_tokens(200, seed=5)
    expected = log_softmax(reference_logits(tiny, tokens))[np.arange(199), tokens[1:]]
    for _ in range(2):
        answer = complete(stock, tokens, "tiny", echo=True, max_tokens=0, logprobs=2)
        first, *rest = answer.choices[0].logprobs.token_logprobs
        assert (first, answer.usage.completion_tokens) == (None, 0)
        np.testing.assert_allclose(rest, expected, atol=0.2)


def test_minus_infinity_becomes_valid_json():
    assert json.dumps(finite(float("-inf")), allow_nan=False) == "-9999.0"
