"""Gemma 4. As in Gemma 3, most layers attend through a window. The others have wider heads, whose keys may be their
values too. The small models give each layer an embedding of its own, and their last layers take earlier ones' keys and
values. The model with experts has those beside each layer's dense network."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from substrate.graph.layers import (
    attention,
    columns,
    combine,
    decoder,
    dispatch,
    embed,
    expert_linear,
    gain,
    gelu,
    linear,
    overlay,
    plain_rms_norm,
    rms_norm,
    rotate,
    route,
    scale,
    soft_cap,
)
from substrate.graph.ops import Tensor
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import (
    ChosenExperts,
    Experts,
    Gelu,
    HeadSize,
    Layers,
    LayerType,
    Positions,
    Positive,
    Size,
    Token,
    Window,
    check_experts,
    layer_windows,
)
from substrate.models.network import Network
from substrate.models.rope import Rope, rope_angles

Count = Annotated[int, Meta(ge=0, le=2**20)]
_ROPES: dict[LayerType, Rope] = {
    "sliding_attention": Rope(rope_theta=10_000.0),
    "full_attention": Rope("proportional", rope_theta=1_000_000.0, partial_rotary_factor=0.25),
}


class Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: HeadSize | None = None
    num_key_value_heads: Size | None = None


class Config(msgspec.Struct, frozen=True):
    vocab_size: Size = 262_144
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Layers = 30
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: HeadSize = 256
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, Heads] | None = None  # which has taken the place of the last two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count | None = 256
    vocab_size_per_layer_input: Size = 262_144
    enable_moe_block: bool = False
    num_experts: Experts | None = None
    top_k_experts: ChosenExperts | None = None
    moe_intermediate_size: Size | None = None
    max_position_embeddings: Positions = 131_072
    rms_norm_eps: Positive = 1e-6
    hidden_activation: Gelu = "gelu_pytorch_tanh"
    attention_bias: bool = False
    tie_word_embeddings: bool = True
    pad_token_id: Token | None = 0
    sliding_window: Window = 512
    layer_types: list[LayerType] | None = None
    rope_parameters: dict[LayerType, Rope] | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    architectures: list[Literal["Gemma4ForCausalLM"]] | None = None

    def windows(self) -> list[int]:
        """The last layer has none, whatever the config says."""
        return [
            *layer_windows(self.num_hidden_layers, self.sliding_window, self.layer_types, lambda i: i % 6 < 5)[:-1],
            0,
        ]

    def heads(self, layer: int, window: int) -> tuple[int, int]:
        """Their size, and the number for keys and values."""
        own = (
            Heads()
            if window
            else Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        )
        if self.per_layer_config is not None:
            own = next((heads for key, heads in self.per_layer_config.items() if int(key) == layer), Heads())
        return own.head_dim or self.head_dim, own.num_key_value_heads or self.num_key_value_heads


def build(config: Config, _: Checkpoint, image_rows: int = 0) -> Network:
    """With `image_rows`, an image's rows stand for padding tokens, and get their embeddings for each layer."""
    x = scale(embed("model.embed_tokens", config.vocab_size, config.hidden_size), config.hidden_size**0.5)
    x = overlay(x, config.pad_token_id or 0) if image_rows else x
    inputs, attend = layer_inputs(config, x), Attention(config, bool(image_rows and config.use_bidirectional_attention))
    for index, window in enumerate(config.windows()):
        name, shares = f"model.layers.{index}", index >= config.num_hidden_layers - config.num_kv_shared_layers
        y = attend(f"{name}.self_attn", norm(config, f"{name}.input_layernorm", x), index, window, shares)
        x = x + norm(config, f"{name}.post_attention_layernorm", y)
        width = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
        y = feed_forward(config, f"{name}.mlp", norm(config, f"{name}.pre_feedforward_layernorm", x), width)
        if config.enable_moe_block:
            y = norm(config, f"{name}.post_feedforward_layernorm_1", y) + mixture(config, name, x)
        x = x + norm(config, f"{name}.post_feedforward_layernorm", y)
        if inputs:
            y = gelu(linear(x, f"{name}.per_layer_input_gate", inputs[index].width), config.hidden_activation)
            y = linear(y * inputs[index], f"{name}.per_layer_projection", x.width)
            x = x + norm(config, f"{name}.post_per_layer_input_norm", y)
        x = gain(x, f"{name}.layer_scalar")
    head = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
    logits = soft_cap(linear(norm(config, "model.norm", x), head, config.vocab_size), config.final_logit_softcapping)
    return Network(
        "generate", decoder(logits, config.max_position_embeddings, image_rows=image_rows * attend.sees_images)
    )


def layer_inputs(config: Config, x: Tensor) -> list[Tensor]:
    if not (size := config.hidden_size_per_layer_input):
        return []
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise ValueError("vocab_size_per_layer_input is less than vocab_size")
    width = config.num_hidden_layers * size
    # Scaling a norm's input by 1 / √hidden_size only changes what its epsilon counts for.
    projected = linear(x, "model.per_layer_model_projection", width)
    projected = rms_norm(projected, "model.per_layer_projection_norm", config.rms_norm_eps * x.width, size)
    both = scale(
        projected + scale(embed("model.embed_tokens_per_layer", config.vocab_size_per_layer_input, width), size**0.5),
        0.5**0.5,
    )
    return [columns(both, first, size) for first in range(0, width, size)]


class Attention:
    """It remembers the last keys and values of each kind of layer, for those that share them."""

    def __init__(self, config: Config, sees_images: bool) -> None:
        self._config, self.sees_images = config, sees_images
        self._turns: dict[tuple[LayerType, int], Tensor] = {}
        self._last: dict[LayerType, tuple[Tensor, Tensor]] = {}

    def __call__(self, name: str, x: Tensor, index: int, window: int, shares: bool) -> Tensor:
        config, bias = self._config, self._config.attention_bias
        kind: LayerType = "sliding_attention" if window else "full_attention"
        (size, kv_heads), rope = config.heads(index, window), (config.rope_parameters or {}).get(kind, _ROPES[kind])
        turn = self._turns.setdefault((kind, size), rope_angles(rope, 10_000.0, size, config.max_position_embeddings))
        queries = linear(x, f"{name}.q_proj", config.num_attention_heads * size, bias)
        queries = rotate(norm(config, f"{name}.q_norm", queries, size), turn, size)
        if not shares:
            keys = linear(x, f"{name}.k_proj", kv_heads * size, bias)
            values = keys if config.attention_k_eq_v and not window else linear(x, f"{name}.v_proj", keys.width, bias)
            keys = rotate(norm(config, f"{name}.k_norm", keys, size), turn, size)
            self._last[kind] = keys, plain_rms_norm(values, config.rms_norm_eps, size)
        elif kind not in self._last or self._last[kind][0].width != kv_heads * size:
            raise ValueError(f"num_kv_shared_layers leaves layer {index} no keys of its kind")
        mixed = attention(
            queries, *self._last[kind], size, "images" if self.sees_images and window else "earlier", window, 1.0
        )
        return linear(mixed, f"{name}.o_proj", x.width, bias)


def feed_forward(config: Config, name: str, x: Tensor, width: int) -> Tensor:
    gate = gelu(linear(x, f"{name}.gate_proj", width), config.hidden_activation)
    return linear(gate * linear(x, f"{name}.up_proj", width), f"{name}.down_proj", x.width)


def mixture(config: Config, name: str, x: Tensor) -> Tensor:
    if not (config.num_experts and config.top_k_experts and (width := config.moe_intermediate_size)):
        raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
    check_experts(config.num_experts, config.num_hidden_layers)
    judged = scale(gain(plain_rms_norm(x, config.rms_norm_eps), f"{name}.router.scale", x.width), x.width**-0.5)
    scores = linear(judged, f"{name}.router.proj", config.num_experts, precise=True)
    routes, experts = route(scores, config.top_k_experts, True, f"{name}.router.per_expert_scale"), f"{name}.experts"
    copies = dispatch(norm(config, f"{name}.pre_feedforward_layernorm_2", x), routes)
    gate, up = (expert_linear(copies, routes, experts, f"{part}_proj", width) for part in ("gate", "up"))
    y = combine(expert_linear(gelu(gate, config.hidden_activation) * up, routes, experts, "down_proj", x.width), routes)
    return norm(config, f"{name}.post_feedforward_layernorm_2", y)


def norm(config: Config, name: str, x: Tensor, head_size: int | None = None) -> Tensor:
    return rms_norm(x, name, config.rms_norm_eps, head_size)
