"""Qwen3.5 and 3.6 with experts. Beside the few that it chooses, every token takes one that is shared."""

from typing import Literal

from substrate.graph.layers import combine, dispatch, expert_linear, gated, linear, route, sigmoid, silu
from substrate.graph.ops import Tensor
from substrate.models.architectures import llama, qwen3_5_text
from substrate.models.config import ChosenExperts, Experts, Size, check_experts


class Config(qwen3_5_text.Family, frozen=True):
    num_experts: Experts = 256
    num_experts_per_tok: ChosenExperts = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    architectures: list[Literal["Qwen3_5MoeForCausalLM"]] | None = None

    def feed_forward(self, name: str, x: Tensor) -> Tensor:
        check_experts(self.num_experts, self.num_hidden_layers)
        routes = route(linear(x, f"{name}.gate", self.num_experts, precise=True), self.num_experts_per_tok, True)
        copies, experts, width = dispatch(x, routes), f"{name}.experts", self.moe_intermediate_size
        gate, up = (expert_linear(copies, routes, experts, f"{part}_proj", width) for part in ("gate", "up"))
        chosen = combine(expert_linear(silu(gate) * up, routes, experts, "down_proj", x.width), routes)
        shared = llama.swiglu(f"{name}.shared_expert", x, self.shared_expert_intermediate_size)
        return chosen + gated(shared, sigmoid(linear(x, f"{name}.shared_expert_gate", 1, precise=True)))


build = qwen3_5_text.build
