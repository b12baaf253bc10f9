"""What a kind of work offers the node. The node and the scheduler know nothing else about it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from substrate.core.requests import Event, Kind, Usage
from substrate.engine.contract import Job, Runner


def pixel_tokens(width: int, height: int) -> int:
    """What an image counts for with a model that has no tokens: one for each 32 × 32 pixels that the model sees."""
    return -(-width // 32) * -(-height // 32)


@dataclass(frozen=True, slots=True)
class Caller(Generic[Event]):
    """A request's way back."""

    emit: Callable[[Event], None]
    usage: Usage
    streamed: bool
    foresee: Callable[[Sequence[Job]], None]  # raises the refusal that these jobs would get, before work is spent
    end_with: Callable[[Callable[[], Awaitable[Event]]], None]  # a last event, made off the device once the jobs end
    is_waiting: Callable[[], bool]  # false once it has been given an error, as when it is replaced
    scope: bytes = b""  # it shares cached prefixes only with callers of the same
    speculates: bool = False  # whether its tokens may be guessed


class Model(Protocol):
    @property
    def kind(self) -> Kind: ...

    @property
    def version(self) -> str:
        """Changes whenever the weights do."""

    @property
    def context(self) -> int: ...

    @property
    def runners(self) -> Sequence[Runner]:
        """Its jobs belong to the first, and run their encoder tasks on any."""

    async def open(self, request: Any, caller: Caller[Any]) -> Sequence[Job]:
        """Checks a request of its own kind, and makes its jobs. With none, the answer is already whole."""
