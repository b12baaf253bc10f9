"""ModernBERT, as in Granite's embedders: RoPE, a gated GELU, and two layers in three that see only nearby tokens."""

from typing import Annotated, Literal

from msgspec import Meta

from substrate.graph.layers import attention, embed, fused_linears, gelu, layer_norm, linear, pool, rotate, silu
from substrate.graph.ops import Tensor
from substrate.models import heads
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Gelu, Layers, LayerType, Positions, Positive, Size, head_size, layer_windows
from substrate.models.labels import Head
from substrate.models.network import Network
from substrate.models.rope import Rope, rope_angles


class Config(Head, frozen=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    max_position_embeddings: Positions = 8192
    hidden_activation: Gelu | Literal["silu"] = "gelu"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[LayerType] | None = None
    global_attn_every_n_layers: Size = 3
    local_attention: Annotated[int, Meta(ge=0, le=2**24)] = 128  # to both sides together
    global_rope_theta: Positive = 160_000.0
    local_rope_theta: Positive | None = 10_000.0
    rope_parameters: dict[LayerType, Rope | None] | None = None
    rope_scaling: Rope | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Gelu | Literal["silu"] = "gelu"
    classifier_bias: bool = False
    is_causal: Literal[False] = False


def build(config: Config, checkpoint: Checkpoint) -> Network:
    size, positions = head_size(config.hidden_size, config.num_attention_heads), config.max_position_embeddings

    def turn(kind: LayerType, theta: float) -> Tensor:
        return rope_angles(
            config.rope_scaling or (config.rope_parameters or {}).get(kind) or Rope(), theta, size, positions
        )

    def of_tokens(x: Tensor, labels: int) -> Tensor:
        x = linear(x, "head.dense", x.width, config.classifier_bias, precise=True)
        return heads.classifier(norm(config, "head.norm", activate(x, config.classifier_activation)), labels)

    def of_text(x: Tensor, labels: int) -> Tensor:
        return of_tokens(pool(x, "first" if config.classifier_pooling == "cls" else "mean"), labels)

    far = turn("full_attention", config.global_rope_theta)
    near = turn("sliding_attention", config.local_rope_theta or config.global_rope_theta)
    x = embed("model.embeddings.tok_embeddings", config.vocab_size, config.hidden_size)
    x = norm(config, "model.embeddings.norm", x)
    reach, every = config.local_attention // 2 + 1, config.global_attn_every_n_layers
    windows = layer_windows(config.num_hidden_layers, reach, config.layer_types, lambda index: index % every > 0)
    for index, window in enumerate(windows):
        name = f"model.layers.{index}"
        y = norm(config, f"{name}.attn_norm", x) if index else x
        queries, keys, values = fused_linears(y, f"{name}.attn.Wqkv", *[x.width] * 3, bias=config.attention_bias)
        queries, keys = (rotate(each, near if window else far, size) for each in (queries, keys))
        mixed = attention(queries, keys, values, size, "all", window)
        x = x + linear(mixed, f"{name}.attn.Wo", x.width, config.attention_bias)
        y = norm(config, f"{name}.mlp_norm", x)
        gate, up = fused_linears(y, f"{name}.mlp.Wi", *[config.intermediate_size] * 2, bias=config.mlp_bias)
        x = x + linear(activate(gate, config.hidden_activation) * up, f"{name}.mlp.Wo", x.width, config.mlp_bias)
    return heads.with_head(config, checkpoint, norm(config, "model.final_norm", x), positions, of_text, of_tokens)


def norm(config: Config, name: str, x: Tensor) -> Tensor:
    return layer_norm(x, name, config.norm_eps, config.norm_bias)


def activate(x: Tensor, name: str) -> Tensor:
    return silu(x) if name == "silu" else gelu(x, name)
