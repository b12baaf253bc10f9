"""Recurrent states, sinks, shared keys and wide heads, in compiled programs."""

import contextlib
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from substrate.backends.contract import Recurrence
from substrate.backends.cpu.device import CpuDevice
from substrate.compiler.build import best_instruction_set, usable_instruction_sets
from tests.support.adapters import load_adapter
from tests.support.architectures import their_logits
from tests.support.families import TEXT, TOLERANCE, save_family, seeded_family, their_family
from tests.support.programs import (
    chunks_of,
    load_program,
    logits_of,
    output_of,
    random_tokens,
    scored_span,
    typical_error,
)

TOKENS, PAGES, BEST = random_tokens(200), 512, best_instruction_set()
ALL_EXPERTS = {"qwen3_5_moe": {"num_experts_per_tok": 8}, "gemma4_moe": {"top_k_experts": 8}}
COVERING = "qwen3_5", "gpt_oss"  # `make test` has Gemma 4 among the models that see


def cases(quick, others):
    return [*quick, *(pytest.param(*case, marks=pytest.mark.full) for case in others if case not in quick)]


@pytest.mark.parametrize(
    ("family", "weights", "instruction_set"),
    cases(
        [(family, "bf16", BEST) for family in COVERING],
        [
            *((family, weights, BEST) for family in TEXT for weights in ("bf16", "int8")),
            *((family, "bf16", each) for family in COVERING for each in usable_instruction_sets() if each != BEST),
            ("qwen3_5", "int4", BEST),
        ],
    ),
)
async def test_a_program_gives_transformers_logits_in_any_chunks(tmp_path, device, family, weights, instruction_set):
    folder = seeded_family(family)
    if weights != "bf16" and family in ALL_EXPERTS:  # or rounding gives many rows another of so few
        folder = save_family(tmp_path, family, **ALL_EXPERTS[family])
    program = load_program(folder, weights, instruction_set, PAGES)
    logits = await logits_of(device, program, TOKENS, 61)
    assert typical_error(logits, their_logits(their_family(folder), TOKENS)) < TOLERANCE[weights]
    for chunk, threads in [(1, 1), (7, 2), (64, 3)]:
        with contextlib.closing(CpuDevice(threads)) as other:
            pages = np.random.default_rng(chunk).permutation(PAGES).tolist()
            np.testing.assert_array_equal(await logits_of(other, program, TOKENS, chunk, pages), logits)


@pytest.mark.full
async def test_a_delta_net_whose_sizes_no_vector_divides(tmp_path, device):
    sizes = {"linear_key_head_dim": 22, "linear_value_head_dim": 70, "linear_num_key_heads": 1, "head_dim": 24}
    folder = save_family(tmp_path, "qwen3_5", linear_num_value_heads=3, linear_conv_kernel_dim=2, **sizes)
    logits = await logits_of(device, load_program(folder, "bf16", pages=PAGES), TOKENS, 19)
    assert typical_error(logits, their_logits(their_family(folder), TOKENS)) < TOLERANCE["bf16"]


async def test_a_step_can_be_made_again_and_only_the_right_draft_tokens_count(device):
    program = load_program(seeded_family("qwen3_5"), "bf16", pages=PAGES)
    expected, size = await logits_of(device, program, TOKENS[:60]), program.limits.state_pages
    first, second, snapshot = (range(100 * n, 100 * n + size) for n in (1, 2, 3))

    async def run(tokens, position, *recurrence):
        span = replace(scored_span(tokens, position, range(8)), recurrence=Recurrence(*recurrence))
        return await output_of(device, program, [span])

    await run(TOKENS[:40], 0, (), 0, first, 40, snapshot, 32)
    await run([7] * 9, 40, first, 0, second, 9)  # as if dropped
    drafted = await run([*TOKENS[40:44], 7, 7], 40, first, 0, second, 1)
    np.testing.assert_array_equal(drafted[:4], expected[40:44])
    np.testing.assert_array_equal(await run(TOKENS[44:60], 44, second, 3, first, 16), expected[44:])
    np.testing.assert_array_equal(await run(TOKENS[32:60], 32, snapshot, 0, first, 28), expected[32:])


@pytest.mark.parametrize(
    "changes",
    [
        {"new_state": range(PAGES, PAGES + 12)},
        {"new_state": range(3)},
        {"known_rows": 41},
        {"known_rows": 2},  # which leaves more draft tokens than a state has room for
        {"replayed": 99},
        {"replayed": -1},
        {"snapshot": range(12), "snapshot_rows": 41},
    ],
)
def test_a_state_that_is_out_of_range_is_refused(changes):
    program = load_program(seeded_family("qwen3_5"), "bf16", pages=PAGES)
    program.prepare([span := chunks_of(program, TOKENS, 40, range(PAGES))[1]])
    with pytest.raises(ValueError, match="out of range"):
        program.prepare([replace(span, recurrence=replace(span.recurrence, **changes))])


@pytest.mark.parametrize(
    ("family", "targets"),
    cases(
        [("qwen3_5", "all-linear")],
        [("gemma4_small", "all-linear"), ("gemma4", "all-linear"), ("gpt_oss", ["q_proj", "v_proj", "o_proj"])],
    ),
)
async def test_an_adapter_gives_pefts_logits(device, tmp_path, family, targets):
    base, tokens = seeded_family(family), TOKENS[:50]
    plain = their_logits(model := their_family(base), tokens)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    program, adapter = load_program(base, "bf16", pages=PAGES), load_adapter(tmp_path, base, "bf16")
    ours, adapted = await logits_of(device, program, tokens, adapter=adapter), their_logits(model, tokens)
    assert typical_error(ours, adapted) < typical_error(plain, adapted) / 30
