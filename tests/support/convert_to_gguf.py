"""Runs llama.cpp's converter: convert_to_gguf.py SOURCE TYPE FOLDER..."""

import json
import sys
from pathlib import Path

source, kind, *folders = sys.argv[1:]
sys.path[:0] = source, f"{source}/gguf-py"

import conversion  # noqa: E402
import gguf  # noqa: E402

for folder in map(Path, folders):
    config = json.loads((folder / "config.json").read_text())
    converter = conversion.get_model_class(config["architectures"][0])
    if config.get("text_config", config)["vocab_size"] < 1000:  # it knows only released tokenizers
        converter.get_vocab_base_pre = lambda *_: "gpt-2"
        if config["model_type"] != "bert":
            converter.set_vocab = converter._set_vocab_gpt2
    converter(
        folder, gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"], folder / "model.gguf"
    ).write()
