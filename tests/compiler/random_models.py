"""Checkpoints whose every size comes from a seed, down to 1 and up to the largest head."""

import random

from tests.support.checkpoints import make_checkpoint

MODEL_TYPES = ["llama", "qwen3_moe", "gemma3_text", "bert", "phi3", "whisper", "mistral", "qwen2"]


def make_random_model(folder, seed):
    """Seeds take the architectures in turn."""
    chance, model_type = random.Random(seed), MODEL_TYPES[seed % len(MODEL_TYPES)]

    def size(most):
        return chance.choice([1, 2, 31, 32, 33, *(chance.randint(1, most) for _ in range(5))])

    head = chance.choice([2, 6, 14, 16, 18, 30, 34, 80, 130, 258, 512])
    kv_heads = chance.randint(1, 3 if head < 200 else 1)
    sharing = chance.choice([1, 2, 3, 5, 7, 13] if head < 100 else [1, 2])
    config = {
        "model_type": model_type,
        "vocab_size": size(600),
        "hidden_size": size(150),
        "intermediate_size": size(300),
        "num_hidden_layers": chance.randint(1, 3),
        "num_attention_heads": kv_heads * sharing,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "max_position_embeddings": chance.choice([2, 17, 129, 700, 700]),
        "tie_word_embeddings": chance.random() < 0.5,
        "sliding_window": chance.choice([1, 2, 15, 16, 17, 127, 129]),
        "use_sliding_window": chance.random() < 0.5,
        "max_window_layers": 1,
        "sliding_window_pattern": 2,
    }
    odd_head, experts = head - chance.randint(0, 1), size(40)
    factors = {"short_factor": [1.0] * (head // 4 or 1), "long_factor": [7.0] * (head // 4 or 1)}
    own = {
        "llama": {"attention_bias": True, "mlp_bias": True},
        "qwen3_moe": {
            "num_experts": experts,
            "num_experts_per_tok": chance.randint(1, min(experts, 9)),
            "moe_intermediate_size": size(70),
            "norm_topk_prob": chance.random() < 0.5,
        },
        "phi3": {
            "partial_rotary_factor": (2 * (head // 4 or 1) + 0.5) / (head + 0.5),
            "original_max_position_embeddings": 9,
            "rope_scaling": {"type": "longrope", **factors},
        },
        "bert": {"hidden_size": kv_heads * odd_head, "num_attention_heads": kv_heads, "type_vocab_size": kv_heads},
        "whisper": {
            "d_model": kv_heads * odd_head,
            "num_mel_bins": size(90),
            "max_source_positions": 1 + size(150),
            **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
            **{f"{part}_attention_heads": kv_heads for part in ("encoder", "decoder")},
            **{f"{part}_ffn_dim": size(70) for part in ("encoder", "decoder")},
        },
    }
    return make_checkpoint(folder, seed, **config | own.get(model_type, {}))
