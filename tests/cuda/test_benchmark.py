"""The benchmark's own logic, with shrunken shapes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Every process of the benchmark begins with this.
SHRINKING = """
import sys
import torch
from benchmarks import gpu
from substrate.compiler.cuda import launches
from substrate.registry.blueprints import cuda
from tests.support.interpreter import interpreted_gpu
from tests.support.shapes import LLAMAS
if not torch.cuda.is_available():
    (interpreted := interpreted_gpu()).__enter__()
    cuda.build_script = lambda *_: None
for config in LLAMAS.values():
    config.update(vocab_size=264, hidden_size=32, intermediate_size=32, num_hidden_layers=1, rope_scaling=None)
    config.update(num_attention_heads=1, num_key_value_heads=1, max_position_embeddings=32)
gpu.SHORT_PROMPT, gpu.LONG_PROMPT, gpu.FAR_PROMPT, gpu.SHORT_ANSWER, gpu.LONG_ANSWER, gpu.STREAMS = 4, 9, 12, 2, 4, 2
gpu.READ_BYTES, gpu.FORMATS["8B"] = 2**20, ["int8"]
gpu.CHECKS = ["tests/cuda/test_sampling.py", __file__.replace("sitecustomize", "test_overflow"), "-k", "overflow"]
cuda.SIZES = launches.Sizes(launches.SIZES.of_weight, launches.SIZES.of_tensor, 16, 16)
if sys.orig_argv[1:4] == ["-u", "-m", "benchmarks.gpu"]:  # which would run a fresh copy of the module
    sys.argv = ["", *sys.orig_argv[4:]]
    try:
        gpu.main()
    except BaseException as error:
        print(error)
        __import__("os")._exit(1)
    __import__("os")._exit(0)
"""


@pytest.mark.full
def test_it_reports_on_every_part_though_one_fails(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SHRINKING)
    (tmp_path / "test_overflow.py").write_text("def test_that_fails():\n    assert False\n")
    environment = os.environ | {
        "PYTHONPATH": f"{tmp_path}:{ROOT}:{os.environ.get('PYTHONPATH', '')}",
        "HF_HUB_OFFLINE": "1",
    }
    arguments = ["--rounds", "1", "--seconds", "1", "--rates", "2", "--budget-rates", "2"]
    arguments += ["--report", report := tmp_path / "report.txt"]
    command = [sys.executable, "-c", "from benchmarks import gpu; gpu.main()", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, report.read_text()), result.stderr
    assert re.search(r"1 failed, 1 passed.*\nFAILED\n", result.stdout), result.stdout
    assert re.search(r"first token in .*\n.*\n.* of 2 accepted, \d on time", result.stdout), result.stdout
    measured = re.findall(r"^(\d+B) \w+.* tokens a second", result.stdout, re.MULTILINE)
    assert measured == ["8B"] * 4 + ["70B"], result.stdout
