"""BERT and the encoders of its shape, such as MiniLM, E5 and BGE. Its relatives give their layers other names."""

from dataclasses import dataclass
from typing import Literal

from substrate.graph.layers import add_positions, add_segments, attention, embed, gelu, layer_norm, linear
from substrate.graph.ops import DistanceBiases, Tensor
from substrate.models import heads
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Gelu, Layers, Positions, Positive, Size, Token, head_size
from substrate.models.labels import Head
from substrate.models.network import Network


class Config(Head, frozen=True):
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


@dataclass(frozen=True)
class Names:
    """Of the modules in a layer."""

    projections: tuple[str, ...] = "attention.self.query", "attention.self.key", "attention.self.value"
    mixed: str = "attention.output.dense"
    first_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    second_norm: str = "output.LayerNorm"


def build(config: Config, checkpoint: Checkpoint) -> Network:
    x = layers(config, "bert.encoder", Names(), embeddings(config, "bert", first_position=0))
    head = heads.pooler("bert.pooler.dense", "classifier")
    return heads.with_head(config, checkpoint, x, config.max_position_embeddings, head)


def embeddings(config: Config, name: str, first_position: int, has_segments: bool = True) -> Tensor:
    x = embed(f"{name}.embeddings.word_embeddings", config.vocab_size, config.hidden_size)
    x = add_positions(x, f"{name}.embeddings.position_embeddings", config.max_position_embeddings, first_position)
    if has_segments:
        x = add_segments(x, f"{name}.embeddings.token_type_embeddings", config.type_vocab_size)
    return layer_norm(x, f"{name}.embeddings.LayerNorm", config.layer_norm_eps)


def layers(config: Config, name: str, names: Names, x: Tensor, biases: DistanceBiases | None = None) -> Tensor:
    """In the last few, four products keep 16 bits: a text of a few words has too few rows for their errors to average
    out, and at 8 bits MiniLM's cosine for one such text in twelve is under 0.999."""
    width, epsilon = config.hidden_size, config.layer_norm_eps
    size = head_size(width, config.num_attention_heads)
    for index in range(config.num_hidden_layers):
        layer, later = f"{name}.layer.{index}", config.num_hidden_layers - index - 1
        queries, keys = (linear(x, f"{layer}.{part}", width, bias=True) for part in names.projections[:2])
        values = linear(x, f"{layer}.{names.projections[2]}", width, bias=True, precise=later < 3)
        mixed = attention(queries, keys, values, size, "all", biases=biases)
        x = layer_norm(x + linear(mixed, f"{layer}.{names.mixed}", width, True), f"{layer}.{names.first_norm}", epsilon)
        inner = linear(x, f"{layer}.{names.up}", config.intermediate_size, bias=True, precise=later == 1)
        x = x + linear(gelu(inner, config.hidden_act), f"{layer}.{names.down}", width, bias=True)
        x = layer_norm(x, f"{layer}.{names.second_norm}", epsilon)
    return x
