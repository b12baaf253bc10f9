"""Windows, norms of heads, partial RoPE and experts, in compiled programs."""

import contextlib
import ctypes
import mmap
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from substrate.backends.contract import SampleRequest, Span
from substrate.backends.cpu.device import CpuDevice
from substrate.compiler.build import best_instruction_set, usable_instruction_sets
from substrate.compiler.lower import Stack
from substrate.compiler.plan import packed_bytes
from substrate.core.errors import SetupError
from substrate.registry.blueprints.sources import Source
from tests.support.adapters import load_adapter, make_adapter
from tests.support.architectures import SETTINGS, SHORT_LENGTH, save_model, their_logits, their_model
from tests.support.families import TOLERANCE
from tests.support.programs import (
    GREEDY,
    load_program,
    logits_of,
    output_of,
    random_tokens,
    scored_span,
    typical_error,
    visible,
)

TOKENS = random_tokens(300)
BEST = best_instruction_set()
COVERING = {"gemma3_text": "bf16", "phi3": "bf16", "qwen3_moe": "int8"}  # the three programs that `make test` compiles
PAGES = 256


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {model_type: save_model(tmp_path_factory.mktemp(model_type), model_type) for model_type in SETTINGS}


async def logits(device, program, tokens, chunk=64, pages=range(PAGES), adapter=None):
    starts = range(0, len(tokens), chunk)
    spans = (scored_span(tokens[i : i + chunk], i, visible(program, pages, i)) for i in starts)
    spans = (replace(span, adapter=adapter, is_long=len(tokens) > SHORT_LENGTH) for span in spans)
    return np.vstack([await output_of(device, program, [span]) for span in spans])


@pytest.mark.parametrize(
    ("model_type", "weights", "instruction_set"),
    [
        pytest.param(*case, marks=() if case[1:] == (COVERING.get(case[0]), BEST) else pytest.mark.full)
        for case in [
            *((model_type, "int8", BEST) for model_type in SETTINGS),
            *((model_type, "bf16", each) for model_type in COVERING for each in usable_instruction_sets()),
            ("qwen3_moe", "int4", BEST),
        ]
    ],
)
async def test_a_program_gives_transformers_logits(saved, device, model_type, weights, instruction_set):
    program, theirs = load_program(saved[model_type], weights, instruction_set, PAGES), their_model(saved[model_type])
    for tokens in (TOKENS, TOKENS[:SHORT_LENGTH]):
        assert (
            typical_error(await logits(device, program, tokens, 61), their_logits(theirs, tokens)) < TOLERANCE[weights]
        )


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma3_text", {"hidden_size": 640, "head_dim": 256, "num_key_value_heads": 1, "query_pre_attn_scalar": 256}),
        ("phi3", {"hidden_size": 384, "num_key_value_heads": 4, "rope_parameters": None}),
        ("qwen2", {"hidden_size": 896, "num_attention_heads": 14}),
        ("qwen3_moe", {"head_dim": 128, "num_attention_heads": 16, "num_experts": 128, "num_experts_per_tok": 8}),
    ],
)
async def test_the_heads_and_experts_of_published_models(tmp_path, device, model_type, changes):
    program = load_program(save_model(tmp_path, model_type, **changes), "bf16", pages=PAGES)
    expected = their_logits(their_model(tmp_path), TOKENS)
    assert typical_error(await logits(device, program, TOKENS), expected) < TOLERANCE["bf16"]


@pytest.mark.parametrize("model_type", COVERING)
async def test_logits_are_the_same_bits_for_any_chunks_pages_and_threads(saved, device, model_type):
    program = load_program(saved[model_type], COVERING[model_type], pages=PAGES)
    expected = await logits(device, program, TOKENS)
    for chunk, threads in [(1, 1), (7, 3), (33, 2)]:
        with contextlib.closing(CpuDevice(threads)) as other:
            pages = np.random.default_rng(chunk).permutation(PAGES).tolist()
            np.testing.assert_array_equal(await logits(other, program, TOKENS, chunk, pages), expected)


@pytest.mark.parametrize("model_type", COVERING)
async def test_logits_are_the_same_bits_in_a_full_step_of_other_sequences(saved, device, model_type):
    """Some of seven experts then have more rows than a tile."""
    program = load_program(saved[model_type], COVERING[model_type], pages=PAGES)
    expected = await logits(device, program, TOKENS[:40])
    others = [Span(random_tokens(36, seed=i), 0, range(16 * i, 16 * i + 16), is_long=i % 2) for i in range(1, 7)]
    await output_of(device, program, others)  # a step with no draw routes nothing in its last layer
    spans = [*others[:3], scored_span(TOKENS[:40], 0, range(16)), *others[3:]]
    np.testing.assert_array_equal(await output_of(device, program, spans), expected)


def test_a_page_that_a_row_can_see_must_be_there(saved):
    program = load_program(saved["gemma3_text"], "bf16", pages=PAGES)
    pages = visible(program, range(12), 52)  # its window begins at 16
    assert pages[:6] == [-1, 1, -1, 3, 4, 5]
    program.prepare([Span([0], 52, pages)])
    for span in (Span([0], 51, pages), Span([0], 52, [-1, -1, *pages[2:]]), Span([0], 52, pages[:-1])):
        with pytest.raises(ValueError, match="out of range"):
            program.prepare([span])


async def test_a_token_reads_only_the_experts_that_it_chooses(tmp_path, device):
    """The others' weights are made unreadable, which a read would not survive."""

    def prefer_three(model):
        for layer in model.model.layers[::2]:
            layer.mlp.gate.weight.zero_()  # ties go to the first

    program = load_program(save_model(tmp_path, "qwen3_moe", prefer_three), pages=PAGES)
    expected, locked = await logits_of(device, program, TOKENS[:5]), 0
    for stack, offset in Source(str(tmp_path)).read().plans[0].weights.items():
        if isinstance(stack, Stack):
            start = program._weights.address + offset + 3 * packed_bytes(stack.matrix(0))
            start, end = start + -start % mmap.PAGESIZE, program._weights.address + offset + packed_bytes(stack)
            size = (end - start) // mmap.PAGESIZE * mmap.PAGESIZE
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), 0) == 0
            locked += size
    assert locked > 100_000
    np.testing.assert_array_equal(await logits_of(device, program, TOKENS[:5]), expected)


async def test_scores_that_are_not_finite_give_no_token(tmp_path, device):
    def overflow(model):
        layer = model.model.layers[0]
        for weight in (layer.post_attention_layernorm.weight, layer.mlp.experts.gate_up_proj):
            weight *= 1e13

    program = load_program(save_model(tmp_path, "qwen3_moe", overflow), pages=PAGES)
    await device.run(step := program.prepare([Span(TOKENS[:9], 0, [0], [SampleRequest(8, GREEDY)])]))
    assert step.sampled()[0].token == -1


async def test_gemmas_activations_may_be_far_beyond_float16(tmp_path, device):
    def amplify(model):
        for layer in model.model.layers:
            layer.post_feedforward_layernorm.weight *= 1e6
            layer.pre_feedforward_layernorm.weight *= 1e3
            layer.self_attn.k_proj.weight *= 1e6

    theirs = their_model(folder := save_model(tmp_path, "gemma3_text", amplify))
    assert theirs(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1].abs().max() > 10 * 65_504
    ours = await logits(device, load_program(folder, "bf16", pages=PAGES), TOKENS)
    assert typical_error(ours, their_logits(theirs, TOKENS)) < TOLERANCE["bf16"]


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("phi3", "all-linear"),
        ("qwen3_moe", ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("gemma3", ["q_proj", "k_proj", "v_proj", "up_proj", "lm_head"]),
    ],
)
@pytest.mark.filterwarnings("ignore:Model .*tie_word_embeddings")
async def test_an_adapter_gives_pefts_logits(saved, device, tmp_path, model_type, targets):
    base, weights, tokens = saved[model_type], COVERING.get(model_type, "bf16"), TOKENS[:50]
    plain = their_logits(model := their_model(base), tokens)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    program, adapter = load_program(base, weights, pages=PAGES), load_adapter(tmp_path, base, weights)
    ours, adapted = await logits(device, program, tokens, adapter=adapter), their_logits(model, tokens)
    assert typical_error(ours, adapted) < typical_error(plain, adapted) / (50 if weights == "bf16" else 5)


def test_an_adapter_for_experts_is_refused_by_name(saved, tmp_path):
    name, base = "base_model.model.model.layers.0.mlp.experts.2.up_proj.lora_A.weight", saved["qwen3_moe"]
    make_adapter(tmp_path, base, edit=lambda tensors: tensors.update({name: np.ones((4, 72), "f")}))
    with pytest.raises(SetupError, match=f"{name} is for an expert"):
        load_adapter(tmp_path, base)
