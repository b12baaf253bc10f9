"""Quantised safetensors, read as the floats that they stand for."""

from substrate.models.quantized.layouts import dequantized
from substrate.models.quantized.schemes import code_bits

__all__ = ["code_bits", "dequantized"]
