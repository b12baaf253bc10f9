"""Reads a checkpoint's weights as float32, a few rows at a time if need be."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.graph.ops import Weight
from substrate.models.checkpoint import Checkpoint

# Far above any trained weight, and low enough that squares and their sums stay finite in float32.
_LARGEST = 1e15
FLOAT_TYPES = ("BF16", "F16", "F32")


class Tensors:
    def __init__(self, checkpoint: Checkpoint, needed: Sequence[Weight], progress: Progress = silent) -> None:
        """Checks that every needed weight is there, in its shape and in a float type."""
        self._checkpoint = checkpoint
        self.files = checkpoint.weight_files(progress)
        self._homes: dict[str, Path] = {}
        found: dict[str, tuple[tuple[int, ...], str]] = {}
        for path in self.files:
            found |= (own := list_tensors(checkpoint, path))
            self._homes |= dict.fromkeys(own, path)
        self._names: dict[Weight, str] = {}
        for weight in needed:
            if not (stored := next((name for name in spellings(weight.name) if name in found), None)):
                raise SetupError(f"{checkpoint}: tensor {weight.name} is missing")
            self._names[weight] = stored
            shape, dtype = found[stored]
            if shape != weight.shape:
                raise SetupError(f"{checkpoint}: {weight.name} has shape {shape}; config.json implies {weight.shape}")
            if dtype not in FLOAT_TYPES:
                raise SetupError(f"{checkpoint}: {weight.name} is {dtype}; weights must be BF16, F16 or F32")
        # Spare tensors are common and harmless, but one in a layer that nothing uses shows a wrong config.
        layers = set(filter(None, map(_layer_of, self._names.values())))
        kinds = {re.sub(r"\d+", "N", name) for name in self._names.values()}
        for name in found:
            if re.sub(r"\d+", "N", name) in kinds and _layer_of(name) not in (*layers, None):
                raise SetupError(f"{checkpoint}: it holds {name}, but config.json has fewer layers")

    def read(self, weight: Weight, start: int = 0, rows: int | None = None) -> NDArray[np.float32]:
        end = weight.shape[0] if rows is None else min(start + rows, weight.shape[0])
        values = read_tensor(self._checkpoint, self._homes[name := self._names[weight]], name, slice(start, end))
        return np.moveaxis(values, 1, -1).reshape(len(values), -1) if values.ndim > 2 else values


def list_tensors(checkpoint: Checkpoint, path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each one's shape and type."""
    if not os.access(path, os.R_OK):  # safetensors would call it missing
        raise SetupError(f"{checkpoint}: cannot read {path.name}: permission denied")
    try:
        with safe_open(path, framework="np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
            return {name: (tuple(tensor.get_shape()), tensor.get_dtype()) for name, tensor in slices.items()}
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{checkpoint}: {path.name} is damaged ({error}); fetch it again") from error


def read_tensor(checkpoint: Checkpoint, path: Path, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
    # Opened for each read, so that the pages already read do not stay mapped and count as our memory.
    with safe_open(path, framework="np") as file:
        values = np.asarray(file.get_slice(name)[rows], np.float32)
    if not np.abs(values).max() < _LARGEST:
        raise SetupError(f"{checkpoint}: {name} is damaged: it holds NaN, infinite or huge values")
    return values


def _layer_of(name: str) -> str | None:
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else None


def spellings(name: str) -> list[str]:
    """A model saved without its head lacks the first part of each name, and early BERTs name a norm's two otherwise."""
    early = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return [name, early, name.partition(".")[2], early.partition(".")[2]]
