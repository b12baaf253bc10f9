"""Programs for the GPU against the graphs' NumPy evaluation."""

from dataclasses import replace

import numpy as np
import pytest

from substrate.backends.contract import Span
from substrate.graph.evaluate import Given, evaluate
from substrate.models.checkpoint import Checkpoint
from substrate.models.lora import Lora
from substrate.registry.blueprints.sources import Source
from tests.compiler.encoder_checks import CHECKS
from tests.support.adapters import load_adapter, make_adapter
from tests.support.architectures import SETTINGS, SHORT_LENGTH, save_model
from tests.support.checkpoints import ODD_SHAPES, make_checkpoint
from tests.support.encoders import make_bert
from tests.support.programs import (
    OUT_OF_RANGE,
    load_on_the_gpu,
    output_of,
    random_tokens,
    reference,
    reference_logits,
    relative_error,
    scored_span,
    tensors_of,
    typical_error,
    visible,
)

TOKENS = random_tokens(SHORT_LENGTH + 4)
TOLERANCE = {"bf16": 0.02, "int8": 0.05, "int4": 0.35}
FULL = pytest.mark.full


async def check_alone_and_batched(device, folder, weights):
    """A prompt in two wide steps, a few rows alone, and its last row among other sequences."""
    program, pages = load_on_the_gpu(folder, weights, 64), np.random.default_rng(0).permutation(64).tolist()

    def span(start, end):
        return replace(scored_span(TOKENS[start:end], start, visible(program, pages[:32], start)), is_long=True)

    others = [scored_span(random_tokens(n, n), 0, pages[32 + 8 * i :][:8]) for i, n in enumerate((2, 5))]
    steps = [[span(0, 61)], [others[0], span(61, 80)], [span(80, 83)], [others[0], span(83, 84), others[1]]]
    actual = np.vstack([await output_of(device, program, spans) for spans in steps])
    own, few, more = (reference_logits(folder, tokens) for tokens in (TOKENS, *(x.tokens for x in others)))
    expected = np.vstack([own[:61], few, own[61:83], few, own[83:], more])
    assert typical_error(actual, expected) < TOLERANCE[weights] * 1.5
    assert relative_error(actual[-11:], expected[-11:]) < TOLERANCE[weights] * 1.5


@pytest.mark.parametrize("weights", TOLERANCE)
async def test_each_format_gives_the_reference_logits(tiny, device, weights):
    await check_alone_and_batched(device, tiny, weights)


@pytest.mark.parametrize(
    "model_type", [pytest.param(x, marks=() if x in ("gemma3_text", "phi3", "qwen3_moe") else FULL) for x in SETTINGS]
)
async def test_each_architecture_gives_the_reference_logits(tmp_path, device, model_type):
    await check_alone_and_batched(device, save_model(tmp_path, model_type), "bf16")


@FULL
@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("shape", ODD_SHAPES)
async def test_odd_shapes_give_the_reference_logits(tmp_path, device, shape, weights):
    await check_alone_and_batched(device, make_checkpoint(tmp_path, **ODD_SHAPES[shape]), weights)


async def test_an_expert_may_have_more_rows_than_a_tile(tmp_path, device):
    def prefer_three(model):
        model.model.layers[0].mlp.gate.weight.zero_()  # ties go to the first

    folder = save_model(tmp_path, "qwen3_moe", prefer_three, num_hidden_layers=2)
    span = replace(scored_span(TOKENS, 0, range(8)), requests=scored_span(TOKENS, 0, ()).requests[-20:])
    actual = await output_of(device, load_on_the_gpu(folder, "int8"), [span])
    assert typical_error(actual, reference_logits(folder, TOKENS)[-20:]) < TOLERANCE["int8"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=FULL if name == "bert" else ()) for name in CHECKS])
async def test_encoders_give_the_reference_output(request, bert, whisper, idefics, policy, device, name):
    await CHECKS[name](device, request.getfixturevalue(name), "bf16", "cuda")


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
    folder, spans = make_bert(tmp_path, **variant), [Span(random_tokens(n, n), second_segment=3) for n in (5, 1, 19)]
    expected = np.vstack([reference(folder, Given(span.tokens, None, 3)) for span in spans])
    assert relative_error(await output_of(device, load_on_the_gpu(folder), spans), expected) < TOLERANCE["bf16"]


@pytest.mark.parametrize("rows", [3, 9])
async def test_each_row_of_a_step_takes_its_own_adapter(tiny, tmp_path, device, rows):
    blueprint, tokens = Source(str(tiny)).read(), TOKENS[:rows]
    folders = [make_adapter(tmp_path / str(rank), tiny, rank, rank) for rank in (4, 20)]
    first, second = (load_adapter(folder, tiny, "bf16", capability=90) for folder in folders)

    def merged(folder):
        layers = [site.weight for sites in blueprint.sites.values() for site in sites]
        lora, read = Lora(Checkpoint.open(str(folder)), layers, lambda *_: None), tensors_of(blueprint).read

        def read_merged(weight):
            return read(weight) + (np.matmul(*lora.read(weight)[::-1]) if weight in lora.modules else 0)

        return evaluate(blueprint.network.graph, read_merged, Given(tokens))

    spans = [replace(scored_span(tokens, 0, [i]), adapter=x) for i, x in enumerate([first, None, second, first])]
    actual = np.split(await output_of(device, load_on_the_gpu(tiny), spans), 4)
    expected = [merged(folders[0]), reference_logits(tiny, tokens), merged(folders[1]), merged(folders[0])]
    assert relative_error(expected[1], expected[0]) > 0.5
    assert max(map(relative_error, actual, expected)) < 2 * TOLERANCE["bf16"]


def test_any_index_out_of_range_is_refused(tiny, gpu):
    program = load_on_the_gpu(tiny)
    for spans in OUT_OF_RANGE:
        with pytest.raises(ValueError, match="out of range"):
            program.prepare(spans)
