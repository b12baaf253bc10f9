"""DistilBERT: a BERT under other names, with no segments."""

from substrate.graph.layers import relu
from substrate.models import heads
from substrate.models.architectures import bert
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Gelu, Layers, Positions, Size
from substrate.models.labels import Head
from substrate.models.network import Network

_PROJECTIONS = "attention.q_lin", "attention.k_lin", "attention.v_lin"
_NAMES = bert.Names(_PROJECTIONS, "attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm")


class Config(Head, frozen=True):
    vocab_size: Size
    dim: Size
    hidden_dim: Size
    n_layers: Layers
    n_heads: Size
    max_position_embeddings: Positions = 512
    activation: Gelu = "gelu"


def build(config: Config, checkpoint: Checkpoint) -> Network:
    sizes = config.vocab_size, config.dim, config.hidden_dim, config.n_layers, config.n_heads
    shape = bert.Config(*sizes, config.max_position_embeddings, hidden_act=config.activation)
    x = bert.embeddings(shape, "distilbert", first_position=0, has_segments=False)
    x = bert.layers(shape, "distilbert.transformer", _NAMES, x)
    head = heads.pooler("pre_classifier", "classifier", relu)
    return heads.with_head(config, checkpoint, x, config.max_position_embeddings, head)
