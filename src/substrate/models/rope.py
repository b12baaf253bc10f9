"""The frequencies of rotary position embeddings, and the ways of scaling them for a longer context."""

import math
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from substrate.graph.layers import angles, angles_by_length
from substrate.graph.ops import HEIGHT, TIME, WIDTH, Tensor
from substrate.models.config import MAX_POSITIONS, Fraction, Positions, Positive


class Rope(msgspec.Struct, frozen=True):
    """A config's `rope_parameters`, or the `rope_scaling` of older ones."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: Fraction | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Positions | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None
    truncate: bool = True
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None
    frequency_divisors: list[Positive] | None = None  # which is all that a GGUF file keeps of Llama 3's scaling
    mrope_section: tuple[int, int, int] | None = None  # how many frequencies take a row's time, height and width
    mrope_interleaved: Literal[True] = True

    @property
    def scaling(self) -> str:
        return self.rope_type or self.type or "default"

    def context(self, positions: int) -> int:
        """Qwen's users turn YaRN on by adding it to a config, whose `max_position_embeddings` stays as it was."""
        if self.scaling != "yarn" or not self.factor or not self.original_max_position_embeddings:
            return positions
        return max(positions, min(int(self.factor * self.original_max_position_embeddings), MAX_POSITIONS))


def rope_angles(rope: Rope, default_theta: float, head_size: int, context: int) -> Tensor:
    turned = int(head_size * (rope.partial_rotary_factor or 1))
    if turned % 2 or not turned:
        raise ValueError(f"RoPE would turn {turned} of a head's {head_size} values; it needs an even number")
    theta = rope.rope_theta or default_theta
    if theta <= 1:
        raise ValueError(f"rope_theta is {theta}; it must be above 1")
    frequencies = theta ** (-np.arange(0, turned, 2) / turned)
    if rope.scaling == "proportional":  # those of a whole head, of which the slowest stand still
        frequencies = theta ** (-np.arange(0, head_size, 2) / head_size) * (np.arange(0, head_size, 2) < turned)
    if (divisors := rope.frequency_divisors) is not None:
        if len(divisors) != len(frequencies):
            raise ValueError(f"RoPE has {len(divisors)} divisors for its {len(frequencies)} frequencies")
        frequencies /= divisors
    trained = rope.original_max_position_embeddings or context
    factor, gain = rope.factor or context / trained, 1.0

    # Each scaling slows the frequencies by `factor`, but for a share that it keeps as it was.
    kept: float | NDArray[np.float64]
    match rope.scaling:
        case "default" | "dynamic":  # dynamic scaling begins only past the context, which is never served
            kept = 1.0
        case "linear":
            kept = 0.0
        case "proportional":
            kept = float(not rope.factor)
        case "llama3":
            turns = trained * frequencies / (2 * math.pi)
            kept = _ramp(turns, rope.low_freq_factor, rope.high_freq_factor)
        case "yarn":
            kept, gain = _yarn_kept(rope, theta, turned, trained), _yarn_gain(rope, factor)
        case "longrope":
            return _long_rope(rope, frequencies, factor, trained)
        case other:
            raise ValueError(
                f"RoPE scaling {other!r} is not supported; linear, dynamic, llama3, yarn, longrope and proportional are"
            )
    axes = [_axis_of(index, rope.mrope_section) for index in range(len(frequencies))] if rope.mrope_section else ()
    return angles((frequencies * (kept + (1 - kept) / factor)).tolist(), gain, axes=axes)


def axial_frequencies(rope: Rope | None, default_theta: float, head_size: int) -> list[float]:
    """For one of an image's two axes, which has half of each head."""
    if head_size % 4 or (rope and rope.scaling not in ("default", "axial")):
        raise ValueError("its encoder of images needs axial RoPE, and heads whose size is a multiple of 4")
    theta = (rope and rope.rope_theta) or default_theta
    return [theta ** (-index / head_size) for index in range(0, head_size, 4)]


def _axis_of(index: int, sections: tuple[int, int, int]) -> int:
    """The three take turns, and time has what is left."""
    axis = (TIME, HEIGHT, WIDTH)[index % 3]
    return axis if index < 3 * sections[axis] else TIME


def _long_rope(rope: Rope, frequencies: NDArray[np.float64], factor: float, trained: int) -> Tensor:
    short, long = rope.short_factor or [], rope.long_factor or []
    if not len(short) == len(long) == len(frequencies):
        raise ValueError(f"longrope needs a short_factor and a long_factor of {len(frequencies)} numbers each")
    gain = rope.attention_factor or math.sqrt(1 + math.log(max(factor, 1), trained))
    return angles_by_length((frequencies / short).tolist(), (frequencies / long).tolist(), gain, trained)


def _ramp(x: NDArray[np.float64], start: float, end: float) -> NDArray[np.float64]:
    return np.clip((x - start) / max(end - start, 1e-3), 0, 1)


def _yarn_kept(rope: Rope, theta: float, head_size: int, trained: int) -> NDArray[np.float64]:
    def pair_that_makes(turns: float) -> float:
        return head_size / 2 * math.log(trained / (2 * math.pi * turns), theta)

    fast, slow = pair_that_makes(rope.beta_fast or 32), pair_that_makes(rope.beta_slow or 1)
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    return 1 - _ramp(np.arange(head_size / 2, dtype=np.float64), max(fast, 0), min(slow, head_size - 1))


def _yarn_gain(rope: Rope, factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.attention_factor:
        return rope.attention_factor
    return growth(rope.mscale) / growth(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else growth(1)
