"""What a generated kernel is passed. Layers share a kernel's code, and each launch of it brings its own of these."""

from dataclasses import dataclass
from typing import Literal

from substrate.compiler.cuda.formats import element_of
from substrate.compiler.limits import Limits
from substrate.compiler.plan import Packed
from substrate.graph.ops import Experts, Tensor, Weight


@dataclass(frozen=True)
class Constants:
    values: tuple[float, ...]


@dataclass(frozen=True)
class Index:
    value: int
    of: object  # so that two that happen to be equal in one layer stay two


@dataclass(frozen=True)
class Place(Index):
    """A multiple of 16."""


Buffer = Literal["step", "cache", "features", "sampled", "partials", "tickets"]  # a program has one of each
Operand = Buffer | Tensor | Packed | Constants | Index


def type_of(operand: Operand, limits: Limits) -> str:
    """As Triton names it."""
    match operand:
        case Index():
            return "i32"
        case Tensor():
            return f"*{element_of(operand)}"
        case Weight() | Experts() | Constants() | "partials":
            return "*fp32"
        case "features":
            return "*u8" if limits.features and limits.features[0] == "uint8" else "*fp32"
        case "step" | "sampled" | "tickets":
            return "*i32"
    return "*bf16" if operand == "cache" else "*u8"
