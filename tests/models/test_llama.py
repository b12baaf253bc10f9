"""The graph's NumPy evaluation against transformers, on checkpoints that transformers itself saved."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.support.programs import random_tokens, reference_logits

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {"num_key_value_heads": 4},
    "grouped and tied": {"tie_word_embeddings": True},
    "biases and own head size": {"attention_bias": True, "mlp_bias": True, "head_dim": 20},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}},
    "llama3": {"rope_parameters": {"rope_type": "llama3", **LLAMA3}},
    "yarn": {"rope_parameters": YARN},
    "yarn, tuned": {"rope_parameters": YARN | {"beta_fast": 8, "truncate": False, "mscale": 2, "mscale_all_dim": 1}},
}


def save(folder, dtype=torch.float32, shard_size="1GB", **changes):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 80, "max_position_embeddings": 256}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | heads | changes))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)


def assert_agrees(folder):
    tokens = random_tokens(150)
    with torch.no_grad():
        model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    np.testing.assert_allclose(reference_logits(folder, tokens), expected, atol=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_graph_gives_transformers_logits(tmp_path, variant):
    save(tmp_path, **VARIANTS[variant])
    assert_agrees(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_checkpoints_of_narrow_floats_are_read(tmp_path, dtype):
    save(tmp_path, dtype, shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_agrees(tmp_path)


def test_the_older_spelling_of_rope_scaling_is_honoured(tmp_path):
    save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 777, "rope_scaling": {"type": "llama3", **LLAMA3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_agrees(tmp_path)
