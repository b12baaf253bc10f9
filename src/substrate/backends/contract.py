"""What every back end offers: programs that prepare steps, and a device that runs and pauses them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from substrate.core.generation import Sampling


@dataclass(frozen=True, slots=True)
class Draw:
    """Asks for the token that follows one row of a span."""

    row: int
    sampling: Sampling  # its temperature, its cuts and its repetition penalty; the rest arrives as nudges
    uniform: float = 0.0
    nudges: Sequence[tuple[int, bool, float]] = ()  # token, whether it is a repetition, bias
    given: int | None = None  # score this token instead of choosing one
    alternatives: int | None = None


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, from `position` on. `pages` must reach to the last of them."""

    tokens: Sequence[int]
    position: int
    pages: Sequence[int]
    draws: Sequence[Draw] = ()


@dataclass(frozen=True, slots=True)
class Pick:
    token: int | None  # None if the logits were not finite
    logprob: float = 0.0
    alternatives: Sequence[tuple[int, float]] = ()


class Step(Protocol):
    """Owns its scratch. It writes only the cache positions of its own rows, so it can be dropped and made again."""

    @property
    def busy_ms(self) -> float:
        """Time on the device so far, pauses left out."""

    def picks(self) -> list[Pick]:
        """One for each draw, in order, once the step has ended."""

    def free(self) -> None: ...


class Program(Protocol):
    vocabulary: int
    max_rows: int
    max_draws: int
    page_rows: int
    cache_pages: int

    def prepare(self, spans: Sequence[Span]) -> Step: ...


class Device(Protocol):
    async def run(self, step: Step) -> bool:
        """Starts or resumes a step, one at a time. True if it ended, False if it was paused."""

    def pause(self) -> None:
        """Asks the running step to stop soon."""

    def close(self) -> None: ...
