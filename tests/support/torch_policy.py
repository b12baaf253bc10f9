"""SmolVLA in PyTorch and float32, with transformers' own vision tower. It shares no arithmetic with the server."""

import math

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn import functional
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from substrate.models.checkpoint import Checkpoint
from tests.support.policies import BACKBONE, EXPERT, crosses


class TorchPolicy:
    def __init__(self, folder):
        checkpoint = Checkpoint.open(str(folder))
        self._config = checkpoint.read_json("config.json")
        backbone = checkpoint.named_by_config(self._config["vlm_model_name"]).folder
        sizes = transformers.AutoConfig.from_pretrained(backbone)
        sizes.vision_config._attn_implementation = "sdpa"
        self._text, self._tokenizer = sizes.text_config, Tokenizer.from_file(str(backbone / "tokenizer.json"))
        self._weights = {name: each.float() for name, each in load_file(folder / "model.safetensors").items()}
        self._statistics = load_file(next(folder.glob("policy_preprocessor_*.safetensors")))
        self._vision, self._connector = Idefics3VisionTransformer(sizes.vision_config).eval(), Idefics3Connector(sizes)
        for module, prefix in ((self._vision, "vision_model."), (self._connector, "connector.")):
            module.load_state_dict(
                {key: self._weights[f"{BACKBONE}model.{prefix}{key}"] for key in module.state_dict()}
            )

    @torch.inference_mode()
    def __call__(self, task, state, images, noise):
        """Actions in the robot's units."""
        config, statistics, text = self._config, self._statistics, f"{BACKBONE}model.text_model"
        state = (torch.tensor(state) - statistics["observation.state.mean"]) / (
            statistics["observation.state.std"] + 1e-8
        )
        words = self._weights[f"{text}.embed_tokens.weight"][self._tokenizer.encode(task + "\n").ids]
        x = torch.cat([*map(self._see, images.values()), words]) * math.sqrt(self._text.hidden_size)
        x = torch.cat([x, self._linear(functional.pad(state, (0, 32 - len(state)))[None], "model.state_proj")])
        visible, left = torch.ones(len(x), len(x), dtype=torch.bool), []
        visible[:-1, -1] = False
        for index in range(layers := min(config["num_vlm_layers"], self._text.num_hidden_layers)):
            queries, keys, values = self._project(x, f"{text}.layers.{index}", "qkv", 0)
            left.append((keys, values))
            x = self._finish(x, f"{text}.layers.{index}", queries, keys, values, visible)

        chunk, steps = torch.tensor(noise), config["num_steps"]
        stride = layers // config["num_expert_layers"] if config["num_expert_layers"] > 0 else 1
        for step in range(steps):
            chunk = chunk - self._velocity(chunk, 1 - step / steps, left, stride) / steps
        return (chunk[:, :6] * statistics["action.std"] + statistics["action.mean"]).numpy()

    def _see(self, image):
        side, pixels = self._config["resize_imgs_with_padding"][0], torch.tensor(image).permute(2, 0, 1)[None] / 255
        height, width = (int(size / (max(image.shape[:2]) / side)) for size in image.shape[:2])
        pixels = functional.interpolate(pixels, (height, width), mode="bilinear")
        pixels = functional.pad(pixels, (side - width, 0, side - height, 0)) * 2 - 1
        embeddings = self._vision.embeddings  # its own way to number the patches is off in float32
        x = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2) + embeddings.position_embedding.weight
        return self._connector(self._vision.post_layernorm(self._vision.encoder(x).last_hidden_state))[0]

    def _velocity(self, chunk, time, left, stride):
        x = self._linear(chunk, "model.action_in_proj")
        periods = 0.004 * 1000 ** torch.linspace(0, 1, x.shape[1] // 2, dtype=torch.float64)
        turns = 2 * math.pi * torch.tensor(time) / periods
        x = torch.cat([x, torch.cat([turns.sin(), turns.cos()]).float().expand_as(x)], 1)
        x = self._linear(functional.silu(self._linear(x, "model.action_time_mlp_in")), "model.action_time_mlp_out")
        for index in range(0, len(left), stride):
            layer, (keys, values) = f"{EXPERT}layers.{index // stride}", left[index]
            if crosses(self._config, index):
                (queries,), visible = self._project(x, layer, "q", 0), None
                keys, values = (
                    self._linear(each.flatten(1), f"{layer}.self_attn.{part}_proj").view_as(each)
                    for each, part in ((keys, "k"), (values, "v"))
                )
            else:
                queries, own_keys, own_values = self._project(x, layer, "qkv", len(keys))
                visible = torch.ones(len(x), len(keys) + len(x), dtype=torch.bool).tril(len(keys))
                keys, values = torch.cat([keys, own_keys]), torch.cat([values, own_values])
            x = self._finish(x, layer, queries, keys, values, visible)
        return self._linear(self._norm(x, f"{EXPERT}norm"), "model.action_out_proj")

    def _project(self, x, layer, parts, first):
        normed, size = self._norm(x, f"{layer}.input_layernorm"), self._text.head_dim
        turns = torch.arange(first, first + len(x))[:, None, None] / 10_000 ** (torch.arange(0, size, 2) / size)
        for part in parts:
            heads = self._linear(normed, f"{layer}.self_attn.{part}_proj").view(len(x), -1, size)
            (a, b), cos, sin = heads.chunk(2, 2), turns.cos(), turns.sin()
            yield heads if part == "v" else torch.cat([a * cos - b * sin, b * cos + a * sin], 2)

    def _finish(self, x, layer, queries, keys, values, visible):
        heads = (each.transpose(0, 1)[None] for each in (queries, keys, values))
        mixed = functional.scaled_dot_product_attention(*heads, visible, enable_gqa=True)[0].transpose(0, 1)
        x = x + self._linear(mixed.flatten(1), f"{layer}.self_attn.o_proj")
        normed = self._norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (self._linear(normed, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        return x + self._linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")

    def _linear(self, x, name):
        return functional.linear(x, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _norm(self, x, name):
        return functional.rms_norm(x, x.shape[1:], self._weights[f"{name}.weight"], self._text.rms_norm_eps)
