"""BERT and the encoders of its shape, such as MiniLM, E5 and BGE: as embedding models, or as rerankers."""

from typing import Literal

import msgspec

from substrate.graph.layers import (
    add_positions,
    add_segments,
    attention,
    embed,
    encoder,
    gelu,
    layer_norm,
    linear,
    normalize,
    pool,
    tanh,
)
from substrate.graph.ops import Tensor
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Gelu, Layers, Positions, Positive, Size, Token, head_size
from substrate.models.network import Network
from substrate.models.sentences import read_sentences


class Config(msgspec.Struct, frozen=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    max_position_embeddings: Positions = 512
    type_vocab_size: Size = 2
    pad_token_id: Token | None = None
    layer_norm_eps: Positive = 1e-12
    hidden_act: Gelu = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    architectures: list[str] | None = None
    id2label: dict[str, str] | None = None


def build(config: Config, checkpoint: Checkpoint) -> Network:
    return network(config, checkpoint, "bert", head=("bert.pooler.dense", "classifier"), first_position=0)


def network(config: Config, checkpoint: Checkpoint, name: str, head: tuple[str, str], first_position: int) -> Network:
    sentences = read_sentences(checkpoint)
    if (context := min(config.max_position_embeddings - first_position, sentences.max_length)) < 2:
        raise ValueError("max_position_embeddings leaves no room for a text")
    x = embed(f"{name}.embeddings.word_embeddings", config.vocab_size, config.hidden_size)
    x = add_positions(x, f"{name}.embeddings.position_embeddings", config.max_position_embeddings, first_position)
    x = add_segments(x, f"{name}.embeddings.token_type_embeddings", config.type_vocab_size)
    x = layer_norm(x, f"{name}.embeddings.LayerNorm", config.layer_norm_eps)
    for index in range(config.num_hidden_layers):
        x = layer(config, f"{name}.encoder.layer.{index}", x, later=config.num_hidden_layers - index - 1)

    task = (config.architectures or [""])[0].partition("For")[2]
    if task in ("", "MaskedLM", "PreTraining"):
        x = pool(x, sentences.pooling)
        return Network("embed", encoder(normalize(x) if sentences.normalized else x, context=context))
    if task != "SequenceClassification" or len(config.id2label or ()) != 1:
        raise ValueError(f"its head is for {task}; only embedding models and rerankers with one label are served")
    x = tanh(linear(pool(x, "first"), head[0], config.hidden_size, bias=True, precise=True))
    return Network("rerank", encoder(linear(x, head[1], 1, bias=True, precise=True), context=context))


def layer(config: Config, name: str, x: Tensor, later: int) -> Tensor:
    """`later` layers follow. In the last few, four products keep 16 bits: a text of a few words has too few rows for
    their errors to average out, and at 8 bits MiniLM's cosine for one such text in twelve is under 0.999."""
    width, epsilon = config.hidden_size, config.layer_norm_eps
    queries, keys = (linear(x, f"{name}.attention.self.{part}", width, bias=True) for part in ("query", "key"))
    values = linear(x, f"{name}.attention.self.value", width, bias=True, precise=later < 3)
    mixed = attention(queries, keys, values, head_size(width, config.num_attention_heads), "all")
    x = x + linear(mixed, f"{name}.attention.output.dense", width, bias=True)
    x = layer_norm(x, f"{name}.attention.output.LayerNorm", epsilon)
    inner = linear(x, f"{name}.intermediate.dense", config.intermediate_size, bias=True, precise=later == 1)
    inner = gelu(inner, config.hidden_act)
    return layer_norm(x + linear(inner, f"{name}.output.dense", width, bias=True), f"{name}.output.LayerNorm", epsilon)
