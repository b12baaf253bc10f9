"""Qwen3: a Llama with a norm on each head of its queries and keys. It also serves as an embedder and a reranker."""

from typing import Literal

from substrate.graph.layers import embed, encoder, pool, rms_norm, scale
from substrate.graph.ops import Linear, Tensor, Weight
from substrate.models import heads
from substrate.models.architectures import llama, qwen2
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import HeadSize
from substrate.models.network import Network
from substrate.models.sentences import read_sentences


class Config(qwen2.Family, frozen=True):
    head_dim: HeadSize = 128
    architectures: list[Literal["Qwen3ForCausalLM", "Qwen3Model"]] | None = None
    is_causal: Literal[True] = True
    use_bidirectional_attention: Literal[False] = False


def build(config: Config, checkpoint: Checkpoint) -> Network:
    if not checkpoint.has("modules.json"):
        return llama.language_model(config, projections)
    x = llama.layers(config, "model", embed("model.embed_tokens", config.vocab_size, config.hidden_size), projections)
    if not (answers := read_sentences(checkpoint).answers):
        return heads.embedder(checkpoint, x, config.max_position_embeddings)
    last = pool(x, "last")
    score = logit(config, last, answers.true_token_id)
    if answers.false_token_id is not None:
        score = score + scale(logit(config, last, answers.false_token_id), -1.0)
    return Network("rerank", encoder(score, context=heads.context_for(checkpoint, config.max_position_embeddings)))


def logit(config: Config, x: Tensor, token: int) -> Tensor:
    """One row of the output layer."""
    if token >= config.vocab_size:
        raise ValueError(f"its vocab_size is too small for token {token}, which LogitScore names")
    name = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
    return x.then(Linear(Weight(f"{name}.weight", (1, x.width), (token, config.vocab_size)), precise=True), width=1)


def projections(config: llama.Family, name: str, x: Tensor) -> list[Tensor]:
    queries, keys, values = llama.projections(config, name, x)
    queries = rms_norm(queries, f"{name}.q_norm", config.rms_norm_eps, config.head_size)
    return [queries, rms_norm(keys, f"{name}.k_norm", config.rms_norm_eps, config.head_size), values]
