"""The ranges of a config's numbers. They end up as constants in C, so each must be finite and of a sane size."""

from typing import Annotated, Literal

from msgspec import Meta

Size = Annotated[int, Meta(ge=1, le=2**20)]
HeadSize = Annotated[int, Meta(ge=2, le=512)]
Layers = Annotated[int, Meta(ge=1, le=1024)]
Positions = Annotated[int, Meta(ge=2, le=2**24)]  # float32 counts exactly up to here
Positive = Annotated[float, Meta(ge=1e-20, le=1e20)]
Token = Annotated[int, Meta(ge=0, le=2**20)]
Gelu = Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]


def head_size(width: int, heads: int) -> int:
    if width % heads or width // heads > 512:
        raise ValueError(f"a width of {width} does not make {heads} heads of up to 512 values")
    return width // heads
