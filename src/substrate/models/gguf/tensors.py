"""A GGUF file's tensors, under transformers' names and as they were before llama.cpp's converter rearranged them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from substrate.models.gguf.header import GgufError, Placed
from substrate.models.gguf.names import EXPERT, original_names
from substrate.models.stored import Stored, read_mapped

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"  # which go into the config
_MAX_EXPERTS = 1024
_SINGLE_ROWS = "token_type_embeddings.weight", "classifier.weight", "shared_expert_gate.weight"  # which lose an axis
_NORMS_PLUS_ONE = "gemma3", "qwen35", "qwen35moe"
_KEYS_OR_VALUES = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_")


class Tiled(msgspec.Struct, frozen=True):
    """A DeltaNet's heads of values. A checkpoint has those of one head of keys together; a GGUF file takes one of each
    in turn."""

    key_heads: int
    size: int  # of a head
    first: int = 0  # what comes before is queries and keys
    axis: int = 0

    def places(self, length: int) -> NDArray[np.intp]:
        heads = np.arange(self.first, length).reshape(-1, self.key_heads, self.size).swapaxes(0, 1)
        return np.concatenate([np.arange(self.first), heads.ravel()])


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    placed: Placed
    scale: float = 1.0  # NVFP4 has one for a whole tensor
    shift: float = 0.0  # some architectures' norms are stored with 1 added
    paired_rows: int = 0  # a head's size, if its halves are interleaved for a RoPE that turns neighbours
    tiled: Tiled | None = None
    is_decay: bool = False  # stored as -exp(A_log)


def entries_of(
    architecture: str,
    tensors: Mapping[str, Placed],
    config: Mapping[str, Any],
    read: Callable[[Placed], NDArray[np.float32]],
) -> dict[str, Entry]:
    """A tensor that has no place here may change the arithmetic, so it is refused."""
    entries, layers = {}, config["num_hidden_layers"]
    originals = {name: original_names(architecture, name, layers) for name in tensors}
    for name, placed in tensors.items():
        if not (names := originals[name]):
            if name in ROPE_TENSORS or name.endswith((".scale", ".input_scale")):
                continue
            raise GgufError(f"it holds {name[:200]}, which is no part of {architecture} as it is served here")
        # Gemma 4's layers that take others' keys and values may still have weights for their own.
        if (found := _KEYS_OR_VALUES.match(names[0])) and (
            0 < layers - int(found[1]) <= config.get("num_kv_shared_layers", 0)
        ):
            continue
        scale_name = name.removesuffix(".weight") + ".scale"
        scaled = None if originals.get(scale_name) else tensors.get(scale_name)
        try:
            pieces = _of_each_expert(placed) if EXPERT in names[0] else [placed]
            if scaled and scaled.shape != (len(pieces),):
                raise GgufError(f"{name} cannot have the shape {placed.shape}, or its scale has another")
            for expert, scale in enumerate(read(scaled).tolist() if scaled else [1.0] * len(pieces)):
                if not math.isfinite(scale):
                    raise GgufError(f"{name} is damaged: its scale is {scale}")
                for own, part in zip(names, _parted(pieces[expert], names, config), strict=True):
                    entries[own.replace(EXPERT, str(expert))] = _entry(architecture, own, part, scale, config)
        except _ShapeError:
            raise GgufError(f"{name} cannot have the shape {placed.shape}") from None
    return entries


class _ShapeError(Exception):
    pass


def _of_each_expert(placed: Placed) -> list[Placed]:
    if len(placed.shape) < 2 or placed.shape[0] > _MAX_EXPERTS:
        raise _ShapeError
    size = math.prod(placed.shape[1:-1]) * placed.row_bytes
    return [replace(placed, shape=placed.shape[1:], start=placed.start + x * size) for x in range(placed.shape[0])]


def _parted(placed: Placed, names: Sequence[str], config: Mapping[str, Any]) -> list[Placed]:
    """Two that are stored as one have as many rows, but for a DeltaNet's first projection and its gate."""
    if len(names) == 1:
        return [placed]
    if len(placed.shape) != 2:
        raise _ShapeError
    rows, columns = placed.shape
    first = (rows + (_queries_and_keys(config) if "in_proj_qkv" in names[0] else 0)) // 2
    if not 0 < first < rows:
        raise _ShapeError
    second = replace(placed, shape=(rows - first, columns), start=placed.start + first * placed.row_bytes)
    return [replace(placed, shape=(first, columns)), second]


def _entry(architecture: str, name: str, placed: Placed, scale: float, config: Mapping[str, Any]) -> Entry:
    if len(shape := placed.shape) not in (1, 2):
        raise _ShapeError
    if name.endswith(_SINGLE_ROWS):
        shape = (1, *shape)[-2:]
    elif name.endswith("conv1d.weight") and len(shape) == 2:
        shape = shape[0], 1, shape[1]
    paired = config["head_dim"] if architecture == "llama" and re.search(r"\.[qk]_proj\.", name) else 0
    if paired and (paired % 2 or shape[0] % paired):
        raise _ShapeError
    if tiled := _tiled(name, config):
        length = (*shape, 0)[tiled.axis] - tiled.first
        if length <= 0 or length % (tiled.key_heads * tiled.size):
            raise _ShapeError
    has_one_added = architecture in _NORMS_PLUS_ONE and "norm" in name and "linear_attn" not in name
    return Entry(replace(placed, shape=shape), scale, -1.0 * has_one_added, paired, tiled, name.endswith("A_log"))


def _tiled(name: str, config: Mapping[str, Any]) -> Tiled | None:
    if not (module := name.partition(".linear_attn.")[2].partition(".")[0]) or module == "norm":
        return None
    heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    match module:
        case "in_proj_qkv" | "conv1d":
            return Tiled(heads, size, _queries_and_keys(config))
        case "in_proj_z":
            return Tiled(heads, size)
        case "out_proj":
            return Tiled(heads, size, axis=1)
    return Tiled(heads, 1)


def _queries_and_keys(config: Mapping[str, Any]) -> int:
    return int(2 * config["linear_num_key_heads"] * config["linear_key_head_dim"])


def code_bits_of(tensors: Mapping[str, Placed]) -> int | None:
    """Of most of the layers' weights. A type's name has them, as Q4_K and IQ4_XS do."""
    weights = Counter[int | None]()
    for name, placed in tensors.items():
        digit = re.search(r"(?:Q|FP)(\d)", placed.type)
        weights[int(digit[1]) if digit else None] += math.prod(placed.shape) * name.startswith("blk.")
    return max(weights, key=weights.__getitem__, default=None)


def stored_of(owner: str, parts: Sequence[Path], entry: Entry) -> Stored:
    return Stored(entry.placed.shape, "F32", partial(_read, owner, parts, entry))


def _read(owner: str, parts: Sequence[Path], entry: Entry, rows: Any) -> NDArray[np.float32]:
    shape, tiled = entry.placed.shape, entry.tiled
    numbers = (tiled.places(shape[0]) if tiled and not tiled.axis else np.arange(shape[0]))[rows]
    if size := entry.paired_rows:
        numbers = numbers // size * size + numbers % (size // 2) * 2 + numbers % size // (size // 2)
    values = decode(owner, parts, entry.placed, numbers)
    if tiled and tiled.axis:
        values = values[:, tiled.places(shape[1])]
    if entry.is_decay:
        with np.errstate(all="ignore"):
            values = np.log(-values)
    return (
        values if (entry.scale, entry.shift) == (1, 0) else values * np.float32(entry.scale) + np.float32(entry.shift)
    )


def decode(owner: str, parts: Sequence[Path], placed: Placed, rows: Any = ...) -> NDArray[np.float32]:
    import gguf

    shape, is_matrix = (*placed.shape[:-1], placed.row_bytes), len(placed.shape) > 1
    blocks = read_mapped(owner, parts[placed.part], placed.start, np.uint8, shape, rows if is_matrix else ...)
    with np.errstate(all="ignore"):  # what is damaged is found by its values
        values = np.asarray(gguf.quants.dequantize(np.array(blocks), gguf.GGMLQuantizationType[placed.type]))
    return values if is_matrix else values[rows]
