"""Quantised safetensors, read as the floats that they stand for."""

from typing import Any

from substrate.core.errors import SetupError
from substrate.models.stored import Stored


def code_bits(owner: str, settings: Any) -> int:
    raise SetupError(f"{owner}: its weights are already quantised; name the bf16, f16 or f32 original")


def dequantized(owner: str, settings: Any, tensors: dict[str, Stored]) -> dict[str, Stored]:
    raise SetupError(f"{owner}: its weights are already quantised; name the bf16, f16 or f32 original")
