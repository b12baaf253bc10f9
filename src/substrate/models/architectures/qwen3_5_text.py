"""Qwen3.5 to 3.8. Three layers in four are gated DeltaNets, which keep a state in place of keys and values. The fourth
attends, through a gate. One more layer, the multi-token head, guesses the token after next."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from substrate.graph.layers import (
    attention,
    decoder,
    delta_rule,
    embed,
    features,
    join,
    linear,
    overlay,
    paired_linears,
    rms_norm,
    rotate,
    sigmoid,
    silu,
)
from substrate.graph.ops import Graph, Tensor
from substrate.models.architectures import llama
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Fraction, HeadSize, Layers, Positions, Positive, Size
from substrate.models.network import Network
from substrate.models.rope import Rope, rope_angles


class Family(msgspec.Struct, frozen=True):
    """What the dense models and those with experts have in common."""

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: HeadSize = 256
    max_position_embeddings: Positions = 32_768
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Annotated[int, Meta(ge=1, le=16)] = 4
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: HeadSize = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: Fraction = 0.25
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    mtp_use_dedicated_embeddings: Literal[False] = False
    mlp_only_layers: tuple[()] | None = None
    per_layer_config: None = None

    def rope(self) -> Rope:
        rope = self.rope_scaling or self.rope_parameters or Rope()
        turned, sections = rope.partial_rotary_factor or self.partial_rotary_factor, rope.mrope_section or (11, 11, 10)
        return replace(rope, partial_rotary_factor=turned, mrope_section=sections)

    def attending(self) -> list[bool]:
        """Whether each layer does."""
        if self.layer_types is None:
            return [(index + 1) % self.full_attention_interval == 0 for index in range(self.num_hidden_layers)]
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
        return [kind == "full_attention" for kind in self.layer_types]

    def feed_forward(self, name: str, x: Tensor) -> Tensor:
        raise NotImplementedError


class Config(Family, frozen=True):
    intermediate_size: Size = 12_288
    architectures: list[Literal["Qwen3_5ForCausalLM"]] | None = None

    def feed_forward(self, name: str, x: Tensor) -> Tensor:
        return llama.swiglu(name, x, self.intermediate_size)


def build(config: Family, checkpoint: Checkpoint, image_token: int | None = None) -> Network:
    context = config.rope().context(config.max_position_embeddings)
    turn = rope_angles(config.rope(), config.rope_theta, config.head_dim, config.max_position_embeddings)
    x = embed("model.embed_tokens", config.vocab_size, config.hidden_size)
    x = x if image_token is None else overlay(x, image_token)
    for index, attends in enumerate(config.attending()):
        x = layer(config, f"model.layers.{index}", x, turn if attends else None)
    x = norm(config, "model.norm", x)
    if not checkpoint.holds("mtp.fc.weight"):  # transformers drops it from what it saves
        return Network("generate", decoder(logits(config, x), context))
    return Network("generate", decoder(logits(config, x), context, x), draft_head=draft_head(config, turn, context))


def draft_head(config: Family, turn: Tensor, context: int) -> Graph:
    """Each of its rows takes one of the model's last hidden rows, and the token that followed."""
    token = norm(
        config, "mtp.pre_fc_norm_embedding", embed("model.embed_tokens", config.vocab_size, config.hidden_size)
    )
    hidden = norm(config, "mtp.pre_fc_norm_hidden", features(config.hidden_size))
    x = layer(config, "mtp.layers.0", linear(join(token, hidden), "mtp.fc", config.hidden_size), turn)
    return decoder(logits(config, x := norm(config, "mtp.norm", x)), context, x)


def layer(config: Family, name: str, x: Tensor, turn: Tensor | None) -> Tensor:
    y = norm(config, f"{name}.input_layernorm", x)
    x = x + (
        gated_attention(config, f"{name}.self_attn", y, turn) if turn else delta_net(config, f"{name}.linear_attn", y)
    )
    return x + config.feed_forward(f"{name}.mlp", norm(config, f"{name}.post_attention_layernorm", x))


def delta_net(config: Family, name: str, x: Tensor) -> Tensor:
    heads, size = config.linear_num_value_heads, config.linear_value_head_dim
    key_heads, key_size = config.linear_num_key_heads, config.linear_key_head_dim
    projected = linear(x, f"{name}.in_proj_qkv", 2 * key_heads * key_size + heads * size)
    # An error in a gate is multiplied up over all the rows that the state lasts.
    fades, strengths = (linear(x, f"{name}.in_proj_{gate}", heads, precise=True) for gate in "ab")
    mixed = delta_rule(projected, fades, strengths, name, key_heads, key_size, config.linear_conv_kernel_dim)
    mixed = rms_norm(mixed, f"{name}.norm", config.rms_norm_eps, size)
    return linear(mixed * silu(linear(x, f"{name}.in_proj_z", heads * size)), f"{name}.out_proj", x.width)


def gated_attention(config: Family, name: str, x: Tensor, turn: Tensor) -> Tensor:
    size, bias = config.head_dim, config.attention_bias
    queries, gates = paired_linears(x, f"{name}.q_proj", config.num_attention_heads * size, size, bias)
    keys, values = (linear(x, f"{name}.{part}_proj", config.num_key_value_heads * size, bias) for part in "kv")
    queries = rotate(norm(config, f"{name}.q_norm", queries, size), turn, size)
    keys = rotate(norm(config, f"{name}.k_norm", keys, size), turn, size)
    return linear(attention(queries, keys, values, size, "earlier") * sigmoid(gates), f"{name}.o_proj", x.width, bias)


def norm(config: Family, name: str, x: Tensor, head_size: int | None = None) -> Tensor:
    return rms_norm(x, name, config.rms_norm_eps, head_size, plus_one=True)


def logits(config: Family, x: Tensor) -> Tensor:
    return linear(x, "model.embed_tokens" if config.tie_word_embeddings else "lm_head", config.vocab_size)
