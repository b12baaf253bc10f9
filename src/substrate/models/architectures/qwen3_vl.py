"""Qwen3-VL. An encoder takes an image at any size, and gives a row for each square of patches. A Qwen3 reads those with
their heights and widths in its RoPE, and its first layers each get more rows from the encoder's middle ("DeepStack").

The encoder's rows come square by square, so joining a square into one row is a plain window.
"""

import functools
import math
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from substrate.graph.layers import (
    add_stretched,
    angles,
    attention,
    convolve,
    decoder,
    embed,
    encoder,
    fused_linears,
    gelu,
    join,
    layer_norm,
    linear,
    overlay,
    rotate,
    window,
)
from substrate.graph.ops import HEIGHT, WIDTH, Graph, Tensor
from substrate.models.architectures import llama, qwen3
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Gelu, HeadSize, Layers, Positions, Positive, Size, Token, head_size
from substrate.models.levels import standard_pixels
from substrate.models.network import Network
from substrate.models.rope import Rope, axial_frequencies

MOST_ROWS = 1024  # that an image becomes, which is a megapixel. The encoder's time grows with the square of this.
_EPSILON = 1e-6


class VisionConfig(msgspec.Struct, frozen=True):
    depth: Layers = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Size = 16
    hidden_act: Gelu = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: Annotated[int, Meta(ge=1, le=64)] = 16
    temporal_patch_size: Annotated[int, Meta(ge=1, le=4)] = 2
    spatial_merge_size: Annotated[int, Meta(ge=1, le=4)] = 2
    num_position_embeddings: Size = 2304
    out_hidden_size: Size = 3584
    deepstack_visual_indexes: list[int] = msgspec.field(default_factory=lambda: [8, 16, 24])
    rope_parameters: Rope | None = None


class TextConfig(llama.Family, frozen=True):
    head_dim: HeadSize = 128
    max_position_embeddings: Positions = 128_000
    rope_theta: Positive = 500_000.0

    def rope(self) -> Rope:
        return msgspec.structs.replace(rope := super().rope(), mrope_section=rope.mrope_section or (24, 20, 20))


class Config(msgspec.Struct, frozen=True):
    text_config: TextConfig
    vision_config: VisionConfig
    image_token_id: Token = 151_655
    tie_word_embeddings: bool = False
    architectures: list[Literal["Qwen3VLForConditionalGeneration"]] | None = None


def build(config: Config, checkpoint: Checkpoint) -> Network:
    text = msgspec.structs.replace(config.text_config, tie_word_embeddings=config.tie_word_embeddings)
    if not checkpoint.has_preprocessor:
        return llama.language_model(text, qwen3.projections)
    token, parts = config.image_token_id, 1 + len(config.vision_config.deepstack_visual_indexes)

    def feed(part: int, config: TextConfig, name: str, x: Tensor) -> Tensor:
        y = llama.feed_forward(config, name, x)
        return overlay(y, token, part, parts) if part < parts else y

    x = overlay(embed("model.embed_tokens", text.vocab_size, text.hidden_size), token, 0, parts)
    feeds = [functools.partial(feed, index + 1) for index in range(text.num_hidden_layers)]
    x = llama.layers(text, "model", x, qwen3.projections, feeds)
    logits = linear(x, "model.embed_tokens" if text.tie_word_embeddings else "lm_head", text.vocab_size)
    graph = decoder(logits, text.rope().context(text.max_position_embeddings))
    return Network("generate", graph, vision_encoder(config.vision_config, checkpoint, text.hidden_size))


def vision_encoder(config: VisionConfig, checkpoint: Checkpoint, width: int) -> Graph:
    """A still image is as many equal frames as a patch takes."""
    name, deep, side = "model.visual", config.deepstack_visual_indexes, math.isqrt(config.num_position_embeddings)
    if config.out_hidden_size != width or deep != sorted(set(deep) & set(range(config.depth))):
        raise ValueError("the out_hidden_size or the deepstack_visual_indexes of its vision_config do not fit")
    places, size = (
        (config.temporal_patch_size, *[config.patch_size] * 2),
        head_size(config.hidden_size, config.num_heads),
    )
    frequencies = axial_frequencies(config.rope_parameters, 10_000.0, size)
    turn = angles(frequencies * 2, axes=[HEIGHT] * len(frequencies) + [WIDTH] * len(frequencies))
    x = convolve(standard_pixels(checkpoint, math.prod(places)), f"{name}.patch_embed.proj", config.hidden_size, places)
    x, square, stacked = add_stretched(x, f"{name}.pos_embed", side), config.spatial_merge_size**2, []
    for index in range(config.depth):
        x = vision_layer(config, f"{name}.blocks.{index}", x, turn, size)
        if index in deep:
            own = f"{name}.deepstack_merger_list.{deep.index(index)}"
            stacked.append(merger(own, layer_norm(window(x, square, square), f"{own}.norm", _EPSILON), width))
    x = merger(f"{name}.merger", window(layer_norm(x, f"{name}.merger.norm", _EPSILON), square, square), width)
    return encoder(functools.reduce(join, stacked, x), context=MOST_ROWS * square)


def vision_layer(config: VisionConfig, name: str, x: Tensor, turn: Tensor, size: int) -> Tensor:
    projected = fused_linears(layer_norm(x, f"{name}.norm1", _EPSILON), f"{name}.attn.qkv", *[x.width] * 3, bias=True)
    queries, keys = (rotate(each, turn, size) for each in projected[:2])
    x = x + linear(attention(queries, keys, projected[2], size, "all"), f"{name}.attn.proj", x.width, bias=True)
    y = linear(layer_norm(x, f"{name}.norm2", _EPSILON), f"{name}.mlp.linear_fc1", config.intermediate_size, bias=True)
    return x + linear(gelu(y, config.hidden_act), f"{name}.mlp.linear_fc2", x.width, bias=True)


def merger(name: str, x: Tensor, width: int) -> Tensor:
    return linear(gelu(linear(x, f"{name}.linear_fc1", x.width, bias=True)), f"{name}.linear_fc2", width, bias=True)
