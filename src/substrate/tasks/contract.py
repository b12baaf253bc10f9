"""What a kind of work offers the node. The node and the scheduler know nothing else about it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from substrate.backends.contract import Step
from substrate.core.errors import SubstrateError
from substrate.core.generation import Delta, GenerateRequest, Usage
from substrate.scheduler.jobs import Demand, Lane

# The unions of every kind's requests, and of the pieces of their answers.
Request = GenerateRequest
Event = Delta
Emit = Callable[[Event], None]


class Job(Protocol):
    """The part of a request that goes through the device as one sequence of rows."""

    def demand(self) -> Demand | None:
        """None once it has ended."""

    @property
    def outputs(self) -> tuple[int, int]:
        """How many outputs make an acceptable answer, and how many it may give at most."""

    def use_cache(self) -> None:
        """Takes hold of what a cache has for it already, so that admission does not count on computing that."""

    def cut_short(self) -> bool:
        """Ends the answer where it stands, if that is acceptable."""

    def release(self) -> None:
        """Gives back its pages. If it runs again, it starts from its first row."""


class Batch(Protocol):
    @property
    def step(self) -> Step: ...

    @property
    def rows(self) -> int:
        """Fewer than were planned, if some were found in a cache."""

    def commit(self) -> dict[Job, SubstrateError]:
        """Takes the ended step's results into its jobs, which have not moved on till now. Returns those that failed."""


class Model(Protocol):
    @property
    def version(self) -> str:
        """Changes whenever the weights do."""

    @property
    def lane(self) -> Lane: ...

    @property
    def context(self) -> int: ...

    async def open(self, request: Request, emit: Emit, usage: Usage) -> Sequence[Job]:
        """Checks a request and makes its jobs, which will call `emit` and count into `usage`."""

    def batch(self, turns: Sequence[tuple[Job, int]]) -> Batch:
        """One step, with at most so many rows of each job."""

    def probes(self) -> Sequence[Job]:
        """Jobs that answer nobody. Each is one step, and their shapes differ enough to tell what each part costs."""

    def probe(self) -> Job:
        """A short one, to see how fast the device is just now."""
