"""Llama 1 to 3, and the models of the same shape, such as SmolLM2. Its relatives replace a part or two."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import msgspec

from substrate.graph.layers import attention, decoder, embed, linear, rms_norm, rotate, silu
from substrate.graph.ops import Tensor
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import HeadSize, Layers, Positions, Positive, Size
from substrate.models.network import Network
from substrate.models.rope import Rope, rope_angles


class Family(msgspec.Struct, frozen=True):
    """What the configs of Llama and its relatives have in common."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: HeadSize | None = None
    max_position_embeddings: Positions = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    per_layer_config: None = None

    @property
    def head_size(self) -> int:
        if not (size := self.head_dim or self.hidden_size // self.num_attention_heads):
            raise ValueError("num_attention_heads is more than hidden_size")
        return size

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        shared = (self.num_key_value_heads or self.num_attention_heads) * self.head_size
        return self.num_attention_heads * self.head_size, shared, shared

    def rope(self) -> Rope:
        rope = self.rope_scaling or self.rope_parameters or Rope()
        if rope.partial_rotary_factor not in (None, 1):
            raise ValueError("partial_rotary_factor is not supported in this architecture")
        return rope

    def windows(self) -> list[int]:
        return [0] * self.num_hidden_layers


class Config(Family, frozen=True):
    architectures: list[Literal["LlamaForCausalLM", "LLaMAForCausalLM"]] | None = None


C = TypeVar("C", bound=Family)
Project = Callable[[C, str, Tensor], Sequence[Tensor]]
Feed = Callable[[C, str, Tensor], Tensor]


def projections(config: Family, name: str, x: Tensor) -> list[Tensor]:
    widths = zip("qkv", config.widths, strict=True)
    return [linear(x, f"{name}.{part}_proj", width, config.attention_bias) for part, width in widths]


def rotated(head_size: int, turn: Tensor, projected: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = projected
    return rotate(queries, turn, head_size), rotate(keys, turn, head_size), values


def feed_forward(config: Family, name: str, x: Tensor) -> Tensor:
    return swiglu(name, x, config.intermediate_size, config.mlp_bias)


def swiglu(name: str, x: Tensor, width: int, bias: bool = False) -> Tensor:
    gate, up = (linear(x, f"{name}.{part}_proj", width, bias) for part in ("gate", "up"))
    return linear(silu(gate) * up, f"{name}.down_proj", x.width, bias)


def layers(config: C, name: str, x: Tensor, project: Project[C] = projections, feeds: Sequence[Feed[C]] = ()) -> Tensor:
    """`feeds` has a function for each layer, to take the place of `feed_forward`."""
    size, epsilon = config.head_size, config.rms_norm_eps
    turn = rope_angles(config.rope(), config.rope_theta, size, config.max_position_embeddings)
    for index, window in enumerate(config.windows()):
        layer = f"{name}.layers.{index}"
        projected = project(config, f"{layer}.self_attn", rms_norm(x, f"{layer}.input_layernorm", epsilon))
        mixed = attention(*rotated(size, turn, projected), size, "earlier", window)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj", x.width, config.attention_bias)
        feed = feeds[index] if feeds else feed_forward
        x = x + feed(config, f"{layer}.mlp", rms_norm(x, f"{layer}.post_attention_layernorm", epsilon))
    return rms_norm(x, f"{name}.norm", epsilon)


def language_model(config: C, project: Project[C] = projections, feeds: Sequence[Feed[C]] = ()) -> Network:
    x = layers(config, "model", embed("model.embed_tokens", config.vocab_size, config.hidden_size), project, feeds)
    logits = linear(x, "model.embed_tokens" if config.tie_word_embeddings else "lm_head", config.vocab_size)
    return Network("generate", decoder(logits, config.rope().context(config.max_position_embeddings)))


def build(config: Config, _: Checkpoint) -> Network:
    return language_model(config)
