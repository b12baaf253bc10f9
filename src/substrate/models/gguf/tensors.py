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
from substrate.models.stored import Stored, read_mapped

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"  # which go into the config
_MAX_EXPERTS = 1024
_NAME = re.compile(r"(?:blk\.(?P<layer>\d{1,4})\.)?(?P<module>.+)\.(?P<part>weight|bias)")

# Each module's name in a checkpoint. A layer's has a place for the layer's number.
_LAYER = {f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")}
_LAYER |= {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_LAYER |= {f"ffn_{x}_exps": f"mlp.experts.#.{x}_proj" for x in ("gate", "up", "down")}
_LAYER |= {"attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_LAYER |= {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "ffn_gate_inp": "mlp.gate"}
_OWN_LAYERS = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3": {
        "ffn_norm": "pre_feedforward_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}
_DECODER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BERT_LAYER = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_BERT = {
    "token_embd": "bert.embeddings.word_embeddings",
    "position_embd": "bert.embeddings.position_embeddings",
    "token_types": "bert.embeddings.token_type_embeddings",
    "token_embd_norm": "bert.embeddings.LayerNorm",
    "cls": "bert.pooler.dense",
    "cls.output": "classifier",
}


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    placed: Placed
    scale: float = 1.0  # NVFP4 has one for a whole tensor
    shift: float = 0.0  # Gemma's norms are stored with 1 added
    paired_rows: int = 0  # a head's size, if its halves are interleaved for a RoPE that turns neighbours


def entries_of(
    architecture: str, tensors: Mapping[str, Placed], head_size: int, read: Callable[[Placed], NDArray[np.float32]]
) -> dict[str, Entry]:
    """A tensor that has no place here may change the arithmetic, so it is refused."""
    entries = {}
    for name, placed in tensors.items():
        if name in ROPE_TENSORS or name.endswith((".scale", ".input_scale")):
            continue
        if not (parts := _NAME.fullmatch(name)) or not (module := _module(architecture, parts)):
            raise GgufError(f"it holds {name[:200]}, which is no part of {architecture} as it is served here")
        count = placed.shape[0] if "#" in module else 1
        scaled = tensors.get(name.removesuffix(".weight") + ".scale")
        if count > _MAX_EXPERTS or len(placed.shape) > 2 + ("#" in module) or (scaled and scaled.shape != (count,)):
            raise GgufError(f"{name} cannot have the shape {placed.shape}, or its scale has another")
        if "#" in module:
            placed = replace(placed, shape=placed.shape[1:])
        elif parts["part"] == "weight" and parts["module"] in ("token_types", "cls.output"):
            placed = replace(placed, shape=(1, *placed.shape)[-2:])  # a single row loses its axis
        is_paired = architecture == "llama" and parts["module"] in ("attn_q", "attn_k")
        if not placed.shape or (is_paired and (head_size % 2 or placed.shape[0] % head_size)):
            raise GgufError(f"{name} cannot have the shape {tensors[name].shape}")
        shift = -1.0 if architecture == "gemma3" and module.endswith("norm") else 0.0
        for expert, scale in enumerate(read(scaled).tolist() if scaled else [1.0] * count):
            if not math.isfinite(scale):
                raise GgufError(f"{name} is damaged: its scale is {scale}")
            own = replace(placed, start=placed.start + expert * placed.shape[0] * placed.row_bytes)
            entry = Entry(own, scale, shift, head_size * is_paired)
            entries[f"{module.replace('#', str(expert))}.{parts['part']}"] = entry
    return entries


def _module(architecture: str, parts: re.Match[str]) -> str | None:
    if parts["layer"] is None:
        return (_BERT if architecture == "bert" else _DECODER).get(parts["module"])
    layers, table = "model.layers", _LAYER | _OWN_LAYERS.get(architecture, {})
    if architecture == "bert":
        layers, table = "bert.encoder.layer", _BERT_LAYER
    return (own := table.get(parts["module"])) and f"{layers}.{parts['layer']}.{own}"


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
    numbers = np.arange(entry.placed.shape[0])[rows]
    if size := entry.paired_rows:
        numbers = numbers // size * size + numbers % (size // 2) * 2 + numbers % size // (size // 2)
    values = decode(owner, parts, entry.placed, numbers)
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
