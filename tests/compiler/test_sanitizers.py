"""The generated code, the kernels and the pool under AddressSanitizer and UBSan. zig has no ASan, so gcc builds."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from substrate.backends.cpu.libraries import POOL_SOURCE
from substrate.compiler.build import best_instruction_set, usable_instruction_sets
from tests.compiler.random_models import MODEL_TYPES, make_random_model
from tests.support.architectures import WINDOW, save_model
from tests.support.checkpoints import ODD_SHAPES, make_checkpoint
from tests.support.families import save_family

BEST = best_instruction_set()
# They come last, to override the build's own: optimising checked code takes gcc minutes.
FLAGS = "-O0 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -DINLINE=static"


def run_sanitized(*arguments, module="sanitized_run"):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {
        "CC": shlex.join(["sh", "-c", f'exec gcc "$@" {FLAGS}', "gcc"]),
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",  # Python itself leaks
    }
    command = [sys.executable, "-m", f"tests.compiler.{module}", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("shape", "weights", "instruction_set"),
    [
        ("ragged", "int8", BEST),
        pytest.param("wide heads", "bf16", BEST, marks=pytest.mark.full),
        pytest.param("four share", "int4", BEST, marks=pytest.mark.full),
        *(
            pytest.param("ragged", "int5", other, marks=[pytest.mark.full] * (other != "avx2"))
            for other in usable_instruction_sets()[1:] or [BEST]
        ),
    ],
)
def test_generated_code_is_clean(tmp_path, shape, weights, instruction_set):
    result = run_sanitized(make_checkpoint(tmp_path, **ODD_SHAPES[shape]), weights, instruction_set)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize(
    ("model_type", "weights", "instruction_set"),
    [
        ("qwen3_moe", "int8", BEST),
        *(pytest.param("gemma3_text", "bf16", each, marks=pytest.mark.full) for each in usable_instruction_sets()),
        pytest.param("qwen3_moe", "bf16", "portable", marks=pytest.mark.full),
        pytest.param("phi3", "int8", BEST, marks=pytest.mark.full),
    ],
)
def test_windows_norms_of_heads_and_experts_are_clean(tmp_path, model_type, weights, instruction_set):
    changes = WINDOW | {"head_dim": 20, "num_attention_heads": 8} if model_type == "qwen3_moe" else {}
    result = run_sanitized(save_model(tmp_path, model_type, **changes), weights, instruction_set)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_small", "gpt_oss"])
def test_recurrent_states_shared_keys_and_sinks_are_clean(tmp_path, family):
    sizes = {"linear_key_head_dim": 22, "linear_value_head_dim": 70, "head_dim": 24} if "qwen" in family else {}
    result = run_sanitized(save_family(tmp_path, family, **sizes), "bf16", BEST, "one sequence")
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("bert", "int8"),
        pytest.param("whisper", "int8", marks=pytest.mark.full),
        ("idefics", "bf16"),
        pytest.param("policy", "int8", marks=pytest.mark.full),
    ],
)
def test_programs_with_encoders_are_clean(request, name, weights):
    result = run_sanitized(name, request.getfixturevalue(name), weights, BEST, module="encoder_checks")
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.full
@pytest.mark.parametrize("seed", range(len(MODEL_TYPES)))
def test_random_steps_of_random_models_are_clean(tmp_path, seed):
    weights, instruction_sets = ["int8", "bf16", "int4", "int7", "int5", "int6"][seed % 6], usable_instruction_sets()
    how = weights, instruction_sets[seed % 5 % len(instruction_sets)], 2, 60, seed
    result = run_sanitized(make_random_model(tmp_path, seed), *how, module="random_run")
    assert result.returncode == 0, result.stderr[-4000:]


def test_the_pool_runs_each_tile_once_and_in_its_phase_however_it_is_paused(tmp_path):
    source, program = Path(__file__).with_name("pool_run.c"), tmp_path / "pool_run"
    subprocess.run(["gcc", *FLAGS.split(), f"-I{POOL_SOURCE.parent}", source, "-o", program, "-lpthread"], check=True)
    result = subprocess.run([program, "300"], env={"ASAN_OPTIONS": "detect_leaks=0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def test_the_sanitizer_sees_a_planted_fault(tmp_path):
    result = run_sanitized(make_checkpoint(tmp_path, **ODD_SHAPES["ragged"]), "int8", BEST, "fault")
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
