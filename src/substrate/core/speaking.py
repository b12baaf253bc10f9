"""A request to say a text aloud, and the pieces of its answer."""

from dataclasses import dataclass, field

from substrate.core.errors import RequestError
from substrate.core.requests import Request

MAX_CHARACTERS = 4096  # as at OpenAI
MIN_SPEED, MAX_SPEED = 0.25, 4.0


@dataclass(frozen=True, slots=True)
class Spoken:
    """The next piece of sound. The pieces of a sentence come together."""

    samples: bytes = field(repr=False)  # one channel of little-endian int16
    sample_rate: int

    @property
    def duration_ms(self) -> float:
        return len(self.samples) * 500 / self.sample_rate


@dataclass(frozen=True)
class SpeakRequest(Request[Spoken]):
    kind = "speak"
    text: str
    voice: str | None = None
    speed: float = 1.0

    @property
    def is_live(self) -> bool:
        return True

    def bytes_of(self, event: Spoken) -> int:
        return len(event.samples)

    def check_size(self, context: int) -> None:
        if len(self.text) > MAX_CHARACTERS:
            message = f"input has {len(self.text):,} characters, and at most {MAX_CHARACTERS:,} are spoken at once"
            raise RequestError(f"{message}; send it in parts", code="context_length_exceeded", param="input")
