"""XLM-RoBERTa, which is BERT under other names, with its positions counted from after the padding token's id."""

from substrate.models.architectures import bert
from substrate.models.checkpoint import Checkpoint
from substrate.models.network import Network

Config = bert.Config


def build(config: Config, checkpoint: Checkpoint) -> Network:
    first_position = (1 if config.pad_token_id is None else config.pad_token_id) + 1
    return bert.network(config, checkpoint, "roberta", ("classifier.dense", "classifier.out_proj"), first_position)
