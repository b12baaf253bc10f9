"""The configs of Llama-3.2-1B, Llama-3.1-8B and Llama-3.1-70B, for checkpoints with seeded weights."""

import json

from tokenizers import Tokenizer

from tests.support.checkpoints import byte_tokenizer


def _llama(width, inner, layers, heads, factor, **more):
    return {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "rope_scaling": {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    } | more


LLAMAS = {
    "1B": _llama(2048, 8192, 16, 32, 32.0, tie_word_embeddings=True),
    "8B": _llama(4096, 14_336, 32, 32, 8.0),
    "70B": _llama(8192, 28_672, 80, 64, 8.0),
}


def write_all_but_weights(folder, config):
    """Every token has a text, so that each is streamed as it is made."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads(byte_tokenizer().to_str())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {added["content"]: added["id"] for added in tokenizer["added_tokens"]}
    vocabulary |= {f"w{token}": token for token in range(len(vocabulary), config["vocab_size"])}
    Tokenizer.from_str(json.dumps(tokenizer)).save(str(folder / "tokenizer.json"))
