"""SmolVLM and Idefics3: a SigLIP encoder turns each tile of an image into a few rows, which a Llama reads as tokens.

The encoder's rows are a tile's patches, each with its place in raster order as its token. They come block by block,
so the "pixel shuffle" that joins a block of patches into one row is a plain window.
"""

from typing import Annotated, Literal

import msgspec

from substrate.graph.layers import (
    attention,
    convolve,
    decoder,
    embed,
    encoder,
    gelu,
    layer_norm,
    linear,
    overlay,
    window,
)
from substrate.graph.ops import Graph, Tensor
from substrate.models.architectures import llama
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Gelu, Layers, Positive, Size, Token, head_size
from substrate.models.levels import standard_pixels
from substrate.models.network import Network


class TextConfig(llama.Family, frozen=True):
    model_type: Literal["llama"] = "llama"


class VisionConfig(msgspec.Struct, frozen=True):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    image_size: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 224
    patch_size: Size = 32
    hidden_act: Gelu = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6


class Config(msgspec.Struct, frozen=True):
    text_config: TextConfig
    vision_config: VisionConfig
    scale_factor: Size = 2
    image_token_id: Token = 128_257
    tie_word_embeddings: bool = False


def build(config: Config, checkpoint: Checkpoint) -> Network:
    text, name = config.text_config, "model.text_model"
    x = overlay(embed(f"{name}.embed_tokens", text.vocab_size, text.hidden_size), config.image_token_id)
    head = f"{name}.embed_tokens" if config.tie_word_embeddings else "lm_head"
    logits = linear(llama.layers(text, name, x), head, text.vocab_size)
    tile_encoder = vision_encoder(config, "model", standard_pixels(checkpoint, config.vision_config.patch_size**2))
    return Network("generate", decoder(logits, text.max_position_embeddings), tile_encoder)


def vision_encoder(config: Config, model: str, x: Tensor) -> Graph:
    vision, name = config.vision_config, f"{model}.vision_model"
    if vision.image_size % (vision.patch_size * config.scale_factor):
        raise ValueError("image_size is not a multiple of patch_size times scale_factor")
    x = window(siglip(vision, name, x), square := config.scale_factor**2, stride=square)
    x = linear(x, f"{model}.connector.modality_projection.proj", config.text_config.hidden_size)
    return encoder(x, context=(vision.image_size // vision.patch_size) ** 2)


def siglip(config: VisionConfig, name: str, x: Tensor) -> Tensor:
    side, patches = config.patch_size, (config.image_size // config.patch_size) ** 2
    x = convolve(x, f"{name}.embeddings.patch_embedding", config.hidden_size, (side, side))
    x = x + embed(f"{name}.embeddings.position_embedding", patches, config.hidden_size)
    for index in range(config.num_hidden_layers):
        x = vision_layer(config, f"{name}.encoder.layers.{index}", x)
    return layer_norm(x, f"{name}.post_layernorm", config.layer_norm_eps)


def vision_layer(config: VisionConfig, name: str, x: Tensor) -> Tensor:
    normed = layer_norm(x, f"{name}.layer_norm1", config.layer_norm_eps)
    queries, keys, values = (linear(normed, f"{name}.self_attn.{part}_proj", x.width, bias=True) for part in "qkv")
    mixed = attention(queries, keys, values, head_size(x.width, config.num_attention_heads), "all")
    x = x + linear(mixed, f"{name}.self_attn.out_proj", x.width, bias=True)
    normed = layer_norm(x, f"{name}.layer_norm2", config.layer_norm_eps)
    inner = gelu(linear(normed, f"{name}.mlp.fc1", config.intermediate_size, bias=True), config.hidden_act)
    return x + linear(inner, f"{name}.mlp.fc2", x.width, bias=True)
