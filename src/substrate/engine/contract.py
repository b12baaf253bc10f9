"""What the engine knows of a kind of work: jobs, and the runners that batch them into steps."""

import asyncio
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from substrate.backends.contract import GuestStep, Loadable, Span, Step
from substrate.core.errors import SubstrateError
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Demand, Queue

if TYPE_CHECKING:
    from substrate.engine.decoder import RepeatedBatch


class Job(Protocol):
    """The part of a request that goes through the device one step after another. By default it has no cache."""

    adapter: Loadable | None = None

    def demand(self) -> Demand | None:
        """None once it has ended."""

    @property
    def outputs(self) -> tuple[int, int]:
        """How many outputs make an acceptable answer, and how many it may give at most."""
        return 1, 1

    @property
    def pace_ms(self) -> float | None:
        """Of a stream that is played as it comes: about how long each later output lasts."""
        return None

    @property
    def pending(self) -> asyncio.Future[None] | None:
        """Work off the device that its next step has to wait for."""
        return None

    def use_cache(self) -> None:
        """Takes hold of what a cache has for it already, so that admission does not count on computing that."""
        return

    def cut_short(self) -> bool:
        """At the deadline: ends the answer where it stands, if its caller can use that. It is a miss all the same."""
        return False

    def release(self) -> None:
        """Gives back its pages. If it runs again, it starts from its first row."""
        return


def adapted(span: Span, job: Job) -> Span:
    return dataclasses.replace(span, adapter=job.adapter) if job.adapter else span


class Batch(Protocol):
    @property
    def step(self) -> Step | GuestStep: ...

    @property
    def rows(self) -> int:
        """Fewer than were planned, if some were found in a cache or the step's time is for another reason unusual."""

    def commit(self) -> dict[Job, SubstrateError]:
        """Takes the ended step's results into its jobs, which have not moved on till now. Returns those that failed."""


class Runner(Protocol):
    """One program of a model: it makes the steps of one queue."""

    queue: Queue
    program: Loadable

    @property
    def pages_held(self) -> int:
        """Of its cache, by jobs. With no request under way, any is a leak."""
        return 0

    @property
    def is_down(self) -> bool:
        """Its program has a process of its own, which is being started again."""
        return False

    def allow(self, pages: int) -> None:
        """Sets how many pages its cache may fill, if it has one. With 0, its program is about to be unloaded."""
        return

    def batch(self, turns: Sequence[tuple[Any, int]]) -> Batch:
        """One step, with at most so many rows of each of its own kind of job."""

    def repeat(self, jobs: Sequence[Any], repeats: int) -> "RepeatedBatch":
        """One step with a row of each job, and up to so many more. It is asked only of jobs that offer repeats."""
        raise TypeError("its jobs offer no repeats")

    def probes(self) -> Sequence[Job]:
        """Jobs that answer nobody. Each is one step, and their shapes differ enough to tell what each part costs."""

    def probe(self) -> Job:
        """A short one, to see how fast the device is just now."""


class EngineModel(ABC):
    """The engine's half of a model. The other half prepares its `Inputs`, and finishes what its jobs emit."""

    Inputs: ClassVar[type]
    runners: Sequence[Runner]  # its jobs belong to the first, and run their encoder tasks on any
    signatures: Sequence[object] = ()  # of its ONNX programs, which only loading them shows

    @abstractmethod
    def jobs(self, inputs: Any, request: EngineRequest) -> list[Any] | Awaitable[list[Any]]:
        """With none, the answer is already whole. If making them takes long, it is done in a thread."""

    def load(self) -> None:
        for runner in self.runners:
            runner.program.load()

    def unload(self) -> None:
        for runner in self.runners:
            runner.program.unload()
