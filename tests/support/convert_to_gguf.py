"""Runs llama.cpp's converter: convert_to_gguf.py SOURCE TYPE FOLDER..."""

import json
import sys
from pathlib import Path

from safetensors import safe_open

source, kind, *folders = sys.argv[1:]
sys.path[:0] = source, f"{source}/gguf-py"

import conversion  # noqa: E402
import gguf  # noqa: E402


def set_byte_vocabulary(converter):
    converter._set_vocab_gpt2()
    if not json.loads((converter.dir_model / "tokenizer.json").read_text())["model"]["merges"]:
        converter.gguf_writer.add_token_merges(["no token"])  # llama.cpp loads no file without one


for folder in map(Path, folders):
    config = json.loads((folder / "config.json").read_text())
    converter = conversion.get_model_class(config["architectures"][0])
    if config.get("text_config", config)["vocab_size"] < 1000:  # it knows only released tokenizers
        converter.get_vocab_base_pre = lambda *_: "gpt-2"
        if config["model_type"] != "bert":
            converter.set_vocab = set_byte_vocabulary
    elif named := config.get("pre_tokenizer"):
        converter.get_vocab_base_pre = lambda *_, named=named: named
    with safe_open(folder / "model.safetensors", "np") as tensors:
        converter.no_mtp = "mtp.fc.weight" not in set(tensors.keys())
    file_type = gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]
    converter(folder, file_type, folder / "model.gguf").write()
