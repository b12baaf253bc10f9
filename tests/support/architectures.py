"""Tiny seeded checkpoints of Llama's relatives, made and saved by transformers. `bf16` holds their weights exactly."""

import json

import torch
import transformers

from tests.support.checkpoints import BOS, EOS, TEMPLATE, byte_tokenizer

SIZES = {
    "vocab_size": 264,
    "hidden_size": 72,
    "intermediate_size": 45,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
SHORT_LENGTH = 80
FACTORS = {"short_factor": [1 + i / 10 for i in range(6)], "long_factor": [1.0 + i * i for i in range(6)]}
WINDOW = {"use_sliding_window": True, "sliding_window": 21}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {
    "head_dim": 20,
    "query_pre_attn_scalar": 7,
    "sliding_window": 37,
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_parameters": {
        FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    },
}
# Between them, these use every kernel that Llama does not.
SETTINGS = {
    "qwen2": {},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 21, "head_dim": 24},
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "phi3": {
        "hidden_size": 64,
        "sliding_window": 150,
        "original_max_position_embeddings": SHORT_LENGTH,
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75, **FACTORS},
    },
    "qwen3_moe": {
        "head_dim": 16,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}


def save_model(folder, model_type, edit=None, original_format=True, **changes):
    settings = json.loads(json.dumps(SIZES | SETTINGS.get(model_type, {}) | changes))  # transformers writes into it
    if model_type == "gemma3":
        tied = settings.get("tie_word_embeddings", True)
        settings = {"text_config": settings, "vision_config": _VISION, "tie_word_embeddings": tied}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for name, parameter in model.named_parameters():
        gain = "norm" in name and "gemma" not in model_type
        torch.nn.init.normal_(parameter, float(gain), 0.3 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5)
    if edit:
        with torch.no_grad():
            edit(model)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=original_format)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": TEMPLATE}))
    return folder


def rewrite_config(folder, without=(), **changes):
    """Of the text model, wherever that is."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for name in without:
        del text[name]
    text |= changes
    (folder / "config.json").write_text(json.dumps(config))


def their_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def their_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()
