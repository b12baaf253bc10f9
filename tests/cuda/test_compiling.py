"""Every kernel goes through Triton's compiler and ptxas, which need no GPU."""

import ast
import functools
import gc
import itertools
import json
import math
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton

from substrate.compiler.cuda.build import build_script, compile_entry, functions_of
from substrate.compiler.cuda.emit import LEAST_POSITIONS
from substrate.compiler.cuda.kernels import (
    adapter,
    attention,
    experts,
    matmul,
    overlap,
    recurrence,
    rows,
    sample,
    splits,
    step,
)
from substrate.compiler.cuda.tiles import shared_bytes
from substrate.compiler.formats import BITS
from substrate.registry.blueprints.sources import Source
from tests.cuda.hazards import code_of, hazards_in, products_from_registers
from tests.support.architectures import save_model
from tests.support.checkpoints import make_checkpoint
from tests.support.families import FULL, SLIDING, save_family
from tests.support.policies import make_recorded
from tests.support.rot import reported, rot
from tests.support.shapes import LLAMAS
from tests.support.text_encoders import make_encoder

WRITTEN = {
    (module.__name__, name)
    for module in (adapter, attention, experts, matmul, overlap, recurrence, rows, sample, splits, step)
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
    "qwen3_5_text": {"hidden_size": 2560, "num_attention_heads": 16, "num_key_value_heads": 4}
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", FULL]},
    "gemma4_text": {"hidden_size": 5376, "num_attention_heads": 32, "num_key_value_heads": 16}
    | {
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "num_hidden_layers": 2,
        "hidden_size_per_layer_input": 0,
    },
    "gpt_oss": {"hidden_size": 2880, "num_attention_heads": 64, "intermediate_size": 2880},
}


def entries_of(folder, weights, buckets=slice(None)):
    """With their functions, for those of each program's buckets."""
    found = {}
    for script in Source(str(folder), weights, capability=90).read().scripts:
        functions = functions_of(script)
        for launch in (launch for launches in list(script.buckets.values())[buckets] for launch in launches):
            found[functions[launch.tiling.entry.name], launch.tiling.entry] = launch.need
    return found


def published(folder, model_type, layers=1):
    sizes = {"vocab_size": 151_936, "intermediate_size": 8192, "max_position_embeddings": 4096}
    config = sizes | {"model_type": model_type, "num_hidden_layers": layers} | PUBLISHED[model_type]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def spills(kernel, folder):
    """Whether it keeps registers in local memory. Sines and cosines of large angles have an array there anyway."""
    (cubin := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.run([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], capture_output=True, text=True)
    return int(re.search(r"STACK:(\d+)", usage.stdout)[1]) > (32 if "cudart_i2opi" in kernel.asm["ptx"] else 0)


def reached_from(function):
    """The hand-written functions that it calls, at any depth."""
    found = {(function.fn.__module__, function.__name__)} & WRITTEN
    for call in (node for node in ast.walk(ast.parse(function.src)) if isinstance(node, ast.Call)):
        first, *rest = ast.unparse(call.func).split(".")
        callee = functools.reduce(lambda x, name: getattr(x, name, None), rest, function.fn.__globals__.get(first))
        if hasattr(callee, "cache_key"):
            found |= reached_from(callee)
    return found


def test_threads_parse_kernels_side_by_side():
    """A collection in the middle of a parse lets another thread in."""

    def parse(depth):
        return parse(depth - 1) if depth else rows.pool.parse().body[0].name

    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.sleep(0.001))
    gc.set_threshold(50, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(parse, range(40))) == {"pool"}
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)


@pytest.fixture
def every_entry(tmp_path, tiny, bert, reranker, whisper, idefics, policy):
    """Of the least bucket and the largest."""
    moe, wide = save_model(tmp_path / "moe", "qwen3_moe"), make_checkpoint(tmp_path / "wide", intermediate_size=2048)
    formats = {tiny: "int4", moe: "fp8", wide: "int8"} | dict.fromkeys(
        (bert, reranker, whisper, idefics, policy), "bf16"
    )
    formats[save_family(tmp_path / "hybrid", "qwen3_5", True, num_hidden_layers=1)] = "bf16"
    formats[save_family(tmp_path / "broad", "qwen3_5", num_hidden_layers=1, hidden_size=2048)] = "fp8"
    formats[save_family(tmp_path / "sinks", "gpt_oss")] = "bf16"
    formats[save_family(tmp_path / "gemma", "gemma4", True, num_hidden_layers=2, layer_types=[SLIDING, FULL])] = "bf16"
    formats[make_recorded(tmp_path / "pi05", "pi05")] = "bf16"
    formats |= {make_encoder(tmp_path / name, name, num_attention_heads=2): "bf16" for name in ("MPNet", "ModernBert")}
    ends = slice(1), slice(-1, None)
    return [x for end in ends for folder, weights in formats.items() for x in entries_of(folder, weights, end)]


@pytest.mark.full
def test_every_hand_written_function_compiles_for_sm_90(every_entry):
    compiled = set()
    for function, entry in every_entry:
        if not (reached := reached_from(function)) <= compiled:
            assert ".target sm_90" in compile_entry(function, entry, 90).asm["ptx"]
            compiled |= reached
    assert compiled == WRITTEN


@pytest.mark.full
@pytest.mark.timeout(1800)  # it compiles them one by one, beside other tests
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_of_every_kind_of_model_compiles(every_entry, capability):
    entries = [(function, entry) for function, entry in every_entry if capability > 80 or "*fp8e4nv" not in entry.types]
    assert all(compile_entry(function, entry, capability).asm["cubin"] for function, entry in entries)


@pytest.mark.full
@pytest.mark.parametrize(("model_type", "capability"), [*itertools.product(PUBLISHED, (80, 90)), ("gemma3_text", 86)])
def test_published_shapes_decode_with_no_spills_and_stream_their_weights(tmp_path, model_type, capability):
    weights = {"gemma3_text": "bf16", "qwen2": "int4"}.get(model_type, "int8")
    products = []
    for (function, entry), need in entries_of(published(tmp_path, model_type), weights, slice(1)).items():
        kernel = compile_entry(function, entry, capability)
        assert kernel.metadata.shared <= shared_bytes(capability)
        assert need == "prompts" or not spills(kernel, tmp_path), function.src
        if (matmul.__name__, "matmul") in reached_from(function):
            products.append("cp.async.cg" in kernel.asm["ptx"])  # which copies 16 bytes at a time, past the registers
    assert products
    assert all(products) or capability == 86


@pytest.mark.parametrize(
    ("weights", "buckets"),
    [("int8", slice(-1, None)), *(pytest.param(x, slice(None), marks=pytest.mark.full) for x in ("int8", "int4"))],
)
def test_no_register_is_written_while_a_product_reads_it(tmp_path, weights, buckets):
    """The interpreter cannot show this, and on a GPU it gives wrong sums only now and then."""
    entries = entries_of(published(tmp_path, "llama", layers=2), weights, buckets)
    wanted = [each for each, need in entries.items() if need == "prompts" or (not need and "silu" in each[0].src)]
    codes = [code_of(compile_entry(*each, 90), tmp_path) for each in (wanted[:2] if buckets.start else entries)]
    assert sum(bool(products_from_registers(code)) for code in codes) >= 2
    assert [hazard for code in codes for hazard in hazards_in(code)] == []


def test_a_register_that_is_written_too_soon_is_found():
    product, write = "HGMMA.64x128x16.F32.BF16 R24, R152, gdesc[UR8], R24, gsb0", "LOP3.LUT R155, R12, 0x7f, R9, 0xea"

    def loop(pending):
        return [".L_x_1:", write, product, f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}", "@P0 BRA `(.L_x_1)", "EXIT"]

    assert list(hazards_in(loop(1))) == [(product, write)]
    assert list(hazards_in(loop(0))) == []


@pytest.mark.full
@pytest.mark.parametrize("capability", [86, 90])
def test_heads_of_256_and_512_fit_in_shared_memory_with_the_most_rows(tmp_path, capability):
    entries = entries_of(published(tmp_path, "gemma4_text"), "int8", slice(-1, None))
    kernels = [compile_entry(*each, capability) for each, need in entries.items() if need in ("streams", "prompts")]
    assert len(kernels) == 4
    assert all(kernel.metadata.shared <= shared_bytes(capability) for kernel in kernels)


@pytest.mark.parametrize("weights", [pytest.param(x, marks=[pytest.mark.full] * (x != "int8")) for x in BITS])
def test_one_stream_of_an_8b_has_128_programs_in_each_product_and_in_attention(tmp_path, weights):
    """At 4,000 tokens. No tiling that tuning may choose has fewer."""
    (script,) = Source(str(published(tmp_path, "llama", layers=2)), weights, capability=90).read().scripts
    functions, counted = functions_of(script), 0
    for launch in script.buckets[bucket := min(script.buckets)]:
        for tiling in (launch.tiling, *script.rivals[bucket].get(launch.tiling, ())):
            down, across, _ = tiling.grid
            if launch.need == "streams":
                down = math.ceil(4000 / max(math.ceil(4000 / (down - 1)), LEAST_POSITIONS))
            elif launch.need or (matmul.__name__, "matmul") not in reached_from(functions[tiling.entry.name]):
                continue
            assert down * across >= 128
            counted += 1
    assert counted >= 11


def test_a_kernel_has_one_key_in_tritons_cache_whatever_was_compiled_before_it(tiny):
    """Or the engine would compile again what the build has."""
    keys = """
import sys
from substrate.compiler.cuda.build import functions_of
from substrate.registry.blueprints.sources import Source
(script,) = Source(sys.argv[1], capability=90).read().scripts
functions = functions_of(script)
print(sorted(functions[entry.name].cache_key for entry in script.entries[:: int(sys.argv[2])]))
"""
    forwards, backwards = (subprocess.check_output([sys.executable, "-c", keys, tiny, way]) for way in ("1", "-1"))
    assert forwards == backwards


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
