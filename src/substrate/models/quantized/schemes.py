"""The ways of quantising that a checkpoint's config names, whichever library wrote it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from substrate.core.errors import SetupError
from substrate.models.stored import FLOAT_TYPES

EXPONENT_TYPES = ("U8", "F8_E8M0")  # a scale of either type is a power of two, stored as its exponent plus 127
WHOLE = -1  # as a side of a block: all of the matrix's rows or columns
_INSTEAD = "name the bf16 original, or an FP8, NVFP4, MXFP4, AWQ, GPTQ or compressed-tensors copy of it"
_Size = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True, slots=True)
class Scheme:
    """A weight is (code - zero point) × scale. The weights of a block share a scale and a zero point."""

    kind: Literal["fp8", "fp4", "int", "packed", "gptq", "awq"]
    bits: int
    block: tuple[int, int]  # rows, columns
    scale_types: tuple[str, ...] = FLOAT_TYPES
    needs_zeros: bool = False
    needs_order: bool = False  # a tensor says which block each column belongs to
    global_scale: bool = False  # the scales are themselves scaled
    zeros_less_one: bool = False  # as in the first version of GPTQ's format


def code_bits(owner: str, settings: Any) -> int:
    """How precise most weights are, as integers of so many bits: 16 if the config quantises none of them."""
    if not (schemes := schemes_of(owner, settings)):
        return 16
    return 6 if schemes[0].kind == "fp8" else schemes[0].bits


def schemes_of(owner: str, settings: Any) -> list[Scheme]:
    """The scheme of most weights comes first."""
    try:
        settings = msgspec.convert(settings, dict[str, Any])
        method = settings.get("quant_method")
        if method is None and ("quantization" in settings or "quant_algo" in settings):
            method = "modelopt"
        name = str(method).lower()
        name = "modelopt" if name.startswith("modelopt") else name
        _require(name in _METHODS, "quant_method", method)
        for field in _CHANGE_THE_PRODUCT:
            _require(not settings.get(field), field, settings.get(field))
        return list(dict.fromkeys(_METHODS[name](settings)))
    except _UnsupportedError as error:
        raise SetupError(f"{owner}: quantisation with {error} is not supported; {_INSTEAD}") from None
    except msgspec.ValidationError as error:
        raise SetupError(f"{owner}: its quantisation settings cannot be read ({error}); {_INSTEAD}") from error


class _UnsupportedError(Exception):
    pass


def _require(supported: bool, field: str, value: object) -> None:
    if not supported:
        raise _UnsupportedError(field if isinstance(value, dict) else f"{field} {value!r:.60}")


def _grouped(size: int | None) -> tuple[int, int]:
    _require(size is not None and (size > 0 or size == WHOLE), "group_size", size)
    return 1, size or WHOLE


def _commonest_first(targets: dict[Scheme, list[str]]) -> list[Scheme]:
    """A scheme for every Linear has most weights, or else the one that names the most feed-forward modules."""

    def share(scheme: Scheme) -> tuple[bool, int, int]:
        feed_forward = sum(any(word in name for word in ("mlp", "experts", "up_proj")) for name in targets[scheme])
        return "Linear" in targets[scheme], feed_forward, scheme.bits

    return sorted(targets, key=share, reverse=True)


_FP8_TENSOR, _FP8_CHANNEL = Scheme("fp8", 8, (WHOLE, WHOLE)), Scheme("fp8", 8, (1, WHOLE))
_MXFP8, _MXFP4 = Scheme("fp8", 8, (1, 32), EXPONENT_TYPES), Scheme("fp4", 4, (1, 32), EXPONENT_TYPES)
_NVFP4 = Scheme("fp4", 4, (1, 16), ("F8_E4M3",), global_scale=True)


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"


def _fp8(settings: dict[str, Any]) -> list[Scheme]:
    """Where no block size is given, transformers assumes 128 × 128, and vLLM a scale for each tensor or row."""
    config = msgspec.convert(settings, _Fp8)
    _require(config.fmt == "e4m3", "fmt", config.fmt)
    _require(config.expert_dtype == "fp8", "expert_dtype", config.expert_dtype)
    blocks = Scheme("fp8", 8, config.weight_block_size or (128, 128), FLOAT_TYPES + EXPONENT_TYPES)
    return [blocks, _FP8_TENSOR] if config.weight_block_size else [_FP8_TENSOR, _FP8_CHANNEL, blocks]


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None
    desc_act: bool | None = None


class _Words(msgspec.Struct):
    """GPTQ and AWQ pack codes into 32-bit words. Their libraries have three names for the setting of the layout."""

    bits: int = 4
    group_size: int = 128
    desc_act: bool | None = False
    zero_point: bool = True
    format: str | None = None
    checkpoint_format: str | None = None
    version: str | None = None
    backend: str | None = None
    pack_dtype: str = "int32"
    dynamic: dict[str, _Override | bool] | None = None  # by patterns of module names
    meta: dict[str, Any] | None = None

    def variants(self, bits: tuple[int, ...]) -> list[tuple[int, tuple[int, int], bool]]:
        """The bits, block and activation order of most modules, and then of those that have their own."""
        _require(self.pack_dtype == "int32", "pack_dtype", self.pack_dtype)
        _require(not (rotation := (self.meta or {}).get("rotation")), "rotation", rotation)
        variants = []
        for own in (_Override(), *(x for x in (self.dynamic or {}).values() if isinstance(x, _Override))):
            _require((own.bits or self.bits) in bits, "bits", own.bits or self.bits)
            ordered = bool(self.desc_act if own.desc_act is None else own.desc_act)
            variants.append((own.bits or self.bits, _grouped(own.group_size or self.group_size), ordered))
        return variants


def _gptq(settings: dict[str, Any]) -> list[Scheme]:
    config = msgspec.convert(settings, _Words)
    layout = (config.checkpoint_format or config.format or "gptq").lower()
    _require(layout in ("gptq", "gptq_v2"), "the GPTQ format", layout)
    return [
        Scheme("gptq", bits, block, needs_zeros=True, needs_order=ordered, zeros_less_one=layout == "gptq")
        for bits, block, ordered in config.variants((2, 3, 4, 8))
    ]


def _awq(settings: dict[str, Any]) -> list[Scheme]:
    config = msgspec.convert(settings, _Words)
    for layout in (config.version, config.checkpoint_format, config.format):
        _require(layout is None or layout.lower() == "gemm", "the AWQ format", layout)
    _require(config.backend != "llm-awq", "backend", config.backend)
    return [Scheme("awq", bits, block, needs_zeros=config.zero_point) for bits, block, _ in config.variants((4,))]


class _Algorithm(msgspec.Struct):
    quant_algo: str | None
    group_size: _Size | None = None

    def scheme(self) -> Scheme:
        fp8_blocks = Scheme("fp8", 8, (self.group_size or 128,) * 2)
        known = {"FP8": _FP8_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": _FP8_CHANNEL, "MXFP8": _MXFP8}
        known |= dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), fp8_blocks)
        known |= dict.fromkeys(("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"), _NVFP4)
        known |= dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), Scheme("int", 8, (1, WHOLE)))
        _require((name := str(self.quant_algo).upper()) in known, "quant_algo", self.quant_algo)
        _require(known[name] != _NVFP4 or self.group_size in (None, 16), "NVFP4 and group_size", self.group_size)
        return known[name]


class _ModelOpt(_Algorithm):
    quantized_layers: dict[str, _Algorithm] | None = None


def _modelopt(settings: dict[str, Any]) -> list[Scheme]:
    config = msgspec.convert(settings.get("quantization", settings), _ModelOpt)
    if config.quant_algo != "MIXED_PRECISION":
        return [config.scheme()] if config.quant_algo else []
    _require(bool(config.quantized_layers), "no quantized_layers for", config.quant_algo)
    targets: dict[Scheme, list[str]] = {}
    for name, algorithm in (config.quantized_layers or {}).items():
        targets.setdefault(algorithm.scheme(), []).append(name)
    return _commonest_first(targets)


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None
    actorder: str | bool | None = None

    def block(self) -> tuple[int, int]:
        strategy = self.strategy or ("tensor" if self.group_size is None else "group")
        if strategy in ("group", "tensor_group"):
            return _grouped(self.group_size)
        if strategy == "block" and self.block_structure:
            return self.block_structure
        _require(strategy in ("tensor", "channel"), "strategy", strategy)
        return WHOLE if strategy == "tensor" else 1, WHOLE

    def scheme(self, layout: str) -> Scheme:
        fixed = {"nvfp4-pack-quantized": _NVFP4, "mxfp4-pack-quantized": _MXFP4, "mxfp8-quantized": _MXFP8}
        plain = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
        _require(layout in (*fixed, *plain), "the format", layout)
        bits, block, what = self.num_bits, self.block(), f"{self.num_bits}-bit weights of the type"
        ordered = self.actorder in (True, "group", "dynamic") and block[1] != WHOLE
        if self.type == "int" and layout in plain:
            _require(1 <= bits <= 8, what, self.type)
            kind: Literal["packed", "int"] = "packed" if layout == "pack-quantized" else "int"
            return Scheme(kind, bits, block, needs_zeros=not self.symmetric, needs_order=ordered)
        scheme = fixed.get(layout, Scheme("fp8", 8, block, needs_order=ordered))
        _require(self.type == "float" and bits == scheme.bits and layout != "pack-quantized", what, self.type)
        _require(block == scheme.block, f"{layout} and group_size", self.group_size)
        _require(ordered == scheme.needs_order, f"{layout} and actorder", self.actorder)
        _require(self.symmetric, "float weights and symmetric", self.symmetric)
        return scheme


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: _Weights | None = None
    format: str | None = None


class _CompressedTensors(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str = "fakequant"
    sparsity_config: dict[str, Any] | None = None


def _compressed_tensors(settings: dict[str, Any]) -> list[Scheme]:
    config = msgspec.convert(settings, _CompressedTensors)
    sparse = (config.sparsity_config or {}).get("format", "dense")  # a dense one stores its zeros as other weights
    _require(sparse == "dense", "the sparsity format", sparse)
    targets: dict[Scheme, list[str]] = {}
    for group in (config.config_groups or {}).values():
        if group.weights:
            targets.setdefault(group.weights.scheme(group.format or config.format), []).extend(group.targets)
    return _commonest_first(targets)


_METHODS: dict[str, Callable[[dict[str, Any]], list[Scheme]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: [_FP8_CHANNEL],
    "mxfp8": lambda _: [_MXFP8],
    "mxfp4": lambda _: [_MXFP4],
    "gptq": _gptq,
    "awq": _awq,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
# With one of these set, the tensors can look like those of a supported format, and yet stand for other weights.
_CHANGE_THE_PRODUCT = (
    "transform_config",
    "moe_sparsity_config",
    "rotation",
    "adapter",
    "is_marlin_format",
    "weight_scale_semantics",
)
