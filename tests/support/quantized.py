"""Quantised weights in each library's layout. A maker gives the settings, a module's tensors and its float weight."""

import json
import math
from dataclasses import dataclass

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert import AutoAWQConverter, ModelOptConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

from tests.support.checkpoints import make_checkpoint

SHAPE = (96, 160)


@dataclass
class Quantized:
    settings: dict
    parts: dict  # by their names within the module
    weight: torch.Tensor

    def tensors(self, module="layer"):
        return {f"{module}.{name}": part.contiguous().clone() for name, part in self.parts.items()}


def scales_of(*shape, dtype=torch.float32):
    return ((torch.rand(shape) + 0.5) / 64).to(dtype)


def fp8_codes(*shape):
    """Of every finite value."""
    codes = torch.randint(0, 127, shape) + 128 * torch.randint(0, 2, shape)
    return codes.to(torch.uint8).view(torch.float8_e4m3fn)


def bytes_of(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def words_of(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def grid_of(shape, block):
    return *shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1])


def fp8(settings, scales, name="weight_scale", block=None, shape=SHAPE):
    """transformers gives the weight. `block` is the size that it is to assume."""
    codes = fp8_codes(*shape)
    powers = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    weight = _dequantize_fp8_weight(codes, powers, block, torch.float32)
    return Quantized(settings, {"weight": codes, name: scales, "input_scale": torch.ones(1)}, weight)


def fp8_blocks(block=(64, 48), dtype=torch.float32, shape=SHAPE):
    scales = scales_of(*grid_of(shape, block), dtype=torch.float32)
    scales = scales.to(torch.float8_e8m0fnu).view(dtype) if dtype.itemsize == 1 else scales.to(dtype)
    return fp8({"quant_method": "fp8", "weight_block_size": block}, scales, "weight_scale_inv", block, shape)


def decompressed(layout, parts, weights):
    """By compressed-tensors, in float32. Its compressors of FP4 and MXFP8 round to bfloat16, so their steps are run."""
    scales = parts["weight_scale"]
    scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
    if "fp4" in layout:
        rows, pairs = parts["weight_packed"].shape
        codes = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * pairs, torch.float32)
        return dequantize(codes, scales, args=weights, global_scale=parts.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(layout.replace("mxfp8", "float"))
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return compressor.decompress(parts | {"weight_scale": scales}, scheme)["weight"]


def compressed(layout, shape=SHAPE, **arguments):
    """The library both compresses and decompresses it."""
    weights = QuantizationArgs(**arguments)
    blocks = {"tensor": shape[-2:], "channel": (1, shape[-1]), "block": weights.block_structure}
    grid = grid_of(shape, blocks.get(weights.strategy, (1, weights.group_size)))
    grid = (1,) if weights.strategy == "tensor" else grid
    state = {"weight": torch.randn(shape) * 2**weights.num_bits / 256, "weight_scale": scales_of(*grid)}
    state["weight_scale"] = state["weight_scale"].to(torch.bfloat16)
    if not weights.symmetric:
        half = 2 ** (weights.num_bits - 1)
        state["weight_zero_point"] = torch.randint(-half, half, grid, dtype=torch.int8)
    if "nvfp4" in layout:
        state |= {"weight_scale": state["weight_scale"] * 300, "weight_global_scale": torch.tensor([291.7])}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=layout)
    parts = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    settings |= {"sparsity_config": {}, "transform_config": {}}
    return Quantized(settings, parts, decompressed(layout, parts, weights))


def converted(converter, settings, parts):
    """compressed-tensors converts it to a format of its own, and decompresses that."""
    tensors = converter.process({f"layer.{name}": part.clone() for name, part in parts.items()})
    own = {name.removeprefix("layer.").removesuffix("_inv"): part for name, part in tensors.items()}
    (scheme,) = converter.update_config(None).config_groups.values()
    return Quantized(settings, parts, decompressed(scheme.format, own, scheme.weights))


def awq(zero_point=True, shape=SHAPE):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": zero_point}
    outputs, inputs = shape
    parts = {"qweight": words_of(inputs, outputs // 8), "scales": scales_of(inputs // 32, outputs, dtype=torch.half)}
    if zero_point:
        parts["qzeros"] = words_of(inputs // 32, outputs // 8)
    return converted(AutoAWQConverter.from_autoawq_config(settings), settings, parts)


def modelopt(algorithm, shape=SHAPE):
    """The converter inverts NVFP4's second scale, which is exact for a power of two."""
    outputs, inputs = shape
    codes, scales = {
        "FP8": (fp8_codes(*shape), scales_of()),
        "FP8_PER_CHANNEL_PER_TOKEN": (fp8_codes(*shape), scales_of(outputs, 1)),
        "FP8_PB_WO": (fp8_codes(*shape), scales_of(math.ceil(outputs / 128), 1, math.ceil(inputs / 128), 1)),
        "MXFP8": (fp8_codes(*shape), bytes_of(outputs, inputs // 32, low=110, high=130)),
        "W8A16": (bytes_of(*shape).view(torch.int8), scales_of(outputs, 1)),
        "NVFP4": (bytes_of(outputs, inputs // 2), bytes_of(outputs, inputs // 16, high=127).view(torch.float8_e4m3fn)),
    }[algorithm]
    parts = {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(0.3)}
    if algorithm == "NVFP4":
        parts["weight_scale_2"] = torch.tensor(2.0**-12)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, "exclude_modules": []}}
    made = converted(ModelOptConverter(settings), settings, parts)
    if scales.shape == (outputs, 1):
        made.parts["weight_scale"] = scales[:, 0]  # as ModelOpt writes it
    return made


def packed(codes, bits, per_word=None):
    """Each row of codes as one long integer, cut into words. With `per_word`, no code runs on into the next word."""
    starts = [i // per_word * 32 + i % per_word * bits if per_word else i * bits for i in range(codes.shape[1])]
    size = math.ceil((starts[-1] + bits) / 32) * 4
    rows = [sum(code << start for code, start in zip(row, starts, strict=True)) for row in codes.tolist()]
    return torch.tensor(np.array([np.frombuffer(row.to_bytes(size, "little"), "<i4") for row in rows]))


def gptq(bits=4, group_size=32, desc_act=False, layout="gptq", shape=SHAPE):
    """The weight comes from the codes before they are packed, since no light library reads this format."""
    outputs, inputs = shape
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    groups = groups[torch.randperm(inputs)] if desc_act else groups
    codes, zeros = torch.randint(0, 2**bits, shape), torch.randint(0, 2**bits, (int(groups.max()) + 1, outputs))
    scales = scales_of(*zeros.shape, dtype=torch.half)
    qzeros = packed(zeros, bits)
    if layout == "gptq":
        qzeros = packed((zeros - 1) % 8, 3) if bits == 3 else qzeros - packed(torch.ones_like(zeros), bits)
    parts = {"qweight": packed(codes, bits).T, "qzeros": qzeros, "scales": scales, "g_idx": groups.int()}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act}
    weight = (codes - zeros[groups].T) * scales[groups].T.float()
    return Quantized(settings | {"checkpoint_format": layout}, parts, weight)


def make_quantized(folder, maker, **changes):
    """A tiny model whose projections come from `maker(shape=...)`. Gives all of its weights as floats, by name."""
    path = make_checkpoint(folder, **changes) / "model.safetensors"
    weights, tensors = {name: x.clone() for name, x in load_file(path).items()}, {}
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            made = maker(shape=tuple(weight.shape))
            weights[name] = made.weight
            tensors |= made.tensors(name.removesuffix(".weight"))
        else:
            tensors[name] = weight
    save_file(tensors, path)
    if "producer" in made.settings:
        (folder / "hf_quant_config.json").write_text(json.dumps(made.settings))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": made.settings}))
    return {name: weight.numpy() for name, weight in weights.items()}
