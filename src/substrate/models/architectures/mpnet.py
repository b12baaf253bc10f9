"""MPNet: a RoBERTa whose attention adds a learned bias for the distance from the query to the key, as T5's does."""

from typing import Literal

from substrate.graph.ops import DistanceBiases, Weight
from substrate.models import heads
from substrate.models.architectures import bert, roberta
from substrate.models.checkpoint import Checkpoint
from substrate.models.network import Network

_NAMES = bert.Names(tuple(f"attention.attn.{part}" for part in "qkv"), "attention.attn.o", "attention.LayerNorm")
_FIRST_POSITION, _FARTHEST = 2, 128


class Config(bert.Config, frozen=True):
    relative_attention_num_buckets: Literal[32] = 32


def build(config: Config, checkpoint: Checkpoint) -> Network:
    table = Weight("mpnet.encoder.relative_attention_bias.weight", (32, config.num_attention_heads))
    biases = DistanceBiases(table, tuple(map(bucket_of, range(-_FARTHEST, _FARTHEST + 1))))
    x = bert.embeddings(config, "mpnet", _FIRST_POSITION, has_segments=False)
    x = bert.layers(config, "mpnet.encoder", _NAMES, x, biases)
    return heads.with_head(config, checkpoint, x, config.max_position_embeddings - _FIRST_POSITION, roberta.HEAD)


def bucket_of(distance: int) -> int:
    """Each direction has 16. The first eight hold one distance each, and the rest widen by a factor of √2."""
    far = abs(distance)
    return 16 * (distance > 0) + (far if far < 8 else min((far * far).bit_length() + 1, 15))
