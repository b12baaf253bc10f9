"""Whisper. Its encoder hears a window of audio once, and leaves each layer of the decoder its keys and values.

The two also give out the keys and the queries of the heads that tell when each word was said.
"""

import contextlib
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from substrate.core.errors import SetupError
from substrate.graph.layers import (
    add_positions,
    attention,
    columns,
    convolve,
    cross_attend,
    decoder,
    embed,
    encoder,
    features,
    gelu,
    join,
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


class _Generation(msgspec.Struct):
    alignment_heads: Annotated[list[tuple[int, int]], msgspec.Meta(max_length=64)] = []  # layers and heads


def build(config: Config, checkpoint: Checkpoint) -> Network:
    layers, heads = range(config.decoder_layers), range(config.decoder_attention_heads)
    size = head_size(config.d_model, len(heads))
    memories = [CrossKV(layer, config.max_source_positions, config.d_model, size) for layer in layers]
    aligning = []
    with contextlib.suppress(SetupError):  # it then transcribes, and times no words
        aligning = checkpoint.read_as("generation_config.json", _Generation).alignment_heads
    # A distilled model may have its teacher's list.
    if checkpoint.is_in_a_first_bundle or not all(layer in layers and head in heads for layer, head in aligning):
        aligning = []
    return Network("transcribe", text_decoder(config, memories, aligning), audio_encoder(config, memories, aligning))


def audio_encoder(config: Config, memories: Sequence[CrossKV], aligning: Sequence[tuple[int, int]]) -> Graph:
    x = features(config.num_mel_bins)
    x = gelu(convolve(window(x, 3, before=1), "model.encoder.conv1", config.d_model, (3,)))
    x = gelu(convolve(window(x, 3, stride=2, before=1), "model.encoder.conv2", config.d_model, (3,)))
    x = add_positions(x, "model.encoder.embed_positions", config.max_source_positions)
    for index in range(config.encoder_layers):
        layer = f"model.encoder.layers.{index}"
        x = x + self_attention(layer, x, config.encoder_attention_heads, "all")
        x = x + feed_forward(layer, x, config.encoder_ffn_dim)
    x = layer_norm(x, "model.encoder.layer_norm", _EPSILON)
    pairs = [keys_and_values(f"model.decoder.layers.{memory.layer}.encoder_attn", x) for memory in memories]
    stored = [store_cross_kv(*pair, memory) for pair, memory in zip(pairs, memories, strict=True)]
    keys = heads_of([keys for keys, _ in pairs], aligning, memories[0].head_size)
    return encoder(*stored, *[keys] if keys else [], context=2 * config.max_source_positions)


def text_decoder(config: Config, memories: Sequence[CrossKV], aligning: Sequence[tuple[int, int]]) -> Graph:
    x = embed("model.decoder.embed_tokens", config.vocab_size, config.d_model)
    x = add_positions(x, "model.decoder.embed_positions", config.max_target_positions)
    queries = []
    for memory in memories:
        layer = f"model.decoder.layers.{memory.layer}"
        x = x + self_attention(layer, x, config.decoder_attention_heads, "earlier")
        normed = layer_norm(x, f"{layer}.encoder_attn_layer_norm", _EPSILON)
        queries.append(linear(normed, f"{layer}.encoder_attn.q_proj", x.width, bias=True))
        x = x + linear(cross_attend(queries[-1], memory), f"{layer}.encoder_attn.out_proj", x.width, bias=True)
        x = x + feed_forward(layer, x, config.decoder_ffn_dim)
    x = layer_norm(x, "model.decoder.layer_norm", _EPSILON)
    logits = linear(x, "model.decoder.embed_tokens" if config.tie_word_embeddings else "proj_out", config.vocab_size)
    return decoder(logits, config.max_target_positions, heads_of(queries, aligning, memories[0].head_size))


def heads_of(layers: Sequence[Tensor], chosen: Sequence[tuple[int, int]], size: int) -> Tensor | None:
    """Side by side."""
    if len(chosen) < 2:
        return next((columns(layers[layer], head * size, size) for layer, head in chosen), None)
    left, right = (heads_of(layers, half, size) for half in (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]))
    return left and right and join(left, right)


def keys_and_values(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    return linear(x, f"{name}.k_proj", x.width), linear(x, f"{name}.v_proj", x.width, bias=True)


def self_attention(layer: str, x: Tensor, heads: int, mask: AttentionMask) -> Tensor:
    name, x = f"{layer}.self_attn", layer_norm(x, f"{layer}.self_attn_layer_norm", _EPSILON)
    queries = linear(x, f"{name}.q_proj", x.width, bias=True)
    mixed = attention(queries, *keys_and_values(name, x), head_size(x.width, heads), mask)
    return linear(mixed, f"{name}.out_proj", x.width, bias=True)


def feed_forward(layer: str, x: Tensor, inner_width: int) -> Tensor:
    inner = gelu(linear(layer_norm(x, f"{layer}.final_layer_norm", _EPSILON), f"{layer}.fc1", inner_width, bias=True))
    return linear(inner, f"{layer}.fc2", x.width, bias=True)
