"""gpt-oss. Every other layer attends through a short window, and each head has a sink that takes some of its attention.
Its experts have biases, and a SwiGLU whose two sides are clamped."""

from typing import Literal

import msgspec

from substrate.graph.layers import (
    attention,
    clamp,
    combine,
    decoder,
    dispatch,
    embed,
    expert_linear,
    linear,
    rms_norm,
    route,
    silu,
)
from substrate.graph.ops import Tensor
from substrate.models.architectures import llama
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import (
    ChosenExperts,
    Experts,
    HeadSize,
    LayerType,
    Positions,
    Positive,
    Size,
    Window,
    check_experts,
    layer_windows,
)
from substrate.models.network import Network
from substrate.models.rope import Rope, rope_angles
from substrate.models.stored import LARGEST

_YARN = Rope("yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


class Quantization(msgspec.Struct, frozen=True):
    quant_method: Literal["mxfp4"]


class Config(llama.Family, frozen=True):
    num_key_value_heads: Size | None = 8
    head_dim: HeadSize = 64
    max_position_embeddings: Positions = 131_072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    rope_theta: Positive = 150_000.0
    sliding_window: Window | None = 128
    layer_types: list[LayerType] | None = None
    num_local_experts: Experts = 128
    num_experts_per_tok: ChosenExperts = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    quantization_config: Quantization | None = None
    architectures: list[Literal["GptOssForCausalLM"]] | None = None


def build(config: Config, _: Checkpoint) -> Network:
    check_experts(config.num_local_experts, config.num_hidden_layers)
    size, epsilon, context = config.head_size, config.rms_norm_eps, config.max_position_embeddings
    rope = config.rope() if config.rope_scaling or config.rope_parameters else _YARN
    windows = layer_windows(config.num_hidden_layers, config.sliding_window, config.layer_types, lambda i: i % 2 == 0)
    x, turn = (
        embed("model.embed_tokens", config.vocab_size, config.hidden_size),
        rope_angles(rope, config.rope_theta, size, context),
    )
    for index, window in enumerate(windows):
        name = f"model.layers.{index}"
        projected = llama.projections(config, f"{name}.self_attn", rms_norm(x, f"{name}.input_layernorm", epsilon))
        mixed = attention(
            *llama.rotated(size, turn, projected), size, "earlier", window, sinks=f"{name}.self_attn.sinks"
        )
        x = x + linear(mixed, f"{name}.self_attn.o_proj", x.width, config.attention_bias)
        x = x + mixture(config, f"{name}.mlp", rms_norm(x, f"{name}.post_attention_layernorm", epsilon))
    head = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
    return Network("generate", decoder(linear(rms_norm(x, "model.norm", epsilon), head, config.vocab_size), context))


def mixture(config: Config, name: str, x: Tensor) -> Tensor:
    scores = linear(x, f"{name}.router", config.num_local_experts, bias=True, precise=True)
    routes, experts, limit = route(scores, config.num_experts_per_tok, True), f"{name}.experts", config.swiglu_limit
    copies, width = dispatch(x, routes), config.intermediate_size
    gate, up = (expert_linear(copies, routes, experts, f"{part}_proj", width, bias=True) for part in ("gate", "up"))
    inner = silu(clamp(gate, -LARGEST, limit), config.swiglu_alpha) * clamp(up, -limit, limit, shift=1.0)
    return combine(expert_linear(inner, routes, experts, "down_proj", x.width, bias=True), routes)
