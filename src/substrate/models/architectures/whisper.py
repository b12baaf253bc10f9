"""Whisper. Its encoder hears a window of audio once, and leaves each layer of the decoder its keys and values."""

from typing import Literal

import msgspec

from substrate.graph.layers import (
    add_positions,
    attention,
    convolve,
    cross_attend,
    decoder,
    embed,
    encoder,
    features,
    gelu,
    layer_norm,
    linear,
    store_cross_kv,
    window,
)
from substrate.graph.ops import AttentionMask, CrossKV, Graph, Tensor
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Layers, Positions, Size, head_size
from substrate.models.network import Network

_EPSILON = 1e-5


class Config(msgspec.Struct, frozen=True):
    vocab_size: Size
    num_mel_bins: Size
    d_model: Size
    encoder_layers: Layers
    encoder_attention_heads: Size
    encoder_ffn_dim: Size
    decoder_layers: Layers
    decoder_attention_heads: Size
    decoder_ffn_dim: Size
    max_source_positions: Positions = 1500
    max_target_positions: Positions = 448
    activation_function: Literal["gelu"] = "gelu"
    tie_word_embeddings: bool = True
    architectures: list[Literal["WhisperForConditionalGeneration"]] | None = None

    def memory(self, layer: int) -> CrossKV:
        size = head_size(self.d_model, self.decoder_attention_heads)
        return CrossKV(layer, self.max_source_positions, self.d_model, size)


def build(config: Config, _: Checkpoint) -> Network:
    return Network("transcribe", text_decoder(config), audio_encoder(config))


def audio_encoder(config: Config) -> Graph:
    x = features(config.num_mel_bins)
    x = gelu(convolve(window(x, 3, before=1), "model.encoder.conv1", config.d_model, (3,)))
    x = gelu(convolve(window(x, 3, stride=2, before=1), "model.encoder.conv2", config.d_model, (3,)))
    x = add_positions(x, "model.encoder.embed_positions", config.max_source_positions)
    for index in range(config.encoder_layers):
        layer = f"model.encoder.layers.{index}"
        x = x + self_attention(layer, x, config.encoder_attention_heads, "all")
        x = x + feed_forward(layer, x, config.encoder_ffn_dim)
    x = layer_norm(x, "model.encoder.layer_norm", _EPSILON)
    memories = (
        store_cross_kv(*keys_and_values(f"model.decoder.layers.{index}.encoder_attn", x), config.memory(index))
        for index in range(config.decoder_layers)
    )
    return encoder(*memories, context=2 * config.max_source_positions)


def text_decoder(config: Config) -> Graph:
    x = embed("model.decoder.embed_tokens", config.vocab_size, config.d_model)
    x = add_positions(x, "model.decoder.embed_positions", config.max_target_positions)
    for index in range(config.decoder_layers):
        layer = f"model.decoder.layers.{index}"
        x = x + self_attention(layer, x, config.decoder_attention_heads, "earlier")
        x = x + cross_attention(layer, x, config.memory(index))
        x = x + feed_forward(layer, x, config.decoder_ffn_dim)
    x = layer_norm(x, "model.decoder.layer_norm", _EPSILON)
    logits = linear(x, "model.decoder.embed_tokens" if config.tie_word_embeddings else "proj_out", config.vocab_size)
    return decoder(logits, config.max_target_positions)


def keys_and_values(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    return linear(x, f"{name}.k_proj", x.width), linear(x, f"{name}.v_proj", x.width, bias=True)


def self_attention(layer: str, x: Tensor, heads: int, mask: AttentionMask) -> Tensor:
    name, x = f"{layer}.self_attn", layer_norm(x, f"{layer}.self_attn_layer_norm", _EPSILON)
    queries = linear(x, f"{name}.q_proj", x.width, bias=True)
    mixed = attention(queries, *keys_and_values(name, x), head_size(x.width, heads), mask)
    return linear(mixed, f"{name}.out_proj", x.width, bias=True)


def cross_attention(layer: str, x: Tensor, memory: CrossKV) -> Tensor:
    name, x = f"{layer}.encoder_attn", layer_norm(x, f"{layer}.encoder_attn_layer_norm", _EPSILON)
    mixed = cross_attend(linear(x, f"{name}.q_proj", x.width, bias=True), memory)
    return linear(mixed, f"{name}.out_proj", x.width, bias=True)


def feed_forward(layer: str, x: Tensor, inner_width: int) -> Tensor:
    inner = gelu(linear(layer_norm(x, f"{layer}.final_layer_norm", _EPSILON), f"{layer}.fc1", inner_width, bias=True))
    return linear(inner, f"{layer}.fc2", x.width, bias=True)
