"""Qwen3.5 and 3.6 with experts, as they are released: with an encoder of images."""

from typing import Literal

from substrate.models.architectures import qwen3_5, qwen3_5_moe_text


class Config(qwen3_5.Family, frozen=True, kw_only=True):
    text_config: qwen3_5_moe_text.Config
    architectures: list[Literal["Qwen3_5MoeForConditionalGeneration"]] | None = None


build = qwen3_5.build
