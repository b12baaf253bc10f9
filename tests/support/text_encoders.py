"""Tiny seeded checkpoints of every family that encodes texts, and what transformers makes of them."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import byte_tokenizer
from tests.support.encoders import make_bert, save

_SIZES = {"hidden_size": 80, "max_position_embeddings": 400}
_TOKENS = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
FAMILIES = {
    "Roberta": _SIZES,
    "DistilBert": {"hidden_dim": 45, "max_position_embeddings": 400},
    "MPNet": _SIZES,
    "NomicBert": _SIZES,
    "ModernBert": _SIZES | _TOKENS | {"local_attention": 20, "classifier_pooling": "mean"},
    "Qwen3": _SIZES | {"num_key_value_heads": 1, "head_dim": 16},
}
YES, NO = b"yn"
_SAID = "messages | selectattr('role', 'eq', '{}') | map(attribute='content') | first | default('Judge.')"
QUESTION = "<s>{{ %s }} Q: {{ %s }} D: {{ %s }}<eot><think>" % tuple(map(_SAID.format, ("system", "query", "document")))  # noqa: UP031


def make_encoder(folder, family, head="Model", **changes):
    pooling = "lasttoken" if family == "Qwen3" else "mean_tokens"
    return make_bert(folder, family + head, pooling, length=400, **FAMILIES[family] | {"num_labels": 3} | changes)


def add_dense(folder, name, inputs, outputs, activation, bias=True):
    """Before the last module, which normalises."""
    (folder / name).mkdir()
    layer = torch.nn.Linear(inputs, outputs, bias)
    save_file({f"linear.{key}": x for key, x in layer.state_dict().items()}, folder / name / "model.safetensors")
    config = {"in_features": inputs, "out_features": outputs, "bias": bias, "activation_function": activation}
    (folder / name / "config.json").write_text(json.dumps(config))
    *modules, last = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "models.Dense", "path": name}, last]))


def through_dense(x, folder):
    own = {name: each.numpy() for name, each in load_file(folder / "model.safetensors").items()}
    x = x @ own["linear.weight"].T + own.get("linear.bias", 0)
    return np.tanh(x) if "Tanh" in (folder / "config.json").read_text() else x


def make_judge(folder, template=QUESTION, **changes):
    """A language model that ranks, as Qwen3-Reranker does."""
    (tokenizer := byte_tokenizer()).add_tokens(["<think>"])
    sizes = {"vocab_size": 264, "intermediate_size": 45, "num_hidden_layers": 2, "num_attention_heads": 5}
    (folder / "1_LogitScore").mkdir(parents=True)
    (folder / "chat_template.jinja").write_text(template)
    files = {
        "modules": [{"type": "base.Transformer"}, {"type": "cross_encoder.LogitScore", "path": "1_LogitScore"}],
        "1_LogitScore/config": {"true_token_id": YES, "false_token_id": NO},
    }
    config = transformers.Qwen3Config(**sizes, **FAMILIES["Qwen3"] | changes)
    return save(folder, transformers.Qwen3ForCausalLM, config, tokenizer, **files)


def their_output(folder, tokens):
    """[rows, width]: logits, or a normalised vector."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    with torch.no_grad():
        x = getattr(transformers, name).from_pretrained(folder)(torch.tensor([tokens]))[0][0].numpy()
    if name.endswith("CausalLM"):
        return x[-1:, [YES]] - x[-1:, [NO]]
    if name.endswith("Model"):
        x = x[-1] if name.startswith("Qwen3") else x.mean(0)
        return x[None] / np.linalg.norm(x)
    return np.atleast_2d(x)
