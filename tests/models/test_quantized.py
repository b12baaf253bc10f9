import json
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from substrate.core.errors import SetupError
from substrate.models.architectures import build_network
from substrate.models.checkpoint import Checkpoint
from substrate.models.quantized import code_bits, dequantized
from substrate.models.stored import list_safetensors
from substrate.models.tensors import Tensors
from tests.support import quantized as make

FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
EXPERTS = "mlp.experts.gate_up_proj"
int4 = partial(make.compressed, "pack-quantized", num_bits=4, group_size=32)
skewed = partial(make.compressed, "pack-quantized", symmetric=False)
floats = partial(make.compressed, "float-quantized", type="float")
mx = partial(make.compressed, type="float", group_size=32, scale_dtype=torch.uint8)
nvfp4 = partial(
    make.compressed, "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
)

# Each with the bits that it counts as.
FORMATS = {
    "fp8 ragged blocks": (make.fp8_blocks, 6),
    "fp8 bfloat16 scales": (partial(make.fp8_blocks, (32, 32), torch.bfloat16), 6),
    "fp8 ue8m0": (partial(make.fp8_blocks, dtype=torch.float8_e8m0fnu), 6),
    "fp8 ue8m0 as bytes": (partial(make.fp8_blocks, dtype=torch.uint8), 6),
    "fp8 default blocks": (lambda: make.fp8(FP8, make.scales_of(1, 2), "weight_scale_inv", (128, 128)), 6),
    "fp8 tensor": (lambda: make.fp8(FP8, make.scales_of()), 6),
    "fp8 channel": (lambda: make.fp8(FP8, make.scales_of(96, 1)), 6),
    "fbgemm": (lambda: make.fp8({"quant_method": "fbgemm_fp8"}, make.scales_of(96, 1)), 6),
    "mxfp8": (lambda: make.fp8({"quant_method": "mxfp8"}, make.bytes_of(96, 5, high=140), block=(1, 32)), 6),
    "awq": (make.awq, 4),
    "awq symmetric": (partial(make.awq, zero_point=False), 4),
    **{f"gptq {n} {x}": (partial(make.gptq, n, layout=x), n) for n in (2, 3, 4, 8) for x in ("gptq", "gptq_v2")},
    "gptq act-order": (partial(make.gptq, desc_act=True), 4),
    "gptq one group": (partial(make.gptq, group_size=-1), 4),
    "gptq ragged groups": (partial(make.gptq, group_size=128), 4),
    **{f"modelopt {x}": (partial(make.modelopt, x), 6) for x in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")},
    **{f"modelopt {x}": (partial(make.modelopt, x), n) for x, n in (("MXFP8", 6), ("W8A16", 8), ("NVFP4", 4))},
    **{f"packed {n}": (partial(int4, num_bits=n), n) for n in range(1, 9)},
    **{f"packed {n} skewed": (partial(skewed, num_bits=n, group_size=32), n) for n in range(1, 9)},
    **{f"packed {n} odd": (partial(skewed, (45, 77), num_bits=n, strategy="channel"), n) for n in (3, 4)},
    "packed tensor skewed": (partial(skewed, num_bits=4, strategy="tensor"), 4),
    "int channel": (partial(make.compressed, "int-quantized", strategy="channel"), 8),
    "int skewed": (partial(make.compressed, "int-quantized", symmetric=False, group_size=32), 8),
    "naive int": (partial(make.compressed, "naive-quantized", num_bits=4, group_size=32), 4),
    "naive float": (partial(make.compressed, "naive-quantized", type="float"), 6),
    "float channel": (partial(floats, strategy="channel"), 6),
    "float blocks": (partial(floats, strategy="block", block_structure=[64, 48]), 6),
    "compressed nvfp4": (nvfp4, 4),
    "compressed mxfp4": (partial(mx, "mxfp4-pack-quantized", num_bits=4), 4),
    "compressed mxfp8": (partial(mx, "mxfp8-quantized"), 6),
}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def read(tmp_path):
    def read(settings, tensors):
        save_file({name: x.contiguous() for name, x in tensors.items()}, path := tmp_path / "model.safetensors")
        return dequantized("tiny", json.loads(json.dumps(settings)), list_safetensors("tiny", path))

    return read


def assert_reads_as(stored, weight):
    assert (stored.shape, stored.dtype) == (weight.shape, "F32")
    assert len(weight.unique()) > 2
    slices = [slice(0, 1), slice(9, 43), slice(61, 999), slice(5, 5)]
    for rows in [..., *slices] if weight.ndim == 2 else [..., slice(1, 3), *((2, rows) for rows in slices)]:
        np.testing.assert_array_equal(stored.read(rows), weight.numpy()[rows], strict=True)


def weights_of(made):
    return made.settings["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_reads_exactly_as_its_reference(read, name):
    maker, bits = FORMATS[name]
    found = read((made := maker()).settings, made.tensors())
    assert list(found) == ["layer.weight"]
    assert_reads_as(found["layer.weight"], made.weight)
    assert code_bits("tiny", made.settings) == bits


def test_mxfp4_experts_have_a_row_for_each_output(read):
    blocks, scales = make.bytes_of(3, 96, 5, 16), make.bytes_of(3, 96, 5, high=250)
    found = read({"quant_method": "mxfp4"}, {f"{EXPERTS}_blocks": blocks, f"{EXPERTS}_scales": scales})
    assert list(found) == [EXPERTS]
    assert_reads_as(found[EXPERTS], convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2))


@pytest.mark.parametrize(("block", "grid"), [([32, 32], (3, 5)), (None, (1, 1)), (None, (2, 1))])
def test_fused_fp8_experts_are_read(read, block, grid):
    codes, scales = make.fp8_codes(3, 96, 160), make.scales_of(3, *grid)
    tensors = {EXPERTS: codes, f"{EXPERTS}_scale_inv": scales, f"{EXPERTS}_activation_scale": torch.ones(3)}
    found = read(FP8 | {"weight_block_size": block}, tensors)
    assert list(found) == [EXPERTS]
    assert_reads_as(found[EXPERTS], Fp8Dequantize(None)._dequantize_one(codes, scales))


def test_fused_packed_experts_are_read(read):
    made = int4((3, 96, 160), symmetric=False)
    found = read(made.settings, {name.replace("weight", EXPERTS): part for name, part in made.parts.items()})
    assert_reads_as(found[EXPERTS], made.weight)


def test_modelopt_multiplies_its_two_scales_first_and_scales_the_inputs(read):
    parts = make.modelopt("NVFP4").parts
    parts |= {"weight_scale_2": make.scales_of(), "pre_quant_scale": make.scales_of(160, dtype=torch.bfloat16)}
    scales = (parts["weight_scale"].float() * parts["weight_scale_2"]).repeat_interleave(16, 1)
    weight = unpack_fp4_from_uint8(parts["weight"], 96, 160, torch.float32) * scales * parts["pre_quant_scale"].float()
    made = make.Quantized({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ", "group_size": 16}, parts, weight)
    assert_reads_as(read(made.settings, made.tensors())["layer.weight"], weight)


@pytest.mark.parametrize("chosen", [True, False])
def test_compressed_columns_follow_their_group_index(read, chosen):
    """The library has dropped activation order, so the columns of a weight without it are shuffled."""
    made, order = int4(symmetric=False), torch.randperm(160) if chosen else torch.arange(160)
    codes = unpack_from_int32(made.parts["weight_packed"], 4, make.SHAPE)[:, order] + 8
    made.parts |= {"weight_packed": make.packed(codes, 4), "weight_g_idx": order // 32 if chosen else order * 0 - 1}
    weights_of(made)["actorder"] = "group"
    assert_reads_as(read(made.settings, made.tensors())["layer.weight"], made.weight[:, order])


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_the_padded_words_of_early_compressed_tensors_are_read(read, bits):
    made = skewed(num_bits=bits, group_size=32)
    codes = unpack_from_int32(made.parts["weight_packed"], bits, make.SHAPE).int() + 2 ** (bits - 1)
    zeros = unpack_from_int32(made.parts["weight_zero_point"], bits, (96, 5), 0).int() + 2 ** (bits - 1)
    made.parts["weight_packed"] = make.packed(codes, bits, 32 // bits)
    made.parts["weight_zero_point"] = make.packed(zeros.T, bits, 32 // bits).T
    assert_reads_as(read(made.settings, made.tensors())["layer.weight"], made.weight)


def mixed_compressed(modules):
    groups = {name: x.settings["config_groups"]["group_0"] | {"targets": [f"re:{name}"]} for name, x in modules.items()}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}


def mixed_modelopt(modules):
    layers = {name: made.settings["quantization"] for name, made in modules.items()}
    return {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}


def mixed_gptq(modules):
    return modules["mlp"].settings | {"dynamic": {f"+:{name}": x.settings for name, x in modules.items()} | {"-:x": {}}}


@pytest.mark.parametrize(
    ("mix", "makers"),
    [
        (mixed_compressed, [floats, nvfp4, partial(int4, num_bits=8), int4, partial(int4, group_size=16)]),
        (mixed_modelopt, [partial(make.modelopt, "FP8"), partial(make.modelopt, "NVFP4")]),
        (mixed_gptq, [partial(make.gptq, 8), make.gptq, partial(make.gptq, 2, 64, True)]),
    ],
)
def test_each_module_of_a_mixed_checkpoint_is_read_in_its_own_format(read, mix, makers):
    modules = {name: maker() for name, maker in zip(["attention", "mlp", "a", "b", "c"], makers, strict=False)}
    found = read(mix(modules), {k: v for name, made in modules.items() for k, v in made.tensors(name).items()})
    for name, made in modules.items():
        assert_reads_as(found[f"{name}.weight"], made.weight)
    assert code_bits("tiny", mix(modules)) == 4


def test_a_weight_that_two_groups_would_read_differently_is_refused(read):
    modules = {str(side): floats(strategy="block", block_structure=[side, 128]) for side in (48, 64)}
    with pytest.raises(SetupError, match=r"layer\.weight fits more than one"):
        read(mixed_compressed(modules), modules["64"].tensors())


def test_plain_tensors_stay_and_the_scales_of_activations_go(read):
    made = make.modelopt("FP8")
    kept = {"k_proj.bias": torch.rand(96), "norm.weight": torch.rand(96), "head.weight": torch.rand(9, 96).bfloat16()}
    dropped = {name: torch.ones(1) for name in ("k_proj.k_scale", "attention.v_scale", "k_proj.output_scale")}
    found = read(made.settings, made.tensors("k_proj") | kept | dropped)
    assert set(found) == {"k_proj.weight", *kept}
    assert found["head.weight"].dtype == "BF16"
    np.testing.assert_array_equal(found["head.weight"].floats(), kept["head.weight"].float())


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}},
        {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": {}},
    ],
)
def test_a_config_may_quantise_the_kv_cache_alone(read, settings):
    assert code_bits("tiny", settings) == 16
    assert list(read(settings, {"a.weight": torch.ones(2, 2), "a.k_scale": torch.ones(1)})) == ["a.weight"]
    with pytest.raises(SetupError, match=r"layer\.weight is quantised, but the config"):
        read(settings, make.fp8_blocks().tensors())


@pytest.mark.parametrize("maker", [make.fp8_blocks, make.awq, make.gptq, partial(int4, symmetric=False), nvfp4])
def test_a_few_rows_take_little_memory(read, maker):
    made = maker(shape=(2048, 256))
    stored = read(made.settings, made.tensors())["layer.weight"]
    stored.read(slice(0, 8))
    tracemalloc.start()
    try:
        stored.read(slice(1001, 1009))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2048 * 256 // 4  # half of what all its codes take at four bits


@pytest.mark.parametrize(
    ("maker", "changes"),
    [
        (make.awq, {}),
        (partial(make.gptq, desc_act=True), {}),
        (partial(make.modelopt, "NVFP4"), {}),
        (int4, {"tie_word_embeddings": True}),
        (make.fp8_blocks, {"model_type": "phi3"}),
    ],
)
def test_a_quantised_model_is_read_in_slabs(tmp_path, maker, changes):
    expected = make.make_quantized(tmp_path, maker, **changes)
    checkpoint = Checkpoint.open(str(tmp_path))
    tensors = Tensors(checkpoint, weights := build_network(checkpoint).weights)
    for weight in weights:
        rows = expected[weight.name][weight.first :][: weight.shape[0]]
        np.testing.assert_array_equal(tensors.read(weight), rows, strict=True)
        np.testing.assert_array_equal(np.concatenate(list(tensors.read_slabs(weight, 27))), rows, strict=True)


@pytest.mark.filterwarnings("error")
def test_a_scale_that_is_not_finite_is_reported(tmp_path):
    def maker(shape):
        return make.fp8(FP8, torch.tensor(torch.inf), shape=shape)

    make.make_quantized(tmp_path, maker)
    checkpoint = Checkpoint.open(str(tmp_path))
    tensors = Tensors(checkpoint, weights := build_network(checkpoint).weights)
    with pytest.raises(SetupError, match=r"up_proj\.weight is damaged"):
        tensors.read(next(weight for weight in weights if "up_proj" in weight.name))


def compressed_with(layout="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(({"quant_method": method}, repr(method)) for method in ("bitsandbytes", "hqq", "exl2", "aqlm", ["fp8"])),
        *((settings, "cannot be read") for settings in ("awq", 4, True, [{}], {"quantization": []})),
        ({"bits": 4, "group_size": 64}, "quant_method None"),
        ({"quant_method": "a\nb" * 999}, "quant_method 'a"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ format 'GEMV'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "bits": 8}, "bits 8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ format 'marlin'"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "dynamic": {"+:x": {"bits": 5}}}, "bits 5"),
        ({"quant_method": "gptq", "bits": "4"}, "bits"),
        ({"quant_method": "gptq", "group_size": 0}, "group_size 0"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "pack_dtype"),
        ({"quant_method": "gptq", "meta": {"rotation": "hadamard"}}, "rotation"),
        ({"quant_method": "gptq", "adapter": {"name": "lora"}}, "adapter"),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, "W4A16_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}}}, "NVFP4_SVD"),
        *((compressed_with(layout), repr(layout)) for layout in ("marlin-24", "dense", "lut-b", "mixed-precision")),
        (compressed_with(num_bits=16), "16-bit"),
        (compressed_with(type="float"), "type 'float'"),
        (compressed_with(strategy="token"), "strategy 'token'"),
        (compressed_with(strategy="group"), "group_size None"),
        (compressed_with("float-quantized", type="float", symmetric=False), "symmetric"),
        (compressed_with("mxfp4-pack-quantized", type="float", num_bits=4, group_size=16), "group_size 16"),
        (compressed_with() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed_with() | {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config"),
    ],
)
def test_unsupported_settings_are_refused_by_name(settings, named):
    with pytest.raises(SetupError, match=r"\Atiny: .{1,160}; name the bf16 original.*\Z") as error:
        code_bits("tiny", settings)
    assert named in str(error.value)


SPOILERS = {
    "missing": None,
    "cut short": lambda x: x[: len(x) // 2] if x.ndim and len(x) > 1 else x.flatten().repeat(2),
    "narrowed": lambda x: x[..., : x.shape[-1] // 2] if x.ndim and x.shape[-1] > 1 else x.flatten().repeat(3),
    "flattened": lambda x: x.flatten() if x.ndim > 1 else torch.stack([x, x]),
    "emptied": lambda x: x.flatten()[:0, None],
    "retyped": lambda x: x.float().to(torch.int16),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize(
    "name", ["fp8 bfloat16 scales", "awq", "gptq act-order", "modelopt NVFP4", "packed 4 skewed", "compressed nvfp4"]
)
def test_any_part_that_is_missing_or_misshapen_is_refused_up_front(read, name, spoiler):
    made, spoil = FORMATS[name][0](), SPOILERS[spoiler]
    for part in made.tensors().keys() - {"layer.input_scale"}:
        tensors = made.tensors()
        whole = tensors.pop(part)
        with pytest.raises(SetupError, match=r"\Atiny: .*layer\.\w+ .*\Z"):
            read(made.settings, tensors | ({part: spoil(whole)} if spoil else {}))


@pytest.mark.parametrize(
    ("maker", "parts", "message"),
    [
        (make.gptq, {"g_idx": torch.arange(160) // 31}, "g_idx names groups outside 0 to 4"),
        (make.gptq, {"g_idx": torch.full([160], -1)}, "g_idx names groups outside 0 to 4"),
        (make.gptq, {"weight": torch.ones(96, 160)}, "weight twice"),
        (make.awq, {"act.scales": torch.ones(96)}, "act.scales has no place"),
        (int4, {"weight_shape": torch.tensor([96, 2**60])}, "weight_packed has shape"),
        (int4, {"weight_shape": torch.tensor([96, -160])}, "weight_packed has shape"),
        (make.fp8_blocks, {"weight": torch.ones(96, 160)}, "weight is F32; its quantisation implies F8_E4M3"),
        (make.fp8_blocks, {"svdquant_lora_a": torch.ones(4, 160)}, "svdquant_lora_a has no place"),
        (make.fp8_blocks, {"pre_quant_scale": torch.ones(96)}, "pre_quant_scale has shape"),
        (partial(floats, (96, 96), strategy="channel"), {"weight_scale": torch.ones(1, 96)}, "weight_scale has shape"),
    ],
)
def test_parts_that_would_give_wrong_numbers_are_named(read, maker, parts, message):
    made = maker()
    made.parts |= parts
    with pytest.raises(SetupError, match=f"layer.{message}"):
        read(made.settings, made.tensors())
