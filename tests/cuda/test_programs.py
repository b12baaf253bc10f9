"""Programs for the GPU against the graphs' NumPy evaluation."""

import collections
from dataclasses import replace

import numpy as np
import pytest
import torch

from substrate.backends.contract import SampleRequest, Span, TokenFeed
from substrate.backends.cuda import resident
from substrate.compiler.cuda.formats import code_of, row_bytes
from substrate.compiler.lower import Matrix
from substrate.core.generation import Sampling
from substrate.graph.evaluate import Given, evaluate
from substrate.models.checkpoint import Checkpoint
from substrate.models.lora import Lora
from substrate.registry.blueprints.sources import Source
from tests.compiler.encoder_checks import CHECKS, check_policy
from tests.cuda.rounded import TOLERANCE, evaluation_of, matrices_in
from tests.support.adapters import load_adapter, make_adapter
from tests.support.architectures import SETTINGS, SHORT_LENGTH, save_model
from tests.support.checkpoints import ODD_SHAPES, make_checkpoint
from tests.support.encoders import make_bert
from tests.support.policies import make_recorded
from tests.support.programs import (
    GREEDY,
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
FULL = pytest.mark.full
# Wide enough that products are split and have rivals, and with a context that attention splits.
WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
WIDE |= {"num_hidden_layers": 1, "head_dim": 128}
# The rows of a step, and how many candidates its bucket has. The interpreter is too slow for many rows.
CANDIDATES = {2: 3, 12: 3} | ({20: 3, 40: 3, 100: 4, 200: 3, 600: 2} if torch.cuda.is_available() else {})
TILINGS = [(x, rows, rival) for x in TOLERANCE for rows, count in CANDIDATES.items() for rival in range(count)]


def reference_for(program, folder):
    """What gives the logits of some tokens."""
    evaluation = evaluation_of(program, folder)
    return lambda tokens: evaluation(Given(tokens))


async def check_alone_and_batched(device, folder, weights):
    """A prompt in two wide steps, a few rows alone, and its last row among other sequences."""
    program, pages = load_on_the_gpu(folder, weights, 64), np.random.default_rng(0).permutation(64).tolist()

    def span(start, end):
        return replace(scored_span(TOKENS[start:end], start, visible(program, pages[:32], start)), is_long=True)

    others = [scored_span(random_tokens(n, n), 0, pages[32 + 8 * i :][:8]) for i, n in enumerate((2, 5))]
    steps = [[span(0, 61)], [others[0], span(61, 80)], [span(80, 83)], [others[0], span(83, 84), others[1]]]
    actual = np.vstack([await output_of(device, program, spans) for spans in steps])
    own, few, more = map(reference_for(program, folder), (TOKENS, *(x.tokens for x in others)))
    expected = np.vstack([own[:61], few, own[61:83], few, own[83:], more])
    assert typical_error(actual, expected) < TOLERANCE[weights] * 1.5
    assert relative_error(actual[-11:], expected[-11:]) < TOLERANCE[weights] * 1.5
    assert relative_error(actual[-6], expected[-6]) < TOLERANCE[weights] * 3  # the one stream


@pytest.mark.parametrize("weights", TOLERANCE)
def test_rounding_leaves_no_more_error_than_its_format_must(tiny, gpu, weights):
    read, most = tensors_of(Source(str(tiny)).read()).read, {"bf16": 0.002, "int8": 0.008, "fp8": 0.03, "int4": 0.09}
    errors = collections.defaultdict(float)
    for matrix, values in matrices_in(load_on_the_gpu(tiny, weights)).items():
        errors[code_of(matrix)] = max(errors[code_of(matrix)], relative_error(values, read(matrix.weight)))
    assert weights in errors
    assert all(error < most[code] for code, error in errors.items()), errors


@pytest.mark.parametrize(
    ("weights", "rows", "rival"),
    [pytest.param(*x, marks=() if x[::2] == ("int4", 0) else FULL) for x in TILINGS],
)
async def test_every_tiling_gives_the_reference_logits(tmp_path, device, monkeypatch, weights, rows, rival):
    def choose(gpu, script, *_):
        assert all(script.rivals.values())
        return {
            bucket: {own: [own, *others][rival % (1 + len(others))] for own, others in rivals.items()}
            for bucket, rivals in script.rivals.items()
        }

    monkeypatch.setattr(resident, "tune", choose)
    program = load_on_the_gpu(folder := make_checkpoint(tmp_path, **WIDE), weights)
    tokens, scored = random_tokens(rows), range(rows - 1, -1, -1 - rows // 16)[::-1]
    span = Span(tokens, 0, range(128), [SampleRequest(row, GREEDY) for row in scored])
    expected = reference_for(program, folder)(tokens)[scored]
    assert relative_error(await output_of(device, program, [span]), expected) < TOLERANCE[weights]


@pytest.mark.parametrize("window", [pytest.param(None, id="whole"), pytest.param(530, marks=FULL)])
async def test_a_long_context_is_split_for_streams_and_prompts_alike(tmp_path, device, window):
    folder = save_model(tmp_path, "mistral", num_hidden_layers=2, sliding_window=window, max_position_embeddings=1024)
    program, tokens = load_on_the_gpu(folder), random_tokens(620)
    await output_of(device, program, [Span(tokens, 0, range(40))])
    ends = [(619, 620), (3, 4), (590, 600), (300, 301), (270, 273), (515, 516)]  # they write what is there already
    spans = [scored_span(tokens[start:end], start, visible(program, range(40), start)) for start, end in ends]
    expected = reference_for(program, folder)(tokens)[[row for start, end in ends for row in range(start, end)]]
    for _ in range(2):  # the tickets are left as they were found
        assert max(map(relative_error, await output_of(device, program, spans), expected)) < 2 * TOLERANCE["bf16"]


async def test_a_sequence_that_overflows_spoils_no_other_in_its_tile(bert, device):
    program, spans = load_on_the_gpu(bert), [Span([7, 8, 9]), Span([5, 200, 6]), Span([1, 2])]
    sound = await output_of(device, program, spans)
    (table,) = (x for x in program.plan.weights if isinstance(x, Matrix) and "word_embeddings" in x.weight.name)
    program._resident._weights[program.plan.weights[table] + 200 * row_bytes(table) :][:2] = 255  # NaN
    spoilt = await output_of(device, program, spans)
    assert np.isnan(spoilt[1]).all()
    assert np.array_equal(spoilt[::2], sound[::2])


async def test_repeats_sample_what_single_steps_do(tiny, device):
    program, uniforms = load_on_the_gpu(tiny), np.random.default_rng(0).random((2, 9)).tolist()

    def spans(tokens, position):
        requests = ([SampleRequest(0, Sampling(), own[position - 12])] for own in uniforms)
        return [
            Span([x], position, [2 * i, 2 * i + 1], y) for i, (x, y) in enumerate(zip(tokens, requests, strict=True))
        ]

    async def repeated(spans, **first):
        feeds = [TokenFeed(uniforms[0][1:6], **first), TokenFeed(uniforms[1][1:])]
        await device.run(step := program.prepare_repeated(spans, feeds))
        return [[each.token for each in step.sampled(index)] for index in range(step.steps)]

    singly = [[1, 2]]
    for position in range(12, 18):
        await device.run(step := program.prepare(spans(singly[-1], position)))
        singly.append([each.token for each in step.sampled()])
    first, own = spans([1, 2], 12), [tokens[0] for tokens in singly]
    assert await repeated(first) == singly[1:]
    assert await repeated(first, ends=[own[2]]) == singly[1:3]
    assert await repeated(first, history=[*own[1:3], 0, 1], match=2) == singly[1:3]
    assert await repeated([replace(first[0], pages=[0]), first[1]]) == singly[1:5]


@pytest.mark.parametrize("weights", TOLERANCE)
async def test_each_format_gives_the_reference_logits(tiny, device, weights):
    await check_alone_and_batched(device, tiny, weights)


@pytest.mark.parametrize(
    "model_type", [pytest.param(x, marks=() if x in ("gemma3_text", "phi3", "qwen3_moe") else FULL) for x in SETTINGS]
)
async def test_each_architecture_gives_the_reference_logits(tmp_path, device, model_type):
    await check_alone_and_batched(device, save_model(tmp_path, model_type), "bf16")


@FULL
@pytest.mark.parametrize("weights", ["int8", *(pytest.param(x, marks=FULL) for x in ("int4", "fp8"))])
@pytest.mark.parametrize("shape", ODD_SHAPES)
async def test_odd_shapes_give_the_reference_logits(tmp_path, device, shape, weights):
    await check_alone_and_batched(device, make_checkpoint(tmp_path, **ODD_SHAPES[shape]), weights)


@pytest.mark.parametrize("weights", ["int8", *(pytest.param(x, marks=FULL) for x in ("int4", "fp8"))])
async def test_an_expert_may_have_more_rows_than_a_tile(tmp_path, device, weights):
    def prefer_three(model):
        model.model.layers[0].mlp.gate.weight.zero_()  # ties go to the first

    folder = save_model(tmp_path, "qwen3_moe", prefer_three, num_hidden_layers=2)
    span = replace(scored_span(TOKENS, 0, range(8)), requests=scored_span(TOKENS, 0, ()).requests[-20:])
    actual = await output_of(device, program := load_on_the_gpu(folder, weights), [span])
    assert typical_error(actual, reference_for(program, folder)(TOKENS)[-20:]) < TOLERANCE[weights]


@pytest.mark.parametrize("name", [pytest.param(name, marks=FULL if name == "bert" else ()) for name in CHECKS])
async def test_encoders_give_the_reference_output(request, bert, whisper, idefics, policy, device, name):
    await CHECKS[name](device, request.getfixturevalue(name), "bf16", "cuda")


@FULL
async def test_the_actions_of_pi05_all_see_each_other(device, tmp_path):
    await check_policy(device, make_recorded(tmp_path, "pi05"), "bf16", "cuda", mark=0)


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
