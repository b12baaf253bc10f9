"""The Gemma 3 checkpoints that can also see. SigLIP encodes an image at one size, and the means of squares of its
patches become rows, which all see each other."""

import math
from dataclasses import replace
from typing import Literal

import msgspec

from substrate.graph.layers import average, encoder, project, rms_norm
from substrate.graph.ops import Graph
from substrate.models.architectures import gemma3_text, idefics3
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Size, Token
from substrate.models.levels import standard_pixels
from substrate.models.network import Network


class VisionConfig(idefics3.VisionConfig, frozen=True):
    hidden_size: Size = 768
    num_attention_heads: Size = 12
    patch_size: Size = 16


class Config(msgspec.Struct, frozen=True):
    text_config: gemma3_text.Config
    vision_config: VisionConfig = VisionConfig()
    mm_tokens_per_image: Size = 256
    image_token_index: Token = 262_144
    boi_token_index: Token = 255_999
    eoi_token_index: Token = 256_000
    tie_word_embeddings: bool | None = True
    architectures: list[Literal["Gemma3ForConditionalGeneration"]] | None = None

    @property
    def square(self) -> int:
        """The side, in patches, of what becomes one row."""
        rows, vision = math.isqrt(self.mm_tokens_per_image), self.vision_config
        if rows**2 != self.mm_tokens_per_image or vision.image_size % (vision.patch_size * rows):
            raise ValueError("mm_tokens_per_image does not divide an image into equal squares of patches")
        return vision.image_size // vision.patch_size // rows


def build(config: Config, checkpoint: Checkpoint) -> Network:
    text = msgspec.structs.replace(config.text_config, tie_word_embeddings=bool(config.tie_word_embeddings))
    if not checkpoint.has_preprocessor:
        return gemma3_text.language_model(text, "language_model.")
    network = gemma3_text.language_model(text, "language_model.", config.image_token_index, config.mm_tokens_per_image)
    return replace(network, media_encoder=vision_encoder(config, checkpoint))


def vision_encoder(config: Config, checkpoint: Checkpoint) -> Graph:
    vision, name = config.vision_config, "multi_modal_projector"
    x = idefics3.siglip(vision, "vision_tower.vision_model", standard_pixels(checkpoint, vision.patch_size**2))
    x = rms_norm(average(x, config.square**2), f"{name}.mm_soft_emb_norm", vision.layer_norm_eps, plus_one=True)
    x = project(x, f"{name}.mm_input_projection_weight", config.text_config.hidden_size)
    return encoder(x, context=config.mm_tokens_per_image * config.square**2)
