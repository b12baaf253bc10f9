"""Tiny checkpoints with seeded weights, so that most tests need no download."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from substrate.graph.ops import weights_of
from substrate.models.architectures import build_network
from substrate.models.checkpoint import Checkpoint

BOS, EOS, END_OF_TURN = 256, 257, 258
CONFIG = {
    "model_type": "llama",
    "vocab_size": 264,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "eos_token_id": EOS,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}>{% endif %}"
)
# What the reciter answers after ">". No byte of it repeats.
RECITAL = "Hi 🙂漢,wxEND!"

# Shapes that no vector, group, panel or tile divides.
ODD_SHAPES = {
    "ragged": {
        "vocab_size": 277,
        "hidden_size": 70,
        "intermediate_size": 45,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "wide heads": {
        "hidden_size": 300,
        "intermediate_size": 433,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 100,
        "tie_word_embeddings": True,
    },
    "four share": {"hidden_size": 288, "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 48},
}


def make_checkpoint(folder, seed=0, edit=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END_OF_TURN]}))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    random = np.random.default_rng(seed)
    tensors = {}
    for weight in weights_of(*build_network(Checkpoint.open(str(folder))).graphs):
        values = random.standard_normal(weight.whole.shape) / (np.sqrt(weight.inputs) if weight.shape[1:] else 5)
        tensors[weight.name] = (values + ("norm" in weight.name)).astype(np.float32)
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def make_reciter(folder, **changes):
    """Its layers add nothing, so each token alone decides the next: it says RECITAL, and ends its turn."""

    def edit(tensors):
        for name in tensors:
            if "o_proj" in name or "down_proj" in name:
                tensors[name] *= 0
        chain = [*b">", *RECITAL.encode(), END_OF_TURN]
        tensors["lm_head.weight"][chain[1:]] = 5 * tensors["model.embed_tokens.weight"][chain[:-1]]

    return make_checkpoint(folder, edit=edit, **changes)


def byte_tokenizer():
    """Token n is byte n. Like Llama's, it puts BOS before a text; like some, it was saved with truncation on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(character for character in alphabet if ord(character) > 255)
    spelling = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(spelling)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<eot>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.enable_truncation(100)
    return tokenizer
