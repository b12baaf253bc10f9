"""Qwen3.5 to 3.8 as they are released: the text model, behind Qwen3-VL's encoder of images."""

from dataclasses import replace
from typing import Literal

import msgspec

from substrate.models.architectures import qwen3_5_text, qwen3_vl
from substrate.models.checkpoint import Checkpoint
from substrate.models.config import Token
from substrate.models.network import Network


class Family(msgspec.Struct, frozen=True, kw_only=True):
    text_config: qwen3_5_text.Family
    vision_config: qwen3_vl.VisionConfig
    image_token_id: Token = 248_056
    tie_word_embeddings: bool = False


class Config(Family, frozen=True, kw_only=True):
    text_config: qwen3_5_text.Config
    architectures: list[Literal["Qwen3_5ForConditionalGeneration"]] | None = None


def build(config: Family, checkpoint: Checkpoint) -> Network:
    text = msgspec.structs.replace(config.text_config, tie_word_embeddings=config.tie_word_embeddings)
    if not checkpoint.has_preprocessor:
        return qwen3_5_text.build(text, checkpoint)
    vision = msgspec.structs.replace(config.vision_config, deepstack_visual_indexes=[])
    encoder = qwen3_vl.vision_encoder(vision, checkpoint, text.hidden_size)
    return replace(qwen3_5_text.build(text, checkpoint, config.image_token_id), media_encoder=encoder)
