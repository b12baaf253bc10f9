"""Gemma 4 as it is released: the text model, and an encoder that takes an image in any shape. Its audio is not served.

The encoder's rows come square by square, and each square's mean is one row of the text model's.
"""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from substrate.graph.layers import (
    add_by_coordinates,
    angles,
    attention,
    average,
    clip,
    encoder,
    gelu,
    linear,
    pixels,
    plain_rms_norm,
    rms_norm,
    rotate,
    scale,
    standardize,
)
from substrate.graph.ops import HEIGHT, WIDTH, Graph, Tensor
from substrate.models.architectures import gemma4_text
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Gelu, HeadSize, Layers, Positive, Size, Token
from substrate.models.network import Network
from substrate.models.rope import Rope, axial_frequencies


class VisionConfig(msgspec.Struct, frozen=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: HeadSize = 64
    hidden_activation: Gelu = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_parameters: Rope | None = None
    patch_size: Annotated[int, Meta(ge=1, le=64)] = 16
    pooling_kernel_size: Annotated[int, Meta(ge=1, le=4)] = 3
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False


class Config(msgspec.Struct, frozen=True):
    text_config: gemma4_text.Config
    vision_config: VisionConfig | None = None
    image_token_id: Token = 258_880
    boi_token_id: Token = 255_999
    eoi_token_id: Token = 258_882
    tie_word_embeddings: bool = True
    architectures: list[Literal["Gemma4ForConditionalGeneration"]] | None = None


class Processing(msgspec.Struct, frozen=True):
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    rescale_factor: Positive = 1 / 255
    do_rescale: Literal[True] = True
    do_normalize: Literal[False] = False


def build(config: Config, checkpoint: Checkpoint) -> Network:
    text = msgspec.structs.replace(config.text_config, tie_word_embeddings=config.tie_word_embeddings)
    if not (config.vision_config and checkpoint.has_preprocessor):
        return gemma4_text.build(text, checkpoint)
    processing = checkpoint.read_preprocessor("image_processor", Processing)
    network = gemma4_text.build(text, checkpoint, processing.max_soft_tokens)
    return replace(network, media_encoder=vision_encoder(config.vision_config, processing, text.hidden_size))


def vision_encoder(config: VisionConfig, processing: Processing, width: int) -> Graph:
    name, side, half = "model.vision_tower", config.pooling_kernel_size, [0.5 / processing.rescale_factor] * 3
    x = linear(pixels(config.patch_size**2, half, half), f"{name}.patch_embedder.input_proj", config.hidden_size)
    longest = min(processing.max_soft_tokens * side, config.position_embedding_size)
    x = add_by_coordinates(
        x, f"{name}.patch_embedder.position_embedding_table", config.position_embedding_size, longest
    )
    frequencies = axial_frequencies(config.rope_parameters, 100.0, config.head_dim)
    turns = [angles(frequencies, axes=[axis] * len(frequencies)) for axis in (WIDTH, HEIGHT)]
    for index in range(config.num_hidden_layers):
        layer = f"{name}.encoder.layers.{index}"
        y = vision_attention(config, f"{layer}.self_attn", norm(config, f"{layer}.input_layernorm", x), turns)
        x = x + norm(config, f"{layer}.post_attention_layernorm", y)
        y = norm(config, f"{layer}.pre_feedforward_layernorm", x)
        gate, up = (clipped(config, y, f"{layer}.mlp.{part}_proj", config.intermediate_size) for part in ("gate", "up"))
        y = clipped(config, gelu(gate, config.hidden_activation) * up, f"{layer}.mlp.down_proj", x.width)
        x = x + norm(config, f"{layer}.post_feedforward_layernorm", y)
    x = scale(average(x, side**2), x.width**0.5)
    x = standardize(x, f"{name}.std_bias", f"{name}.std_scale") if config.standardize else x
    x = linear(plain_rms_norm(x, config.rms_norm_eps), "model.embed_vision.embedding_projection", width)
    return encoder(x, context=processing.max_soft_tokens * side**2)


def vision_attention(config: VisionConfig, name: str, x: Tensor, turns: list[Tensor]) -> Tensor:
    """The first half of a head turns with a patch's column, and the second with its row."""

    def turned(part: str, heads: int) -> Tensor:
        y = norm(config, f"{name}.{part}_norm", clipped(config, x, f"{name}.{part}_proj", heads * size), size)
        return rotate(rotate(y, turns[0], size), turns[1], size, size // 2)

    size = config.head_dim
    queries, keys = turned("q", config.num_attention_heads), turned("k", config.num_key_value_heads)
    values = plain_rms_norm(clipped(config, x, f"{name}.v_proj", keys.width), config.rms_norm_eps, size)
    return clipped(config, attention(queries, keys, values, size, "all", scale=1.0), f"{name}.o_proj", x.width)


def clipped(config: VisionConfig, x: Tensor, name: str, width: int) -> Tensor:
    if not config.use_clipped_linears:
        return linear(x, f"{name}.linear", width)
    return clip(linear(clip(x, f"{name}.input"), f"{name}.linear", width), f"{name}.output")


def norm(config: VisionConfig, name: str, x: Tensor, head_size: int | None = None) -> Tensor:
    return rms_norm(x, name, config.rms_norm_eps, head_size)
