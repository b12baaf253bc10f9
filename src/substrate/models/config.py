"""The ranges of a config's numbers. They end up as constants in C, so each must be finite and of a sane size."""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta

from substrate.graph.bounds import MAX_HEAD_SIZE, MAX_WIDTH

MAX_POSITIONS = 2**24  # float32 counts exactly up to here

Size = Annotated[int, Meta(ge=1, le=MAX_WIDTH)]
HeadSize = Annotated[int, Meta(ge=2, le=MAX_HEAD_SIZE)]
Layers = Annotated[int, Meta(ge=1, le=1024)]
Positions = Annotated[int, Meta(ge=2, le=MAX_POSITIONS)]
Positive = Annotated[float, Meta(ge=1e-20, le=1e20)]
Token = Annotated[int, Meta(ge=0, le=MAX_WIDTH)]
Gelu = Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Window = Annotated[int, Meta(ge=1, le=2**31 - 1)]
LayerType = Literal["full_attention", "sliding_attention"]
Experts = Annotated[int, Meta(ge=0, le=1024)]
ChosenExperts = Annotated[int, Meta(ge=1, le=64)]
_MAX_EXPERTS = 2**16  # in all layers together; each is looked for in the checkpoint by name


def check_experts(experts: int, layers: int) -> None:
    if (count := experts * layers) > _MAX_EXPERTS:
        raise ValueError(f"its layers have {count:,} experts in all; the limit is {_MAX_EXPERTS:,}")


def head_size(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"a width of {width} does not make {heads} heads of one size")
    return width // heads


def layer_windows(
    layers: int, window: int | None, types: list[LayerType] | None, slides: Callable[[int], bool] = lambda index: True
) -> list[int]:
    """Each layer's sliding window, or 0. Newer configs list their `types`, and older ones have a rule."""
    if types is None:
        return [window if window and slides(index) else 0 for index in range(layers)]
    if len(types) != layers:
        raise ValueError(f"layer_types has {len(types)} entries for {layers} layers")
    if not window and "sliding_attention" in types:
        raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")
    return [window if window and each == "sliding_attention" else 0 for each in types]
