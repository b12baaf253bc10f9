"""Seeded checkpoints of Qwen3.5, Gemma 4, gpt-oss and Qwen3-VL, in the forms in which they are released."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support.families import add_draft_head, save_family, their_family
from tests.support.gguf_files import convert
from tests.support.quantized import bytes_of

# With two heads of values to each of two of keys, the converter's order would be its own inverse.
_VALUE_HEADS = {"linear_num_value_heads": 6}
_LIMIT = {"swiglu_limit": 7.0}  # as released, since a GGUF file has no key for it
# llama.cpp computes this whatever the file says, though gpt-oss is released with `truncate` off.
_TRUNCATED_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": True}


def save_converted_families(root):
    """Their folders, by name. Each has llama.cpp's conversion as its model.gguf."""
    folders = [
        add_draft_head(save_family(root / "qwen3_5", "qwen3_5", **_VALUE_HEADS)),
        add_draft_head(save_family(root / "qwen3_5_moe", "qwen3_5_moe", sees=True, **_VALUE_HEADS)),
        save_family(root / "qwen3_vl", "qwen3_vl", sees=True),
        save_family(root / "gemma4", "gemma4"),
        save_family(root / "gemma4_moe", "gemma4_moe"),
        _add_unused_keys(save_family(root / "gemma4_small", "gemma4_small", sees=True)),
        save_family(root / "gpt_oss", "gpt_oss", **_LIMIT, rope_parameters=_TRUNCATED_YARN),
        _to_mxfp4(save_family(root / "gpt_oss_mxfp4", "gpt_oss", **_LIMIT)),
    ]
    for folder in root.glob("gemma*"):  # the converter drops their embeddings that have no token
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(["<video>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    convert(folders)
    return {folder.name: folder for folder in folders}


def their_float_model(folder):
    if "quantization_config" not in json.loads((folder / "config.json").read_text()):
        return their_family(folder)
    decoded = transformers.Mxfp4Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=decoded).float()


def requantize(folder, settings, parts_of):
    """`parts_of(name, tensor)` gives the tensors that take its place, if any."""
    tensors, originals = {}, load_file(folder / "model.safetensors")
    for name, tensor in originals.items():
        tensors |= parts_of(name, tensor) or {name: tensor}
    assert tensors.keys() != originals.keys()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def _to_mxfp4(folder):
    """As OpenAI has it. The weights are large enough that SwiGLU's limit bites."""

    def parts_of(name, tensor):
        if not name.endswith("_proj"):
            return None
        experts, inputs, outputs = tensor.shape
        grid, power = (experts, outputs, inputs // 32), 123 if "gate_up" in name else 118
        return {f"{name}_blocks": bytes_of(*grid, 16), f"{name}_scales": bytes_of(*grid, low=power, high=power + 3)}

    torch.manual_seed(2)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return requantize(folder, {"quant_method": "mxfp4", "modules_to_not_convert": kept}, parts_of)


def _add_unused_keys(folder):
    """In a layer that takes an earlier one's keys and values."""
    tensors = load_file(folder / "model.safetensors")
    own = [name for name in tensors if "language_model" in name and ".2.self_attn." in name]
    tensors |= {name.replace(".2.", ".5."): tensors[name].clone() for name in own if ".k_" in name or ".v_" in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
