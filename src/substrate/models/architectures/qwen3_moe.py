"""Qwen3's mixtures of experts: in place of a layer's one feed-forward network, a token takes a few of many."""

from typing import Literal

from substrate.graph.layers import combine, dispatch, expert_linear, linear, route, silu
from substrate.graph.ops import Tensor
from substrate.models.architectures import llama, qwen3
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import ChosenExperts, Experts, Positions, Size, Window, check_experts, layer_windows
from substrate.models.network import Network


class Config(llama.Family, frozen=True):
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Positions = 32_768
    use_sliding_window: bool = False
    sliding_window: Window | None = 4096
    num_experts: Experts = 128
    num_local_experts: Experts | None = None  # the newer name
    num_experts_per_tok: ChosenExperts = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    architectures: list[Literal["Qwen3MoeForCausalLM"]] | None = None

    @property
    def experts(self) -> int:
        return self.num_experts if self.num_local_experts is None else self.num_local_experts

    def windows(self) -> list[int]:
        return layer_windows(self.num_hidden_layers, self.sliding_window if self.use_sliding_window else None, None)

    def is_dense(self, layer: int) -> bool:
        return not self.experts or layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step > 0


def build(config: Config, _: Checkpoint) -> Network:
    check_experts(config.experts, config.num_hidden_layers)
    feeds = [llama.feed_forward if config.is_dense(index) else mixture for index in range(config.num_hidden_layers)]
    return llama.language_model(config, qwen3.projections, feeds)


def mixture(config: Config, name: str, x: Tensor) -> Tensor:
    # A small error in a score can change the choice, and so the whole result.
    scores = linear(x, f"{name}.gate", config.experts, precise=True)
    routes = route(scores, config.num_experts_per_tok, config.norm_topk_prob)
    copies, experts = dispatch(x, routes), f"{name}.experts"
    gate = expert_linear(copies, routes, experts, "gate_proj", config.moe_intermediate_size)
    up = expert_linear(copies, routes, experts, "up_proj", config.moe_intermediate_size)
    return combine(expert_linear(silu(gate) * up, routes, experts, "down_proj", x.width), routes)
