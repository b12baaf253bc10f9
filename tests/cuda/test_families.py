"""Recurrent layers, sinks, shared keys, wide heads and images on the GPU, against the graphs' NumPy evaluation."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from substrate.backends.contract import Recurrence, Span
from substrate.core.errors import SetupError
from substrate.graph.evaluate import Given
from tests.cuda.rounded import TOLERANCE, evaluation_of
from tests.support.families import FULL as WHOLE
from tests.support.families import IMAGE, PADDING, SEEING, SLIDING, TEXT, add_draft_head, save_family
from tests.support.programs import (
    chunks_of,
    load_on_the_gpu,
    output_of,
    random_tokens,
    relative_error,
    scored_span,
    typical_error,
)

FULL = pytest.mark.full
TOKENS = random_tokens(20)
LINEAR = "linear_attention"
SIGHTED = [family for family in SEEING if family != "qwen3_5"]  # it sees as the one with experts does


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


# The interpreter takes milliseconds for each row of each recurrent head.
FEW_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
# Rounding would give the odd row another expert, so here each row takes them all.
SHORT = {
    "qwen3_5": layers(LINEAR, LINEAR, WHOLE),
    "qwen3_5_moe": layers(LINEAR, WHOLE) | FEW_HEADS | {"num_experts": 3},
    "qwen3_vl": {},
    "gemma3": {"sliding_window": 5},
    "gemma4": layers(SLIDING, WHOLE) | {"sliding_window": 5},
    "gemma4_moe": layers(SLIDING, WHOLE) | {"sliding_window": 5, "num_experts": 3},
    "gemma4_small": layers(SLIDING, WHOLE, SLIDING, WHOLE) | {"sliding_window": 5, "num_kv_shared_layers": 2},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 4},
}
WIDE = layers(LINEAR) | FEW_HEADS | {"hidden_size": 2048}  # a narrower model keeps its last products in int8
ODD_HEADS = [
    {"linear_key_head_dim": 24, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 3},
    {"linear_key_head_dim": 256, "linear_value_head_dim": 96, "linear_conv_kernel_dim": 1},
    {"linear_key_head_dim": 256, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 6},
]


def short_family(folder, family, sees=False, **changes):
    return save_family(folder, family, sees, **SHORT[family] | changes)


def only(default, cases):
    return [pytest.param(*x, marks=() if x in default else FULL) for x in cases]


def free_pages(program):
    """In no order. Recurrent states take the last ones."""
    return np.random.default_rng(0).permutation(program.cache_pages).tolist()


async def check_in_company(device, folder, weights):
    """A prompt in two steps and then as a stream, beside another sequence."""
    program = load_on_the_gpu(folder, weights)
    pages, others = free_pages(program), random_tokens(3, seed=1)
    own, other = chunks_of(program, TOKENS[:19], 9, pages[:64]), chunks_of(program, others, 2, pages[64:])
    steps = [[own[0]], [other[0], own[1]], [own[2], other[1]]]
    actual = np.vstack([await output_of(device, program, spans) for spans in steps])
    own, other = (evaluation_of(program, folder)(Given(x)) for x in (TOKENS[:19], others))
    expected = np.vstack([own[:9], other[:2], own[9:], other[2:]])
    # A recurrent head's answer may be small before its norm, which then magnifies the rounding of its inputs.
    most = TOLERANCE[weights] * (3 if program.limits.state_pages and weights == "fp8" else 1.5)
    assert typical_error(actual, expected) < most
    assert relative_error(actual[-2:], expected[-2:]) < most


@pytest.mark.parametrize(
    ("family", "weights"),
    only(
        [("qwen3_5_moe", "bf16"), ("gpt_oss", "bf16")],
        [*((x, "bf16") for x in TEXT), ("qwen3_5_moe", "fp8"), ("gpt_oss", "fp8"), ("gemma4_moe", "int4")],
    ),
)
async def test_each_family_gives_the_reference_logits(tmp_path, device, family, weights):
    await check_in_company(device, short_family(tmp_path, family), weights)


@FULL
@pytest.mark.parametrize("sizes", ODD_HEADS)
async def test_recurrent_heads_of_any_size_give_the_reference_logits(tmp_path, device, sizes):
    await check_in_company(device, save_family(tmp_path, "qwen3_5", **layers(LINEAR) | FEW_HEADS | sizes), "bf16")


@FULL
async def test_heads_are_normed_within_the_row_that_fp8_rounds(tmp_path, device):
    await check_in_company(device, save_family(tmp_path, "qwen3_5", **WIDE), "fp8")


def test_heads_that_no_tile_can_hold_in_fp8_are_refused_by_name(tmp_path, gpu):
    with pytest.raises(SetupError, match="no RmsNorm for heads of 40"):
        load_on_the_gpu(save_family(tmp_path, "qwen3_5", **WIDE | ODD_HEADS[0]), "fp8")


@FULL
async def test_a_sink_counts_once_in_a_context_that_is_split(tmp_path, device):
    def deepen(model):
        model.model.layers[0].self_attn.sinks.add_(6)

    program = load_on_the_gpu(folder := short_family(tmp_path, "gpt_oss", edit=deepen, **layers(WHOLE)))
    await output_of(device, program, [Span(tokens := random_tokens(530), 0, range(40))])
    spans = [scored_span(tokens[start:end], start, range(40)) for start, end in [(520, 529), (529, 530)]]
    actual, expected = await output_of(device, program, spans), evaluation_of(program, folder)(Given(tokens))[520:]
    assert max(typical_error(actual, expected), relative_error(actual[-1], expected[-1])) < TOLERANCE["bf16"] / 2


async def test_a_state_has_the_same_bits_after_any_steps_drafts_and_snapshots(tmp_path, device):
    """All its steps are of one bucket, so their products round alike."""
    program = load_on_the_gpu(save_family(tmp_path, "qwen3_5", **layers(LINEAR) | FEW_HEADS))
    size = program.limits.state_pages
    first, second, snapshot = (range(n * size + 1, (n + 1) * size + 1) for n in range(3))

    def step(tokens, position, *recurrence):
        span = replace(scored_span(tokens, position, [0]), recurrence=Recurrence(*recurrence))
        return output_of(device, program, [span])

    whole = await step(TOKENS[:8], 0, (), 0, first, 8, snapshot, 5)
    assert np.array_equal(await step(TOKENS[5:8], 5, snapshot), whole[5:])
    drafted = await step([*TOKENS[:4], 7, 7], 0, (), 0, first, 2)  # two of its four draft tokens are right
    replayed = await step(TOKENS[4:5], 4, first, 2, second, 1)
    assert np.array_equal(np.vstack([drafted[:4], replayed, await step(TOKENS[5:8], 5, second)]), whole)


async def test_pages_that_held_a_state_can_be_read_as_keys_and_values(tmp_path, device):
    program = load_on_the_gpu(short_family(tmp_path, "qwen3_5_moe"))
    (span,) = chunks_of(program, TOKENS[:2], 2, range(program.cache_pages))
    await output_of(device, program, [span])
    halves = program._resident._buffers["cache"].view(torch.bfloat16)
    assert halves.count_nonzero() > 2 * 128 * 128
    assert halves.abs().max() < 100
    probe = scored_span([1], 15, span.recurrence.new_state)
    assert np.isfinite(await output_of(device, program, [probe])).all()


@FULL
async def test_a_draft_head_reads_the_rows_that_its_model_hands_back(tmp_path, device):
    folder = add_draft_head(short_family(tmp_path, "qwen3_5_moe"))
    model, head = (load_on_the_gpu(folder, index=index) for index in range(2))
    assert not model.can_repeat
    assert not head.can_repeat
    features = None
    for index, program in enumerate((model, head)):
        span = scored_span(TOKENS[index:][:5], 0, [0])
        await device.run(step := program.prepare([replace(span, requests=span.requests[-1:], features=features)]))
        logits, hidden = (evaluation_of(program, folder)(Given(span.tokens, features), output) for output in range(2))
        assert relative_error(step.output(), logits[-1:]) < TOLERANCE["bf16"]
        await output_of(device, program, [Span([1], 0, [1], features=None if features is None else features[:1])])
        features = step.hidden()  # which a later step has left alone
        assert relative_error(features, hidden) < TOLERANCE["bf16"]


def image_span(limits, rows, columns, seed):
    """Its patches come row by row, which the graph does not mind."""
    count = rows * columns
    pixels = np.random.default_rng(seed).integers(256, size=(count, limits.features[1]), dtype=np.uint8)
    if not limits.takes_any_size:
        return Span(range(count), features=pixels), Given(range(count), pixels)
    places, offsets = np.stack([np.arange(count), *np.divmod(np.arange(count), columns)], 1), np.zeros((count, 4), "i")
    offsets[:, :3] = places - places[:, :1]
    return Span([0] * count, features=pixels, coordinates=offsets), Given([0] * count, pixels, coordinates=places)


@pytest.mark.parametrize(
    ("family", "weights"), only([("gemma4_small", "bf16")], [("qwen3_vl", "int8"), *((x, "bf16") for x in SIGHTED)])
)
async def test_images_of_two_shapes_share_a_step_of_their_encoder(tmp_path, device, family, weights):
    program = load_on_the_gpu(folder := short_family(tmp_path, family, True), weights, index=1)
    shapes = {"gemma3": [(8, 8)] * 2, "gemma4": [(3, 6), (9, 3)]}.get(family.split("_")[0], [(2, 8), (6, 4)])
    spans, given = zip(*(image_span(program.limits, *shape, seed) for seed, shape in enumerate(shapes)), strict=True)
    expected = np.vstack(list(map(evaluation_of(program, folder), given)))
    assert max(map(relative_error, await output_of(device, program, spans), expected)) < TOLERANCE[weights]


@pytest.mark.parametrize("family", only([("gemma4",)], [(x,) for x in SIGHTED]))
async def test_a_decoder_reads_an_image_with_its_coordinates_and_its_mask(tmp_path, device, family):
    """Gemma's window is shorter than the image. The sequence beside it has none."""
    program = load_on_the_gpu(folder := short_family(tmp_path, family, True))
    tokens = [*TOKENS[:2], *[PADDING if "gemma4" in family else IMAGE] * 8, *TOKENS[2:5]]
    rows, row = np.random.default_rng(0).normal(size=(13, program.limits.features[1])).astype("f"), np.arange(13)
    offsets, pages = np.zeros((13, 4), "i"), free_pages(program)
    if "gemma" in family:
        offsets[2:10, 3] = range(7, -1, -1)
    else:
        offsets[2:10, :3], offsets[10:, :3] = np.array([[0, i // 4, i % 4] for i in range(8)]) - row[:8, None], -4
    prompt, stream = chunks_of(program, tokens, 12, pages[:64])
    steps = [
        [*chunks_of(program, tokens[:3], 3, pages[64:]), replace(prompt, features=rows[:12], coordinates=offsets[:12])],
        [replace(stream, coordinates=offsets[12:])],
    ]
    actual = np.vstack([await output_of(device, program, spans) for spans in steps])
    seeing = Given(tokens, rows, coordinates=offsets[:, :3] + row[:, None], seen=row + 1 + offsets[:, 3])
    expected = np.vstack(list(map(evaluation_of(program, folder), (Given(tokens[:3]), seeing))))
    assert typical_error(actual, expected) < TOLERANCE["bf16"] * 1.5
    assert relative_error(actual[-1], expected[-1]) < TOLERANCE["bf16"] * 1.5


def test_a_state_or_a_coordinate_out_of_range_is_refused(tmp_path, gpu):
    program = load_on_the_gpu(save_family(tmp_path, "qwen3_5", **layers(LINEAR) | FEW_HEADS))
    state, span = range(1, 1 + program.limits.state_pages), Span([0] * 9, 0, [0])
    recurrences = [
        Recurrence([128] * len(state)),
        Recurrence(new_state=[-1] * len(state), known_rows=9),
        Recurrence(snapshot=[128] * len(state)),
        Recurrence([*state, 9]),
        *(Recurrence(state, replayed) for replayed in (-1, 8)),
        *(Recurrence((), 0, state, known) for known in (1, 10)),
        *(Recurrence((), 0, state, 5, state, rows) for rows in (-1, 6)),
    ]
    offsets = [np.tile(np.int32(x), (9, 1)) for x in ([0, -1, 0, 0], [0, 0, 2040, 0], [0, 0, 0, 1], [0, 0, 0, -1])]
    offsets += [np.zeros((8, 4), np.int32), np.zeros((9, 4), np.float32)]
    program.prepare([replace(span, recurrence=Recurrence((), 0, state, 2), coordinates=np.zeros((9, 4), np.int32))])
    for wrong in (*({"recurrence": x} for x in recurrences), *({"coordinates": x} for x in offsets)):
        with pytest.raises(ValueError, match="out of range"):
            program.prepare([replace(span, **wrong)])
