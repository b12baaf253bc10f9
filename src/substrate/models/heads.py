"""What follows the layers of an encoder of texts. The checkpoint's config and sentence-transformers files choose."""

from collections.abc import Callable

from substrate.graph.layers import encoder, linear, normalize, pool, tanh
from substrate.graph.ops import Tensor
from substrate.models.checkpoint import Checkpoint
from substrate.models.labels import Head
from substrate.models.network import Network
from substrate.models.sentences import Dense, read_sentences

ToLogits = Callable[[Tensor, int], Tensor]  # from the last layer's rows, for so many labels


def classifier(x: Tensor, labels: int) -> Tensor:
    return linear(x, "classifier", labels, bias=True, precise=True)


def pooler(dense: str, last: str, activation: Callable[[Tensor], Tensor] = tanh) -> ToLogits:
    """BERT's head, which takes the first token through two layers."""

    def to_logits(x: Tensor, labels: int) -> Tensor:
        x = activation(linear(pool(x, "first"), dense, x.width, bias=True, precise=True))
        return linear(x, last, labels, bias=True, precise=True)

    return to_logits


def with_head(
    config: Head, checkpoint: Checkpoint, x: Tensor, positions: int, of_text: ToLogits, of_tokens: ToLogits = classifier
) -> Network:
    """A classifier of texts that has one label is a reranker."""
    labels, context = len(config.labels), context_for(checkpoint, positions)
    match config.task:
        case "" | "MaskedLM" | "PreTraining":
            return embedder(checkpoint, x, positions)
        case "SequenceClassification":
            return Network("rerank" if labels == 1 else "classify", encoder(of_text(x, labels), context=context))
        case "TokenClassification":
            return Network("classify", encoder(of_tokens(x, labels), context=context))
    served = "embedding, SequenceClassification and TokenClassification"
    raise ValueError(f"its head is for {config.task}; those that are served are for {served}")


def embedder(checkpoint: Checkpoint, x: Tensor, positions: int) -> Network:
    sentences = read_sentences(checkpoint)
    x = pool(x, sentences.pooling)
    for dense in sentences.after_pooling:
        x = _dense(dense, x) if dense else normalize(x)
    return Network("embed", encoder(x, context=context_for(checkpoint, positions)))


def context_for(checkpoint: Checkpoint, positions: int) -> int:
    if (context := min(positions, read_sentences(checkpoint).max_length)) < 2:
        raise ValueError("max_position_embeddings leaves no room for a text")
    return context


def _dense(dense: Dense, x: Tensor) -> Tensor:
    x = linear(x, f"{dense.folder}.linear", dense.out_features, dense.bias, precise=True)
    return tanh(x) if dense.activation_function.endswith("Tanh") else x
