"""A request to say a text aloud, and the pieces of its answer."""

from dataclasses import dataclass, field

from substrate.core.requests import Request


@dataclass(frozen=True, slots=True)
class Spoken:
    """The sound of the next sentence, or of a part of a long one."""

    samples: bytes = field(repr=False)  # one channel of little-endian int16
    sample_rate: int


@dataclass(frozen=True)
class SpeakRequest(Request[Spoken]):
    kind = "speak"
    text: str
    voice: str | None = None
    speed: float = 1.0
