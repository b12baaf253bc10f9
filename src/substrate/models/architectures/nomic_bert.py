"""NomicBERT: a BERT with RoPE, SwiGLU and no biases. Nomic's own configs name its sizes as GPT-2's do."""

from typing import Literal

from substrate.graph.layers import add_segments, attention, embed, fused_linears, layer_norm, linear, rotate, silu
from substrate.models import heads
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import HeadSize, Layers, Positions, Positive, Size, head_size
from substrate.models.labels import Head
from substrate.models.network import Network
from substrate.models.rope import Rope, rope_angles


class Config(Head, frozen=True):
    vocab_size: Size = 30_528
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 12
    head_dim: HeadSize | None = None
    max_position_embeddings: Positions = 2048
    type_vocab_size: Size = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: Literal["silu"] = "silu"
    rope_parameters: Rope | None = None
    rope_scaling: Rope | None = None
    n_embd: Size | None = None
    n_inner: Size | None = None
    n_layer: Layers | None = None
    n_head: Size | None = None
    layer_norm_epsilon: Positive | None = None
    rotary_emb_base: Positive = 1000.0
    activation_function: Literal["swiglu"] = "swiglu"
    rotary_emb_fraction: float = 1.0
    rotary_emb_interleaved: Literal[False] = False
    rotary_emb_scale_base: None = None
    prenorm: Literal[False] = False
    parallel_block: Literal[False] = False
    causal: Literal[False] = False
    use_rms_norm: Literal[False] = False
    qkv_proj_bias: Literal[False] = False
    mlp_fc1_bias: Literal[False] = False
    mlp_fc2_bias: Literal[False] = False
    moe_every_n_layers: Literal[0] = 0


def build(config: Config, checkpoint: Checkpoint) -> Network:
    if config.rotary_emb_fraction != 1:
        raise ValueError("rotary_emb_fraction must be 1")
    width, count = config.n_embd or config.hidden_size, config.n_head or config.num_attention_heads
    size, epsilon = config.head_dim or head_size(width, count), config.layer_norm_epsilon or config.layer_norm_eps
    inner, rope = config.n_inner or config.intermediate_size, config.rope_scaling or config.rope_parameters or Rope()
    turn = rope_angles(rope, config.rotary_emb_base, size, config.max_position_embeddings)
    x = embed("nomic_bert.embeddings.word_embeddings", config.vocab_size, width)
    x = add_segments(x, "nomic_bert.embeddings.token_type_embeddings", config.type_vocab_size)
    x = layer_norm(x, "nomic_bert.emb_ln", epsilon)
    for index in range(config.n_layer or config.num_hidden_layers):
        name = f"nomic_bert.encoder.layers.{index}"
        queries, keys, values = fused_linears(x, f"{name}.attn.Wqkv", *[count * size] * 3)
        mixed = attention(rotate(queries, turn, size), rotate(keys, turn, size), values, size, "all")
        x = layer_norm(x + linear(mixed, f"{name}.attn.out_proj", width), f"{name}.norm1", epsilon)
        up, gate = (linear(x, f"{name}.mlp.{part}", inner) for part in ("fc11", "fc12"))
        x = layer_norm(x + linear(silu(gate) * up, f"{name}.mlp.fc2", width), f"{name}.norm2", epsilon)
    head = heads.pooler("nomic_bert.pooler.dense", "classifier")
    return heads.with_head(config, checkpoint, x, config.max_position_embeddings, head)
