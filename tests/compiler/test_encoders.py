"""Compiled encoders, and the decoders that read them, against the graphs' NumPy evaluation."""

import numpy as np
import pytest

from substrate.backends.contract import SampleRequest, Span
from substrate.compiler.build import best_instruction_set
from tests.compiler.encoder_checks import CHECKS, check_bert
from tests.support.encoders import WINDOW_FRAMES, make_bert
from tests.support.programs import GREEDY, load_program

BEST = best_instruction_set()
# Each case compiles up to three programs. The kernels of a format are the same for every model.
QUICK = {("bert", "int4"), ("idefics", "bf16"), *((name, "int8") for name in CHECKS)}


@pytest.mark.parametrize(
    ("name", "weights", "instruction_set"),
    [
        pytest.param(name, weights, instruction_set, marks=() if (name, weights) in QUICK else pytest.mark.full)
        for name in CHECKS
        for weights, instruction_set in [("int8", BEST), ("int4", BEST), ("bf16", "portable")]
    ],
)
async def test_programs_give_the_reference_output(
    request, bert, whisper, idefics, policy, device, name, weights, instruction_set
):
    await CHECKS[name](device, request.getfixturevalue(name), weights, instruction_set)


@pytest.mark.parametrize(
    "variant",
    [
        {"pooling": "lasttoken", "model_class": "XLMRobertaModel", "hidden_act": "gelu_new", "type_vocab_size": 1},
        {"pooling": "max_tokens", "normalized": False, "hidden_size": 320},
        {"pooling": "mean_sqrt_len_tokens", "normalized": False},
        {"pooling": "weightedmean_tokens", "normalized": False},
        {"model_class": "BertForSequenceClassification"},
    ],
)
async def test_each_pooling_and_head_gives_the_reference_output(tmp_path, device, variant):
    await check_bert(device, make_bert(tmp_path, **variant), "bf16", BEST)


@pytest.mark.parametrize(
    "spans",
    [
        [Span([0] * 101)],
        [Span([0], 1)],
        [Span([264])],
        [Span([0] * 100)] * 6,
        [Span([0], requests=[SampleRequest(0, GREEDY)])],
    ],
)
def test_a_text_encoder_refuses_what_it_cannot_hold(bert, spans):
    with pytest.raises(ValueError, match="out of range"):
        load_program(bert).prepare(spans)


def test_media_that_are_missing_or_misshapen_are_refused(whisper):
    decoder, encoder = (load_program(whisper, index=index) for index in (0, 1))
    tokens, frames, memory = [0] * WINDOW_FRAMES, np.zeros((WINDOW_FRAMES, 13), np.float32), encoder.new_cross_kv()
    encoder.prepare([Span(tokens, features=frames, cross_kv=memory)])
    for program, span in [
        (encoder, Span(tokens, cross_kv=memory)),
        (encoder, Span(tokens, features=frames)),
        (encoder, Span(tokens, features=frames[1:], cross_kv=memory)),
        (encoder, Span(tokens, features=frames[::-1], cross_kv=memory)),
        (encoder, Span(tokens, features=frames.astype(np.float16), cross_kv=memory)),
        (encoder, Span(tokens[1:], features=frames[1:], cross_kv=memory)),
        (decoder, Span([0], 0, [0])),
    ]:
        with pytest.raises(ValueError, match="out of range"):
            program.prepare([span])
