"""Every kernel goes through Triton's compiler and ptxas, which need no GPU."""

import ast
import functools
import json

import pytest

from substrate.compiler.cuda.build import build_script, compile_entry, functions_of
from substrate.compiler.cuda.kernels import adapter, attention, experts, matmul, rows, sample, step
from substrate.compiler.cuda.tiles import shared_bytes
from substrate.registry.blueprints.sources import Source
from tests.support.architectures import save_model
from tests.support.rot import reported, rot
from tests.support.shapes import LLAMAS

WRITTEN = {
    (module.__name__, name)
    for module in (adapter, attention, experts, matmul, rows, sample, step)
    for name, value in vars(module).items()
    if hasattr(value, "cache_key") and value.fn.__module__ == module.__name__
}
PUBLISHED = {
    "llama": LLAMAS["8B"],
    "gemma3_text": {"hidden_size": 2560, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4},
    "phi3": {"hidden_size": 3072, "num_attention_heads": 32, "num_key_value_heads": 32},
    "qwen2": {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4},
    "qwen3_moe": {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}


def entries_of(folder, weights):
    scripts = Source(str(folder), weights, capability=90).read().scripts
    pairs = [(functions_of(script), script) for script in scripts]
    return [(functions[entry.name], entry) for functions, script in pairs for entry in script.entries]


def reached_from(function):
    """The hand-written functions that it calls, at any depth."""
    found = {(function.fn.__module__, function.__name__)} & WRITTEN
    for call in (node for node in ast.walk(ast.parse(function.src)) if isinstance(node, ast.Call)):
        first, *rest = ast.unparse(call.func).split(".")
        callee = functools.reduce(lambda x, name: getattr(x, name, None), rest, function.fn.__globals__.get(first))
        if hasattr(callee, "cache_key"):
            found |= reached_from(callee)
    return found


@pytest.fixture
def every_entry(tmp_path, tiny, bert, reranker, whisper, idefics, policy):
    moe = save_model(tmp_path, "qwen3_moe")
    formats = {tiny: "int4", moe: "int8", **dict.fromkeys((bert, reranker, whisper, idefics, policy), "bf16")}
    return [each for folder, weights in formats.items() for each in entries_of(folder, weights)]


def test_every_hand_written_function_compiles_for_sm_90(every_entry):
    compiled = set()
    for function, entry in every_entry:
        if not (reached := reached_from(function)) <= compiled:
            assert ".target sm_90" in compile_entry(function, entry, 90).asm["ptx"]
            compiled |= reached
    assert compiled == WRITTEN


@pytest.mark.full
def test_every_kernel_of_every_kind_of_model_compiles_for_sm_90(every_entry):
    assert all(compile_entry(function, entry, 90).asm["cubin"] for function, entry in every_entry)


@pytest.mark.full
@pytest.mark.parametrize(("model_type", "capability"), [*((name, 90) for name in PUBLISHED), ("gemma3_text", 86)])
def test_published_shapes_fit_the_gpu_and_stream_their_weights(tmp_path, model_type, capability):
    sizes = {
        "model_type": model_type,
        "vocab_size": 151_936,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
    }
    (tmp_path / "config.json").write_text(json.dumps(sizes | PUBLISHED[model_type] | {"num_hidden_layers": 1}))
    products = []
    for function, entry in entries_of(tmp_path, "bf16" if model_type == "gemma3_text" else "int8"):
        kernel = compile_entry(function, entry, capability)
        assert kernel.metadata.shared <= shared_bytes(capability)
        if (matmul.__name__, "matmul") in reached_from(function):
            products.append("cp.async.cg" in kernel.asm["ptx"])  # which copies 16 bytes at a time, past the registers
    assert products
    assert all(products) or capability != 90


@pytest.mark.full
def test_a_damaged_kernel_in_tritons_cache_is_compiled_again(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (script,) = Source(str(tiny), capability=90).read().scripts
    monkeypatch.setattr(type(script), "entries", script.entries[:1])
    build_script(script, 90)
    (kernel,) = tmp_path.glob("substrate/triton/*/*.cubin")
    whole = kernel.read_bytes()
    rot(kernel)
    build_script(script, 90)
    assert (kernel.read_bytes(), len(reported(caplog))) == (whole, 1)
