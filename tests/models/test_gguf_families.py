"""Qwen3.5, Gemma 4, gpt-oss and Qwen3-VL, from their quantised checkpoints and from llama.cpp's conversions."""

import dataclasses

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from substrate.core.errors import SetupError
from substrate.models.gguf import checkpoint
from substrate.models.gguf.header import read_header
from substrate.registry.blueprints.sources import Source
from tests.support.architectures import their_logits
from tests.support.converted_families import requantize, save_converted_families, their_float_model
from tests.support.families import save_family, their_family
from tests.support.programs import random_tokens, reference_logits, relative_error, tensors_of
from tests.support.quantized import fp8_blocks

TOKENS = random_tokens(170)  # past every window


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_converted_families(tmp_path_factory.mktemp("families"))


@pytest.fixture
def edited(folders, tmp_path, monkeypatch):
    """A conversion whose header reads otherwise. A key or a tensor's shape that is None is left out."""

    def edited(family, keys=None, shapes=None):
        header = read_header([original := folders[family] / "model.gguf"])
        metadata = {key: value for key, value in (header.metadata | (keys or {})).items() if value is not None}
        assert set(keys or ()) <= set(header.metadata) and set(shapes or ()) <= set(header.tensors)
        tensors = {
            name: replace(placed, shape=shape)
            for name, placed in header.tensors.items()
            if (shape := (shapes or {}).get(name, placed.shape))
        }
        changed = dataclasses.replace(header, metadata=metadata, tensors=tensors)
        monkeypatch.setattr(checkpoint, "read_header", lambda _: changed)
        (path := tmp_path / "m.gguf").write_bytes(original.read_bytes())
        return path

    return edited


@pytest.mark.parametrize(
    "family", ["qwen3_5", "qwen3_5_moe", "qwen3_vl", "gemma4", "gemma4_moe", "gemma4_small", "gpt_oss", "gpt_oss_mxfp4"]
)
def test_a_conversion_gives_the_logits_of_transformers(folders, family):
    expected = their_logits(their_float_model(folders[family]), TOKENS)
    assert relative_error(reference_logits(folders[family] / "model.gguf", TOKENS), expected) < 2e-5


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_conversion_keeps_the_multi_token_head_and_is_read_in_slabs(folders, family):
    ours, original = (Source(str(path)).read() for path in (folders[family] / "model.gguf", folders[family]))
    assert ours.network.draft_head and any(weight.name == "mtp.fc.weight" for weight in ours.network.weights)
    converted, stored = tensors_of(ours), tensors_of(original)
    for weight in ours.network.weights:
        slabs = np.concatenate(list(converted.read_slabs(weight, 100)))
        np.testing.assert_allclose(slabs, stored.read(weight), atol=1e-6, err_msg=weight.name)


@pytest.mark.parametrize(
    ("family", "key"),
    [("gpt_oss_mxfp4", "gpt-oss.rope.scaling.yarn_truncate"), ("qwen3_5", "qwen35.attention.recurrent_layers")],
)
def test_a_file_from_before_a_key_was_written_is_read_as_the_released_models_are(folders, edited, family, key):
    expected = reference_logits(folders[family] / "model.gguf", TOKENS)
    np.testing.assert_array_equal(reference_logits(edited(family, {key: None}), TOKENS), expected)


@pytest.mark.parametrize(
    ("family", "keys", "shapes", "message"),
    [
        ("qwen3_5", {}, {"blk.0.ssm_a": (5,)}, r"blk.0.ssm_a cannot have the shape \(5,\)"),
        ("qwen3_5", {}, {"blk.0.ssm_out.weight": (64,)}, "ssm_out.weight cannot have the shape"),
        ("qwen3_5", {"qwen35.ssm.group_count": 64}, {}, "cannot have the shape"),
        ("qwen3_5", {"qwen35.attention.recurrent_layers": [True]}, {}, "layer_types has 1 entries for 4 layers"),
        ("qwen3_5", {"qwen35.nextn_predict_layers": None}, {}, "nextn.* is no part of qwen35"),
        ("qwen3_5_moe", {}, {"blk.0.ffn_up_exps.weight": (8,)}, "ffn_up_exps.weight cannot have the shape"),
        ("gemma4", {}, {"rope_freqs.weight": None}, "rope_freqs.weight is missing"),
        ("gemma4", {"gemma4.attention.head_count_kv": [2]}, {}, "head_count_kv has 1 entries for 6 layers"),
        ("gemma4", {"gemma4.attention.sliding_window_pattern": None}, {}, "sliding_window_pattern must list"),
        ("gpt_oss", {}, {"blk.1.attn_sinks.weight": None}, "sinks is missing"),
    ],
)
def test_a_header_that_contradicts_itself_is_refused_by_name(edited, family, keys, shapes, message):
    with pytest.raises(SetupError, match=message):
        tensors_of(Source(str(edited(family, keys, shapes))).read())


def test_gpt_oss_from_mxfp4_safetensors_gives_the_logits_of_transformers(folders):
    assert Source(str(folder := folders["gpt_oss_mxfp4"])).read().weights == "int5"
    assert relative_error(reference_logits(folder, TOKENS), their_logits(their_float_model(folder), TOKENS)) < 2e-5


def test_qwen3_5_with_experts_from_fp8_gives_the_logits_of_its_decoded_weights(tmp_path):
    decoded, coded = (save_family(tmp_path / name, "qwen3_5_moe", sees=True) for name in ("decoded", "coded"))
    weights = load_file(decoded / "model.safetensors")

    def parts_of(name, tensor):
        if "visual" in name or not name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            return None
        made = fp8_blocks((32, 32), torch.bfloat16, tuple(tensor.shape))
        made.parts["weight_scale_inv"] /= 16  # so that the layers do not saturate
        weights[name] = made.weight / 16
        return made.tensors(name.removesuffix(".weight"))

    requantize(coded, {"quant_method": "fp8", "weight_block_size": [32, 32]}, parts_of)
    assert any(".experts." in name and "scale_inv" in name for name in load_file(coded / "model.safetensors"))
    save_file(weights, decoded / "model.safetensors", {"format": "pt"})
    assert relative_error(reference_logits(coded, TOKENS), their_logits(their_family(decoded), TOKENS)) < 2e-5
