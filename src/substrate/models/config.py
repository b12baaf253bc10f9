"""The ranges of a config's numbers. They end up as constants in C, so each must be finite and of a sane size."""

from typing import Annotated

from msgspec import Meta

Size = Annotated[int, Meta(ge=1, le=2**20)]
HeadSize = Annotated[int, Meta(ge=2, le=512)]
Layers = Annotated[int, Meta(ge=1, le=1024)]
Positions = Annotated[int, Meta(ge=2, le=2**24)]  # float32 counts exactly up to here
Positive = Annotated[float, Meta(ge=1e-20, le=1e20)]
