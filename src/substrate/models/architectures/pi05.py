"""π0.5, as LeRobot saves it. PaliGemma reads the cameras and a prompt, which spells the task and the state, once. A
narrower Gemma, the expert, then turns noise into a chunk of actions. The flow's time sets its norms and its gates.

The config only names the sizes, so they are taken from the tensors.
"""

import itertools
from typing import Literal

from substrate.graph.layers import (
    angles,
    attention,
    cross_attend,
    embed,
    encoder,
    features,
    fused_linears,
    gelu,
    linear,
    overlay,
    plain_rms_norm,
    rms_norm,
    scale,
    silu,
    store_cross_kv,
)
from substrate.graph.ops import CrossKV, Graph, Tensor
from substrate.models.architectures import idefics3, llama
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Size
from substrate.models.network import Network
from substrate.models.policies import Count, FlowConfig
from substrate.models.tensors import spellings

_PALIGEMMA, _EXPERT = "model.paligemma_with_expert.paligemma", "model.paligemma_with_expert.gemma_expert.model"
_TEXT, _VISION = f"{_PALIGEMMA}.model.language_model", f"{_PALIGEMMA}.model.vision_tower.vision_model"
_ROTARY_BASE, _EPSILON, _VISION_HEADS = 10_000, 1e-6, 16  # no tensor shows these
IMAGE_TOKEN = 0  # Gemma's padding, which no prompt has


class Config(FlowConfig, frozen=True):
    tokenizer_max_length: Count = 200
    num_inference_steps: Count = 10
    image_resolution: tuple[Size, Size] = (224, 224)
    use_visual_memory: Literal[False] = False
    use_proprioceptive_memory: Literal[False] = False


class Pi05:
    """The sizes of its tensors, and its graphs."""

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self._shapes = config, checkpoint.tensor_shapes()
        # The two are tied, and a checkpoint may have either.
        self._table = f"{_TEXT}.embed_tokens" if self._find(f"{_TEXT}.embed_tokens") else f"{_PALIGEMMA}.lm_head"
        self.vocabulary, self.width = self._shape(self._table)[:2]
        self.expert_width, self._layers = self._shape("model.action_in_proj")[0], self._count(f"{_TEXT}.layers")
        self._head_size = size = self._shape(f"{_TEXT}.layers.0.self_attn.k_proj")[0]  # all queries share one head
        width, *_, patch = self._shape(f"{_VISION}.embeddings.patch_embedding")
        side, inner = config.image_resolution[0], self._shape(f"{_VISION}.encoder.layers.0.mlp.fc1")[0]
        if config.image_resolution[1] != side or side % patch:
            raise ValueError(f"image_resolution must be a square of whole patches of {patch}")
        if size % 2 or self.expert_width % 2:
            raise ValueError("the sizes of a head and of the expert must be even")
        layers = self._count(f"{_VISION}.encoder.layers", "mlp.fc1")
        self.vision = idefics3.VisionConfig(width, inner, layers, _VISION_HEADS, image_size=side, patch_size=patch)
        self.image_rows = (side // patch) ** 2
        self._prefix_rows = len(config.cameras) * self.image_rows + config.tokenizer_max_length
        self._frequencies = [_ROTARY_BASE ** (-index / size) for index in range(0, size, 2)]

    def vision_encoder(self) -> Graph:
        x = idefics3.siglip(self.vision, _VISION, features(3 * self.vision.patch_size**2))
        x = linear(x, f"{_PALIGEMMA}.model.multi_modal_projector.linear", self.width, bias=True)
        return encoder(x, context=self.image_rows)

    def prefix(self) -> Graph:
        """The rows of the images come with the sequence."""
        x = overlay(scale(embed(self._table, self.vocabulary, self.width), self.width**0.5), IMAGE_TOKEN)
        turn, memories = angles(self._frequencies), []
        for index in range(self._layers):
            layer = f"{_TEXT}.layers.{index}"
            normed = rms_norm(x, f"{layer}.input_layernorm", _EPSILON, plus_one=True)
            queries, keys, values = self._projections(layer, normed, turn)
            memories.append(store_cross_kv(keys, values, self._memory(index)))
            mixed = attention(queries, keys, values, self._head_size, "all")
            x = x + linear(mixed, f"{layer}.self_attn.o_proj", x.width)
            x = x + self._feed_forward(layer, rms_norm(x, f"{layer}.post_attention_layernorm", _EPSILON, plus_one=True))
        return encoder(*memories, context=self._prefix_rows)

    def expert(self) -> Graph:
        """A row comes with one noisy action and then the embedding of the time. It gives that action's velocity."""
        width, size = self.expert_width, self.config.max_action_dim
        actions, time = features(size, of=size + width), features(width, first=size, of=size + width)
        for name in ("model.time_mlp_in", "model.time_mlp_out"):
            time = silu(linear(time, name, width, bias=True, precise=True))
        x = linear(actions, "model.action_in_proj", width, bias=True, precise=True)
        turn = angles(self._frequencies, after_memory=True)
        for index in range(self._layers):
            layer = f"{_EXPERT}.layers.{index}"
            normed, gate = _adaptive_norm(x, f"{layer}.input_layernorm", time)
            queries, keys, values = self._projections(layer, normed, turn)
            mixed = cross_attend(queries, self._memory(index), (keys, values), causal=False)
            x = x + linear(mixed, f"{layer}.self_attn.o_proj", width) * gate
            normed, gate = _adaptive_norm(x, f"{layer}.post_attention_layernorm", time)
            x = x + self._feed_forward(layer, normed) * gate
        x, _ = _adaptive_norm(x, f"{_EXPERT}.norm", time)
        velocities = linear(x, "model.action_out_proj", size, bias=True, precise=True)
        return encoder(velocities, context=self.config.chunk_size)

    def _projections(self, layer: str, x: Tensor, turn: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        widths = self._shape(f"{layer}.self_attn.q_proj")[0], self._head_size, self._head_size
        projected = [linear(x, f"{layer}.self_attn.{part}_proj", n) for part, n in zip("qkv", widths, strict=True)]
        return llama.rotated(self._head_size, turn, projected)

    def _feed_forward(self, layer: str, x: Tensor) -> Tensor:
        width = self._shape(f"{layer}.mlp.up_proj")[0]
        gate, up = (linear(x, f"{layer}.mlp.{part}_proj", width) for part in ("gate", "up"))
        return linear(gelu(gate, "gelu_pytorch_tanh") * up, f"{layer}.mlp.down_proj", x.width)

    def _memory(self, index: int) -> CrossKV:
        rows = self._prefix_rows + self.config.chunk_size
        return CrossKV(index, rows, self._head_size, self._head_size, partly_filled=True)

    def _find(self, module: str) -> tuple[int, ...]:
        return next((self._shapes[name] for name in spellings(f"{module}.weight") if name in self._shapes), ())

    def _shape(self, module: str) -> tuple[int, ...]:
        if len(shape := self._find(module)) < 2 or not all(shape):
            raise ValueError(f"π0.5 needs the matrix {module}.weight, which is missing")
        return shape

    def _count(self, layers: str, module: str = "self_attn.k_proj") -> int:
        return next(index for index in itertools.count() if not self._find(f"{layers}.{index}.{module}"))


def _adaptive_norm(x: Tensor, name: str, time: Tensor) -> tuple[Tensor, Tensor]:
    """Also the gate of what the layer will add."""
    gain, shift, gate = fused_linears(time, f"{name}.dense", *[x.width] * 3, bias=True)
    normed = plain_rms_norm(x, _EPSILON)
    return normed + normed * gain + shift, gate


def build(config: Config, checkpoint: Checkpoint) -> Network:
    policy = Pi05(config, checkpoint)
    return Network("act", policy.expert(), policy.vision_encoder(), policy.prefix())
