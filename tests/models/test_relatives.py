"""The graphs of Llama's relatives against transformers, on checkpoints that transformers itself saved."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from substrate.compiler.emit import emit
from substrate.compiler.plan import plan_program
from substrate.core.errors import SetupError
from substrate.models.architectures import build_network
from substrate.models.checkpoint import Checkpoint
from tests.support.architectures import (
    FACTORS,
    FULL,
    SETTINGS,
    SHORT_LENGTH,
    SIZES,
    SLIDING,
    WINDOW,
    rewrite_config,
    save_model,
    their_logits,
    their_model,
)
from tests.support.programs import random_tokens, reference_logits

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
OLD_GEMMA = {"sliding_window_pattern": 2, "rope_theta": 7000, "rope_local_base_freq": 90}


def assert_agrees(folder, length=170):
    tokens = random_tokens(length)
    np.testing.assert_allclose(reference_logits(folder, tokens), their_logits(their_model(folder), tokens), atol=3e-4)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *((model_type, {}) for model_type in SETTINGS),
        ("qwen2", WINDOW | {"max_window_layers": 1}),
        ("qwen3", WINDOW | {"layer_types": [SLIDING, FULL, FULL], "attention_bias": True, "rope_parameters": YARN}),
        ("mistral", {"sliding_window": None, "head_dim": None}),
        ("gemma3_text", {"tie_word_embeddings": False, "attention_bias": True}),
        ("gemma3", {"tie_word_embeddings": False}),
        ("gemma3", {"tie_word_embeddings": False, "original_format": False}),
        ("phi3", {"rope_parameters": None, "sliding_window": None, "num_key_value_heads": 4}),
        ("qwen3_moe", WINDOW | {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"original_format": False}),
    ],
)
def test_graph_gives_transformers_logits(tmp_path, model_type, changes):
    assert_agrees(save_model(tmp_path, model_type, **changes))


@pytest.mark.parametrize("length", [SHORT_LENGTH, SHORT_LENGTH + 1])
def test_longrope_changes_its_factors_where_transformers_does(tmp_path, length):
    assert_agrees(save_model(tmp_path, "phi3"), length)


@pytest.mark.parametrize(
    ("model_type", "without", "changes"),
    [
        ("qwen2", ["layer_types"], {"rope_theta": 1e6, "sliding_window": 21, "max_window_layers": 1}),
        ("qwen2", ["layer_types"], WINDOW | {"max_window_layers": 2, "attention_bias": True}),
        ("qwen3", ["layer_types"], {"rope_theta": 1e6, "rope_scaling": YARN}),
        ("mistral", ["sliding_window"], {"rope_theta": 1e6}),
        ("mistral", [], {"layer_types": [FULL, SLIDING, SLIDING]}),
        ("gemma3_text", ["layer_types"], OLD_GEMMA | {"rope_scaling": None}),
        ("gemma3", ["layer_types"], OLD_GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma3", ["layer_types", "query_pre_attn_scalar", "num_key_value_heads", "tie_word_embeddings"], {}),
        ("phi3", [], {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope", **FACTORS}}),
        ("phi3", [], {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "su", **FACTORS}, "rope_theta": 900}),
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 7, "rope_theta": 1e6, "sliding_window": 21}),
    ],
)
def test_the_spellings_of_published_configs_are_honoured(tmp_path, model_type, without, changes):
    save_model(tmp_path, model_type, num_key_value_heads=4)
    rewrite_config(tmp_path, ["rope_parameters", *without], **changes)
    assert_agrees(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("qwen2", {"layer_types": [FULL, FULL, "linear_attention"]}, "linear_attention"),
        ("qwen2", {"layer_types": [FULL]}, "layer_types has 1 entries for 3 layers"),
        ("qwen3", {"layer_types": [SLIDING] * 3}, "no sliding_window is in use"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mistral", {"per_layer_config": {"0": {"sliding_window": 4}}}, "per_layer_config"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {FULL: {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "text_config.final_logit_softcapping"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", **FACTORS}}, "long_factor of 8 numbers"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "would turn 3 of a head's 16"),
        ("phi3", {"num_key_value_heads": 1}, r"qkv_proj.weight has shape \(128, 64\); config.json implies \(96, 64\)"),
        ("qwen3_moe", {"num_experts_per_tok": 8}, "cannot choose 8 of 7 experts"),
        ("qwen3_moe", {"num_local_experts": 10**6}, "num_local_experts"),
        ("qwen3_moe", {"num_local_experts": 6}, r"gate.weight has shape \(7, 72\)"),
        ("qwen3_moe", {"mlp_only_layers": []}, "layers.1.mlp.gate.weight is missing"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, model_type, changes, words):
    rewrite_config(save_model(tmp_path, model_type), **changes)
    with pytest.raises(SetupError, match=words):
        reference_logits(tmp_path, [0])


def store_head(folder, change=0, alone=False):
    """Writes out the head of a tied checkpoint."""
    tensors = load_file(folder / "model.safetensors")
    (name,) = (name for name in tensors if name.endswith("embed_tokens.weight"))
    head = (tensors.pop(name) if alone else tensors[name]).copy()
    head[-1, -1] += change
    tensors[name.replace("model.embed_tokens", "lm_head")] = head
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("alone", [False, True])
def test_a_tied_head_may_be_stored_beside_the_embeddings_or_in_their_place(tmp_path, alone):
    store_head(save_model(tmp_path, "qwen3"), alone=alone)
    assert_agrees(tmp_path, 8)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3"])
def test_a_tied_head_that_differs_from_the_embeddings_is_refused(tmp_path, model_type):
    store_head(save_model(tmp_path, model_type), change=1)
    with pytest.raises(SetupError, match="but they differ; set tie_word_embeddings to false"):
        reference_logits(tmp_path, [0])


def plan_of(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return plan_program(build_network(Checkpoint.open(str(folder))).graph, 8)


def test_an_embedding_model_is_not_taken_for_one_that_writes(tmp_path):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    with pytest.raises(SetupError, match="it embeds or ranks texts"):
        plan_of(tmp_path, model_type="qwen3", architectures=["Qwen3ForCausalLM"], **SIZES)


@pytest.mark.parametrize(("stated", "context"), [(640, 2048), (4096, 4096)])
def test_yarn_lengthens_the_context_that_a_config_states(tmp_path, stated, context):
    sizes = SIZES | {"max_position_embeddings": stated}
    assert plan_of(tmp_path, model_type="qwen3", rope_scaling=YARN, **sizes).limits.context == context


def test_more_layers_and_experts_add_no_code(tmp_path):
    """The sizes are Qwen3-30B-A3B's."""
    sizes = {"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32}
    few, many = (
        emit(plan_of(tmp_path, model_type="qwen3_moe", head_dim=128, **sizes, **counts), "avx2")
        for counts in ({"num_hidden_layers": 4, "num_experts": 8}, {"num_hidden_layers": 48, "num_experts": 128})
    )
    assert many.count("static void") == few.count("static void")
    assert len(many) < 150_000


@pytest.mark.parametrize(("layers", "in_a_table", "sliding_tables"), [(18, 3, 5), (26, 4, 6), (34, 5, 6), (62, 10, 6)])
def test_gemmas_layers_with_a_window_have_pages_of_their_own(tmp_path, layers, in_a_table, sliding_tables):
    plan = plan_of(tmp_path, model_type="gemma3_text", num_hidden_layers=layers, sliding_window=1024)
    assert sorted(plan.limits.windows) == [0] + [1024] * sliding_tables
    assert plan.page_bytes == in_a_table * 16 * 4 * (256 * (2 + 1) + 2 * 4)  # its keys have a norm


def test_a_window_as_long_as_the_context_is_none(tmp_path):
    assert plan_of(tmp_path, model_type="gemma3_text", sliding_window=262_144).limits.windows == (0,)
