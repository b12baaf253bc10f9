"""Llama 1 to 3, and the models of the same shape, such as SmolLM2."""

from typing import Literal

import msgspec

from substrate.graph.layers import attention, decoder, embed, linear, rms_norm, rotate, silu
from substrate.graph.ops import Tensor
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import HeadSize, Layers, Positions, Positive, Size
from substrate.models.network import Network
from substrate.models.rope import Rope, rope_angles


class Config(msgspec.Struct, frozen=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: HeadSize | None = None
    max_position_embeddings: Positions = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    architectures: list[Literal["LlamaForCausalLM", "LLaMAForCausalLM"]] | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def build(config: Config, _: Checkpoint) -> Network:
    x = layers(config, "model", embed("model.embed_tokens", config.vocab_size, config.hidden_size))
    logits = linear(x, "model.embed_tokens" if config.tie_word_embeddings else "lm_head", config.vocab_size)
    return Network("generate", decoder(logits, config.max_position_embeddings))


def layers(config: Config, name: str, x: Tensor) -> Tensor:
    rope = config.rope_scaling or config.rope_parameters or Rope()
    turn = rope_angles(rope, config.rope_theta, config.head_size, config.max_position_embeddings)
    for index in range(config.num_hidden_layers):
        layer = f"{name}.layers.{index}"
        normed = rms_norm(x, f"{layer}.input_layernorm", config.rms_norm_eps)
        x = x + self_attention(config, f"{layer}.self_attn", normed, turn)
        normed = rms_norm(x, f"{layer}.post_attention_layernorm", config.rms_norm_eps)
        x = x + feed_forward(config, f"{layer}.mlp", normed)
    return rms_norm(x, f"{name}.norm", config.rms_norm_eps)


def self_attention(config: Config, name: str, x: Tensor, turn: Tensor) -> Tensor:
    mixed = attention(*projections(config, name, x, turn), config.head_size, "earlier")
    return linear(mixed, f"{name}.o_proj", config.hidden_size, config.attention_bias)


def projections(config: Config, name: str, x: Tensor, turn: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    heads, size, bias = config.num_attention_heads, config.head_size, config.attention_bias
    kv_heads = config.num_key_value_heads or heads
    queries = rotate(linear(x, f"{name}.q_proj", heads * size, bias), turn)
    keys = rotate(linear(x, f"{name}.k_proj", kv_heads * size, bias), turn)
    return queries, keys, linear(x, f"{name}.v_proj", kv_heads * size, bias)


def feed_forward(config: Config, name: str, x: Tensor) -> Tensor:
    gate = linear(x, f"{name}.gate_proj", config.intermediate_size, config.mlp_bias)
    up = linear(x, f"{name}.up_proj", config.intermediate_size, config.mlp_bias)
    return linear(silu(gate) * up, f"{name}.down_proj", x.width, config.mlp_bias)
