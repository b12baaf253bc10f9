"""Tiny seeded checkpoints of Qwen3.5, Gemma 4, gpt-oss and the models that see, made and saved by transformers. Their
heads and their patterns of layers are those of the released models."""

import functools
import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import BOS, EOS, byte_tokenizer

TOLERANCE = {"bf16": 0.004, "int8": 0.12, "int4": 0.7}
OPENING, IMAGE, CLOSING, PADDING = 259, 260, 261, 262
SLIDING, FULL = "sliding_attention", "full_attention"
_SIZES = {
    "vocab_size": 264,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": PADDING,
}
_DENSE = {"intermediate_size": 96}
_QWEN = _SIZES | {
    "num_hidden_layers": 4,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_QWEN_VL = _SIZES | _DENSE | {"num_hidden_layers": 3, "head_dim": 128}
_QWEN_VL["rope_parameters"] = {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
_QWEN_VISION = {"depth": 3, "hidden_size": 128, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN_VISION["num_position_embeddings"] = 36
_QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": 263}
_QWEN_TOKENS |= {"vision_start_token_id": OPENING, "vision_end_token_id": CLOSING}
_GEMMA = _SIZES | _DENSE | {"sliding_window": 37, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 264}
_GEMMA_DENSE = _GEMMA | {
    "num_hidden_layers": 6,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_GEMMA_EXPERTS = _GEMMA_DENSE | {
    "num_hidden_layers": 3,
    "enable_moe_block": True,
    "layer_types": [SLIDING] * 2 + [FULL],
}
_GEMMA_EXPERTS |= {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
_GEMMA_SMALL = _GEMMA | {
    "num_hidden_layers": 6,
    "num_key_value_heads": 1,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
_GEMMA_VISION = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4_VISION = _GEMMA_VISION | {"num_key_value_heads": 2, "position_embedding_size": 256}
_GEMMA4_TOKENS = {"image_token_id": IMAGE, "boi_token_id": OPENING, "eoi_token_id": CLOSING, "video_token_id": 263}
_GPT_OSS = _SIZES | {"num_hidden_layers": 2, "intermediate_size": 64, "max_position_embeddings": 131_072}
_GPT_OSS |= {"num_local_experts": 8, "num_experts_per_tok": 4, "swiglu_limit": 1.5}

TEXT = {
    "qwen3_5": ("qwen3_5_text", _QWEN | _DENSE),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN | _QWEN_EXPERTS),
    "gemma4": ("gemma4_text", _GEMMA_DENSE),
    "gemma4_moe": ("gemma4_text", _GEMMA_EXPERTS),
    "gemma4_small": ("gemma4_text", _GEMMA_SMALL),
    "gpt_oss": ("gpt_oss", _GPT_OSS),
}
SEEING = {
    "qwen3_5": ("qwen3_5", {"text_config": _QWEN | _DENSE, "vision_config": _QWEN_VISION} | _QWEN_TOKENS),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        {"text_config": _QWEN | _QWEN_EXPERTS, "vision_config": _QWEN_VISION} | _QWEN_TOKENS,
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {"text_config": _QWEN_VL, "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}} | _QWEN_TOKENS,
    ),
    "gemma3": (
        "gemma3",
        {
            "text_config": _SIZES
            | _DENSE
            | {"num_hidden_layers": 3, "sliding_window": 37, "sliding_window_pattern": 3},
            "vision_config": _GEMMA_VISION | {"image_size": 112, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            "image_token_index": IMAGE,
            "boi_token_index": OPENING,
            "eoi_token_index": CLOSING,
        },
    ),
    "gemma4": (
        "gemma4",
        {"text_config": _GEMMA_DENSE, "vision_config": _GEMMA4_VISION | {"standardize": True}} | _GEMMA4_TOKENS,
    ),
    "gemma4_small": (
        "gemma4",
        {"text_config": _GEMMA_SMALL, "vision_config": _GEMMA4_VISION | {"use_clipped_linears": True}} | _GEMMA4_TOKENS,
    ),
}
_HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
_MARKS = {"gemma3": "<boi>", "gemma4": "<img>"}


@functools.cache
def seeded_family(family, sees=False):
    """A folder that tests share, and leave as it is."""
    return save_family(Path(tempfile.mkdtemp(dir=_shared_folder().name)), family, sees)


@functools.cache
def _shared_folder():
    return tempfile.TemporaryDirectory(prefix="substrate-families-")


def save_family(folder, family, sees=False, edit=None, **changes):
    """`changes` are to the text model's config."""
    model_type, settings = json.loads(json.dumps((SEEING if sees else TEXT)[family]))  # transformers writes into it
    settings.get("text_config", settings).update(changes)
    torch.manual_seed(0)
    model = _kind(sees).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.copy_(_seeded(name, tensor, model_type))
        if edit:
            edit(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    (tokenizer := byte_tokenizer()).add_special_tokens(["<boi>", "<img>", "<eoi>", "<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _template(_MARKS.get(model_type, "<boi><img><eoi>"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": template}))
    if sees:
        their_processor(model_type).save_pretrained(folder)
    return folder


def add_draft_head(folder):
    """Qwen3.5's multi-token head, which transformers neither makes nor saves."""
    tensors = load_file(folder / "model.safetensors")
    (last,) = {name.split("self_attn")[0] for name in tensors if "self_attn" in name}
    shapes = {name.replace(last, "mtp.layers.0."): x for name, x in tensors.items() if name.startswith(last)}
    norm = shapes["mtp.layers.0.input_layernorm.weight"]
    shapes |= {f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    shapes["mtp.fc.weight"] = torch.empty(len(norm), 2 * len(norm))
    torch.manual_seed(1)
    tensors |= {name: _seeded(name, x.float(), "qwen3_5").bfloat16() for name, x in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def their_family(folder):
    return _kind((folder / "preprocessor_config.json").exists()).from_pretrained(folder, dtype=torch.float32)


def their_processor(model_type):
    if model_type == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 112, "width": 112}, **_HALVES)
    if model_type == "gemma4":
        return transformers.Gemma4ImageProcessorPil(max_soft_tokens=70)
    size = {"shortest_edge": 4 * 32**2, "longest_edge": 200 * 32**2}
    return transformers.Qwen2VLImageProcessorPil(patch_size=16, size=size, **_HALVES)


def _kind(sees):
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _seeded(name, tensor, model_type):
    noise = torch.randn(tensor.shape)
    if name.endswith(("_min", "_max")):
        return noise / 10 + (1.5 if name.endswith("_max") else -1.5)
    if name.endswith("A_log"):  # some heads forget in a few rows, and some in hundreds
        return torch.linspace(-5, 0, len(tensor))
    if name.endswith(("_scale", ".scale", "layer_scalar")):
        return 1 + noise / 5
    if "norm" in name and name.endswith("weight"):
        is_text = not any(word in name for word in ("vision_tower", "visual", "linear_attn"))
        gain = float(not (is_text and model_type.startswith(("qwen3_5", "gemma3"))))
        # Gemma 4 does not scale its scores, and leaves that to these.
        return (gain + 0.3 * noise) / (
            3 if model_type.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")) else 1
        )
    if tensor.ndim == 1 or "bias" in name:
        return noise * (2 if "sinks" in name else 0.3)
    return noise / (tensor[0].numel() if tensor.ndim > 3 else tensor.shape[-1]) ** 0.5


def _template(image):
    parts = (
        "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}" + image + "{% endif %}{% endfor %}"
    )
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    turns = "{% for m in messages %}{{ m.role }}: " + content + "<eot>{% endfor %}"
    return "{{ bos_token }}" + turns + "{% if add_generation_prompt %}>{% endif %}"
