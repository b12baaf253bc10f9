"""What every back end offers: programs that prepare steps, and a device that runs and pauses them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from substrate.compiler.limits import Limits
from substrate.core.generation import Sampling


# A step makes these for each stream while the device waits. They are not frozen, since those are slower to make.
@dataclass(slots=True)
class SampleRequest:
    """Asks for the token that follows one row of a span."""

    row: int
    sampling: Sampling  # its temperature, its cuts and its repetition penalty; the rest arrives as biases
    uniform: float = 0.0
    biases: Sequence[tuple[int, bool, float]] = ()  # token, whether it is a repetition, bias
    given: int | None = None  # score this token instead of choosing one
    alternatives: int | None = None
    banned: Sequence[range] = ()
    bloc: int = 0  # the tokens from this one on win if together they are likelier than any other
    allowed: NDArray[np.uint32] | None = None  # a bit for each token that may come next


@dataclass(frozen=True, slots=True)
class Recurrence:
    """The pages of a span's recurrent states. Without an old one, it begins from nothing."""

    old_state: Sequence[int] = ()
    replayed: int = 0  # rows before the span's first that the old state has only the inputs of
    new_state: Sequence[int] = ()
    known_rows: int = 0  # after which the new state is taken; it keeps the inputs of the others, which are draft tokens
    snapshot: Sequence[int] = ()
    snapshot_rows: int = 0


@dataclass(slots=True)
class Span:
    """Consecutive rows of one sequence, from `position` on. A decoder's `pages` must reach to the last of them:
    one for each table of its cache, and so again for every `page_rows` positions.

    An encoder takes whole sequences, and needs no pages.
    """

    tokens: Sequence[int]
    position: int = 0
    pages: Sequence[int] = ()
    requests: Sequence[SampleRequest] = ()
    features: NDArray[Any] | None = None  # one row for each token
    cross_kv: object = None  # from `Program.new_cross_kv`
    second_segment: int = 2**31 - 1  # the position at which the second text of a pair begins
    cross_filled: int = 0  # the filled rows of a `cross_kv` that is partly filled
    adapter: "Loadable | None" = None
    is_long: bool = False  # the whole sequence is past its program's `longrope_threshold`
    recurrence: Recurrence | None = None
    # For each row: from its position to each of its three coordinates, and how many later rows it sees.
    coordinates: NDArray[np.int32] | None = None


@dataclass(slots=True)
class SampledToken:
    token: int  # -1 if the logits were not finite
    logprob: float = 0.0
    alternatives: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True, slots=True)
class TokenFeed:
    """Lets a span of one row and one sample request go on without Python, each sampled token becoming its next row."""

    uniforms: Sequence[float]  # the random number of each further step
    ends: Collection[int] = ()  # the run ends after any of these tokens
    history: Sequence[int] = ()  # the sequence so far
    match: int = 0  # it also ends once so many last tokens occur earlier in the sequence too
    is_watched: bool = False  # Python wants each token as soon as it is made


class Step(Protocol):
    """It writes only its own rows' cache positions, and states beside the old, so it can be dropped and made again."""

    @property
    def busy_ms(self) -> float:
        """Time on the device so far, pauses left out."""

    def sampled(self) -> list[SampledToken]:
        """One for each sample request, in order, once the step has ended."""

    def output(self) -> NDArray[np.float32]:
        """An encoder's result for all the spans, in order; or a decoder's logits for each sample request."""

    def hidden(self) -> NDArray[np.float32] | None:
        """A decoder's second output, if it has one, for every row."""

    def free(self) -> None: ...


class RepeatedStep(Step, Protocol):
    """It ends early at the end of a span's pages, at logits that are not finite, and as its feeds say."""

    on_progress: Callable[[], None]  # called when a step is whole and the run goes on, if a feed is watched

    @property
    def steps(self) -> int:
        """How many are whole. Their tokens can be read while the run goes on."""

    def sampled(self, step: int = 0) -> list[SampledToken]: ...

    def stop(self) -> None:
        """Makes the step that is under way the last."""


class GuestStep(ABC):
    """A step that another runtime computes on the processor, in the turns that the device gives it."""

    busy_ms: float

    @abstractmethod
    async def run(self) -> bool: ...

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def free(self) -> None: ...


class Loadable(Protocol):
    """What takes much memory, and can give it back for a while. Both calls may take long, so they run in a thread."""

    def load(self) -> None: ...

    def unload(self) -> None: ...


class Program(Loadable, Protocol):
    limits: Limits
    width: int  # of its output
    page_rows: int
    cache_pages: int
    can_repeat: bool
    can_pause: bool  # or a step that has begun runs to its end; a run of repeats still stops between two steps
    buckets: Sequence[int]  # if it has any, a step runs in the shape of the least of these that holds its rows

    def prepare(self, spans: Sequence[Span]) -> Step: ...

    def prepare_repeated(self, spans: Sequence[Span], feeds: Sequence[TokenFeed]) -> RepeatedStep:
        """Only if it `can_repeat`. Each span has its feed."""

    def discard(self, page: int) -> None:
        """Gives back the memory of a page of its cache, until that is written again."""

    def new_cross_kv(self) -> object:
        """Room for one sequence's cross-attention, which an encoder writes and its decoder reads."""


class Device(ABC):
    """It computes the steps of its own programs, and gives turns to guests."""

    _guest: GuestStep | None = None

    async def run(self, step: Step | GuestStep) -> bool:
        """Starts or resumes a step, one at a time. True if it ended, False if it was paused."""
        if not isinstance(step, GuestStep):
            return await self.run_own(step)
        self._guest = step
        try:
            return await step.run()
        finally:
            self._guest = None

    def pause(self) -> None:
        """Asks the running step to stop soon. A short one may end instead."""
        if self._guest:
            self._guest.pause()
        else:
            self.pause_own()

    @abstractmethod
    async def run_own(self, step: Step) -> bool: ...

    @abstractmethod
    def pause_own(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
