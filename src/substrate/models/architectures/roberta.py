"""RoBERTa, which is BERT with its positions counted from after the padding token's id."""

from substrate.models import heads
from substrate.models.architectures import bert
from substrate.models.checkpoint import Checkpoint
from substrate.models.network import Network

Config = bert.Config
HEAD = heads.pooler("classifier.dense", "classifier.out_proj")


def build(config: Config, checkpoint: Checkpoint) -> Network:
    first = (1 if config.pad_token_id is None else config.pad_token_id) + 1
    x = bert.layers(config, "roberta.encoder", bert.Names(), bert.embeddings(config, "roberta", first))
    return heads.with_head(config, checkpoint, x, config.max_position_embeddings - first, HEAD)
