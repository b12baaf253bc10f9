"""Gemma 3. Most layers attend through a window, with a RoPE of their own, and every block lies between two norms."""

from typing import Literal

import msgspec

from substrate.graph.layers import attention, decoder, embed, gelu, linear, overlay, rms_norm, rotate, scale
from substrate.graph.ops import Tensor
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Gelu, HeadSize, Layers, LayerType, Positions, Positive, Size, Window, layer_windows
from substrate.models.network import Network
from substrate.models.rope import Rope, rope_angles


class Config(msgspec.Struct, frozen=True):
    """The larger checkpoints leave out whatever has its default."""

    vocab_size: Size = 262_208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: HeadSize = 256
    max_position_embeddings: Positions = 131_072
    rms_norm_eps: Positive = 1e-6
    hidden_activation: Gelu = "gelu_pytorch_tanh"
    attention_bias: bool = False
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window: Window | None = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[LayerType] | None = None
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: dict[LayerType, Rope | None] | None = None
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False
    per_layer_config: None = None
    architectures: list[Literal["Gemma3ForCausalLM"]] | None = None


def build(config: Config, _: Checkpoint) -> Network:
    return language_model(config, "")


def language_model(config: Config, prefix: str, image_token: int = 0, image_rows: int = 0) -> Network:
    name, every = f"{prefix}model", config.sliding_window_pattern
    windows = layer_windows(
        config.num_hidden_layers, config.sliding_window, config.layer_types, lambda i: (i + 1) % every > 0
    )
    near, far = turns(config)
    x = scale(embed(f"{name}.embed_tokens", config.vocab_size, config.hidden_size), config.hidden_size**0.5)
    x = overlay(x, image_token) if image_rows else x
    for index, window in enumerate(windows):
        layer = f"{name}.layers.{index}"
        y = norm(config, f"{layer}.input_layernorm", x)
        y = self_attention(config, f"{layer}.self_attn", y, near if window else far, window, bool(image_rows))
        x = x + norm(config, f"{layer}.post_attention_layernorm", y)
        y = feed_forward(config, f"{layer}.mlp", norm(config, f"{layer}.pre_feedforward_layernorm", x))
        x = x + norm(config, f"{layer}.post_feedforward_layernorm", y)
    head = f"{name}.embed_tokens" if config.tie_word_embeddings else f"{prefix}lm_head"
    logits = linear(norm(config, f"{name}.norm", x), head, config.vocab_size)
    return Network("generate", decoder(logits, config.max_position_embeddings, image_rows=image_rows))


def turns(config: Config) -> tuple[Tensor, Tensor]:
    """For the layers with a window, and for the others."""
    ropes, sizes = config.rope_parameters or {}, (config.head_dim, config.max_position_embeddings)
    near, far = ropes.get("sliding_attention") or Rope(), ropes.get("full_attention") or Rope()
    theta, far = far.rope_theta or config.rope_theta, config.rope_scaling or far
    if any(rope.partial_rotary_factor not in (None, 1) or rope.scaling == "longrope" for rope in (near, far)):
        raise ValueError("neither partial_rotary_factor nor longrope is supported in this architecture")
    return rope_angles(near, config.rope_local_base_freq, *sizes), rope_angles(far, theta, *sizes)


def norm(config: Config, name: str, x: Tensor, head_size: int | None = None) -> Tensor:
    return rms_norm(x, name, config.rms_norm_eps, head_size, plus_one=True)


def self_attention(config: Config, name: str, x: Tensor, turn: Tensor, window: int, sees_images: bool) -> Tensor:
    size, bias = config.head_dim, config.attention_bias
    queries = linear(x, f"{name}.q_proj", config.num_attention_heads * size, bias)
    keys, values = (linear(x, f"{name}.{part}_proj", config.num_key_value_heads * size, bias) for part in "kv")
    queries = rotate(norm(config, f"{name}.q_norm", queries, size), turn, size)
    keys = rotate(norm(config, f"{name}.k_norm", keys, size), turn, size)
    mixed = attention(
        queries, keys, values, size, "images" if sees_images else "earlier", window, config.query_pre_attn_scalar**-0.5
    )
    return linear(mixed, f"{name}.o_proj", x.width, bias)


def feed_forward(config: Config, name: str, x: Tensor) -> Tensor:
    gate = gelu(linear(x, f"{name}.gate_proj", config.intermediate_size), config.hidden_activation)
    return linear(gate * linear(x, f"{name}.up_proj", config.intermediate_size), f"{name}.down_proj", x.width)
