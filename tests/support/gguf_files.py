"""GGUF files of the tiny checkpoints: written here, or by llama.cpp's own converter."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
from safetensors.numpy import load_file

from tests.support.checkpoints import BOS, EOS, TEMPLATE
from tests.support.released_tokenizers import llama_cpp_source


def write_gguf(path, folder, kind="Q4_0", per_part=0, edit=None, keys=None):
    """Of a Llama from `make_checkpoint`. Returns the first part. A key whose value is None is left out."""
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    tokens = [*tokenizer["model"]["vocab"], *(token["content"] for token in tokenizer["added_tokens"])]
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1 if token < BOS else 3 for token in range(len(tokens))],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.eot_token_id": EOS + 1,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": TEMPLATE,
    } | (keys or {})
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), split_max_tensors=per_part)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            weight = weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        own = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else kind]
        tensors[names.get_name(name, try_suffixes=(".weight",))] = gguf.quants.quantize(weight, own), own
    if edit:
        edit(tensors)
    for name, (blocks, own) in tensors.items():
        writer.add_tensor(name, blocks, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def convert(folders, kind="F32"):
    """Each gets a model.gguf. The converter brings a `gguf` package of its own, so it has a process of its own."""
    script = Path(__file__).with_name("convert_to_gguf.py")
    done = subprocess.run([sys.executable, "-P", script, llama_cpp_source(), kind, *folders], capture_output=True)
    assert not done.returncode, done.stderr.decode()[-3000:]
