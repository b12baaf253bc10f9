"""The benchmark's own logic, with shrunken shapes, on a host that lacks what a GPU's image may."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Every process of the benchmark begins with this.
SHRINKING = """
import importlib.metadata, sys
sys.modules.update(dict.fromkeys(["av", "onnxruntime", "ziglang"]))
known = importlib.metadata.version
importlib.metadata.version = lambda name: known(name.replace("substrate", "uninstalled"))
import torch
from benchmarks import gpu
from tests.support.interpreter import interpreted_gpu
from tests.support.shapes import LLAMAS
if not torch.cuda.is_available():
    (gpu := interpreted_gpu()).__enter__()
for config in LLAMAS.values():
    config.update(vocab_size=264, hidden_size=32, intermediate_size=32, num_hidden_layers=1, rope_scaling=None)
    config.update(num_attention_heads=1, num_key_value_heads=1, max_position_embeddings=32)
gpu.PROMPT_TOKENS, gpu.SHORT_ANSWER, gpu.LONG_ANSWER, gpu.READ_BYTES = 4, 2, 3, 2**20
"""


@pytest.mark.full
def test_it_reports_on_every_shape_from_a_bare_tree(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SHRINKING)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}:{ROOT / 'src'}", "HF_HUB_OFFLINE": "1"}
    arguments = ["--rounds", "1", "--seconds", "1", "--rates", "2"]
    command = [sys.executable, "-c", "from benchmarks import gpu; gpu.main()", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reported = re.findall(r"^(\d+B \w+)", result.stdout, re.MULTILINE)
    assert reported == ["1B bf16", "1B bf16", "8B int8", "8B int4", "8B bf16", "70B int4"]
