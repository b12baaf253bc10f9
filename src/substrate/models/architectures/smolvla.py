"""SmolVLA, as LeRobot saves it. SmolVLM reads the cameras, the task and the state once. A narrower Llama, the expert,
then turns noise into a chunk of actions, in a few steps along a flow that each look back at what SmolVLM left.

The sequence that SmolVLM reads is the prefix. The state is its second segment, so nothing else attends to it.
"""

from typing import Annotated, Literal

import msgspec

from substrate.graph.layers import (
    angles,
    attention,
    cross_attend,
    embed,
    encoder,
    features,
    join,
    linear,
    overlay,
    rms_norm,
    scale,
    silu,
    store_cross_kv,
)
from substrate.graph.ops import CrossKV, Graph, Tensor, Weight
from substrate.models.architectures import idefics3, llama
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Size
from substrate.models.network import Network
from substrate.models.policies import SMOLVLM, Count, FlowConfig

_BACKBONE, _EXPERT = "model.vlm_with_expert.vlm.model", "model.vlm_with_expert.lm_expert"
_ROTARY_BASE = 10_000  # whatever the backbone's config says


class Config(FlowConfig, frozen=True):
    vlm_model_name: str = SMOLVLM
    num_steps: Count = 10
    resize_imgs_with_padding: tuple[Size, Size] = (512, 512)
    num_vlm_layers: int = 16
    num_expert_layers: int = -1
    attention_mode: Literal["cross_attn", "self_attn"] = "cross_attn"
    self_attn_every_n_layers: int = 2
    expert_width_multiplier: Annotated[float, msgspec.Meta(gt=0, le=16)] = 0.75
    rtc_training_max_delay: Literal[0] = 0
    use_cache: Literal[True] = True
    add_image_special_tokens: Literal[False] = False
    adapt_to_pi_aloha: Literal[False] = False
    use_delta_joint_actions_aloha: Literal[False] = False


class SmolVla:
    """The sizes that follow from its config and its backbone's, and its graphs."""

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self.backbone_files = config, checkpoint.named_by_config(config.vlm_model_name)
        self.backbone = backbone = self.backbone_files.read_as("config.json", idefics3.Config)
        self.text, vision = backbone.text_config, backbone.vision_config
        if config.resize_imgs_with_padding != (vision.image_size,) * 2:
            raise ValueError(f"resize_imgs_with_padding must be the backbone's image size, {vision.image_size}")
        self.image_rows = (vision.image_size // vision.patch_size // backbone.scale_factor) ** 2
        self.prefix_rows = len(config.cameras) * self.image_rows + config.tokenizer_max_length + 1
        self.expert_width = int(self.text.hidden_size * config.expert_width_multiplier)
        self.layers = min(self.text.num_hidden_layers, config.num_vlm_layers if config.num_vlm_layers > 0 else 2**31)
        self.stride, rest = divmod(
            self.layers, config.num_expert_layers if config.num_expert_layers > 0 else self.layers
        )
        if rest or self.expert_width % 2 or not self.expert_width:
            raise ValueError("num_expert_layers must divide num_vlm_layers, and the expert's width must be even")
        self.state_matrix = Weight("model.state_proj.weight", (self.text.hidden_size, config.max_state_dim))
        self.state_bias = Weight("model.state_proj.bias", (self.text.hidden_size,))
        size = self.text.head_size
        self._frequencies = [_ROTARY_BASE ** (-index / size) for index in range(0, size, 2)]
        self._kv_width = self.text.widths[1]

    def prefix(self) -> Graph:
        """The rows of the images and of the state come with the sequence."""
        text, name, turn = self.text, f"{_BACKBONE}.text_model", angles(self._frequencies)
        x = overlay(embed(f"{name}.embed_tokens", text.vocab_size, text.hidden_size), self.backbone.image_token_id)
        x, memories = scale(x, text.hidden_size**0.5), []
        for index in range(self.layers):
            layer = f"{name}.layers.{index}"
            queries, keys, values = self._projections(layer, x, turn)
            if index % self.stride == 0:
                kept, expert = (keys, values), f"{_EXPERT}.layers.{index // self.stride}.self_attn"
                if self._crosses(index):  # the expert's own view of them, which is the same at every step
                    kept = self._again(keys, f"{expert}.k_proj"), self._again(values, f"{expert}.v_proj")
                memories.append(store_cross_kv(*kept, self._memory(index)))
            x = self._rest_of_layer(text, layer, x, attention(queries, keys, values, text.head_size, "segments"))
        return encoder(*memories, context=self.prefix_rows)

    def expert(self) -> Graph:
        """A row comes with one noisy action and then the embedding of the time. It gives that action's velocity."""
        width, size = self.expert_width, self.config.max_action_dim
        config = msgspec.structs.replace(self.text, intermediate_size=-(-4 * (2 * width // 3) // 256) * 256)
        actions, time = features(size, of=size + width), features(width, first=size, of=size + width)
        x = join(linear(actions, "model.action_in_proj", width, bias=True, precise=True), time)
        x = silu(linear(x, "model.action_time_mlp_in", width, bias=True, precise=True))
        x = linear(x, "model.action_time_mlp_out", width, bias=True, precise=True)
        own_turn, later_turn = angles(self._frequencies), angles(self._frequencies, after_memory=True)
        for index in range(0, self.layers, self.stride):
            layer, memory = f"{_EXPERT}.layers.{index // self.stride}", self._memory(index)
            turn = own_turn if self._crosses(index) else later_turn
            queries, keys, values = self._projections(layer, x, turn)
            mixed = (
                cross_attend(queries, memory) if self._crosses(index) else cross_attend(queries, memory, (keys, values))
            )
            x = self._rest_of_layer(config, layer, x, mixed)
        x = rms_norm(x, f"{_EXPERT}.norm", config.rms_norm_eps)
        return encoder(
            linear(x, "model.action_out_proj", size, bias=True, precise=True), context=self.config.chunk_size
        )

    def _projections(self, layer: str, x: Tensor, turn: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        normed = rms_norm(x, f"{layer}.input_layernorm", self.text.rms_norm_eps)
        return llama.rotated(self.text.head_size, turn, llama.projections(self.text, f"{layer}.self_attn", normed))

    def _rest_of_layer(self, config: llama.Family, layer: str, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + linear(mixed, f"{layer}.self_attn.o_proj", x.width, config.attention_bias)
        normed = rms_norm(x, f"{layer}.post_attention_layernorm", config.rms_norm_eps)
        return x + llama.feed_forward(config, f"{layer}.mlp", normed)

    def _again(self, x: Tensor, name: str) -> Tensor:
        return linear(x, name, x.width, self.text.attention_bias, precise=True)

    def _crosses(self, index: int) -> bool:
        """Whether the expert attends to the prefix alone here, and not to its own rows as well."""
        every = self.config.self_attn_every_n_layers
        return self.config.attention_mode == "cross_attn" and not (every > 0 and index % every == 0)

    def _memory(self, index: int) -> CrossKV:
        rows = self.prefix_rows + self.config.chunk_size
        return CrossKV(index // self.stride, rows, self._kv_width, self.text.head_size, partly_filled=True)


def build(config: Config, checkpoint: Checkpoint) -> Network:
    policy = SmolVla(config, checkpoint)
    patch = policy.backbone.vision_config.patch_size
    vision = idefics3.vision_encoder(policy.backbone, _BACKBONE, features(3 * patch**2))
    # The expert may need nothing of the backbone's last layers, which are in the checkpoint all the same.
    norms = (f"{_BACKBONE}.text_model.layers.{index}.input_layernorm.weight" for index in range(policy.layers))
    others = policy.state_matrix, policy.state_bias, *(Weight(name, (policy.text.hidden_size,)) for name in norms)
    return Network("act", policy.expert(), vision, policy.prefix(), others)
