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
        """What it wants of the device next, or None once it has ended."""

    @property
    def outputs(self) -> tuple[int, int]:
        """How many outputs make an acceptable answer, and how many it may give at most."""
        return 1, 1

    @property
    def pace_ms(self) -> float | None:
        """For a stream that is played as it comes, about how long each later output lasts."""
        return None

    @property
    def pending(self) -> asyncio.Future[None] | None:
        """Work off the device that its next step has to wait for."""
        return None

    def use_cache(self) -> None:
        """Takes over what a cache already has for it, so that admission does not plan to compute that."""
        return

    def cut_short(self) -> bool:
        """Called at the deadline. If the caller can use the answer as it stands, this ends it there and returns True.
        It counts as a miss all the same."""
        return False

    def release(self) -> None:
        """Gives back its pages. If it runs again, it starts from its first row."""
        return


def adapted(span: Span, job: Job) -> Span:
    return dataclasses.replace(span, adapter=job.adapter) if job.adapter else span


class Batch(Protocol):
    """One step, with the jobs whose rows are in it."""

    @property
    def step(self) -> Step | GuestStep: ...

    @property
    def rows(self) -> int:
        """The rows that it computes. If they differ from the plan, as after a hit in a cache, no costs are learned from
        it."""

    def commit(self) -> dict[Job, SubstrateError]:
        """Gives the ended step's results to its jobs, which move on only now. Returns the jobs that failed."""


class Runner(Protocol):
    """One program of a model: it makes the steps of one queue."""

    queue: Queue
    program: Loadable

    @property
    def pages_held(self) -> int:
        """How many pages of its cache jobs hold. With no request under way, anything but 0 is a leak."""
        return 0

    @property
    def is_down(self) -> bool:
        """Whether its program runs in a process of its own, which is being started again."""
        return False

    def allow(self, pages: int) -> None:
        """Sets how many pages its cache may fill, if it has one. With 0, its program is about to be unloaded."""
        return

    def batch(self, turns: Sequence[tuple[Any, int]]) -> Batch:
        """Makes one step. `turns` has jobs of the runner's own kind, each with the most rows that it may have."""

    def repeat(self, jobs: Sequence[Any], repeats: int) -> "RepeatedBatch":
        """Makes a step with one row of each job, which the device may repeat. All of the jobs must have offered
        repeats."""
        raise TypeError("its jobs offer no repeats")

    def probes(self) -> Sequence[Job]:
        """Jobs that only measure its costs. Each is one step, and their shapes differ enough to tell the costs
        apart."""

    def probe(self) -> Job:
        """A short job that measures how fast the device is just now."""

    def sweep(self) -> Job | None:
        """A job that clears away what a step that was given up has left in its program, if that has left anything."""
        return None


class EngineModel(ABC):
    """The engine's half of a model. The front end's half prepares its `Inputs`, and finishes what its jobs emit."""

    Inputs: ClassVar[type]
    runners: Sequence[Runner]  # its jobs belong to the first, and run their encoder tasks on any
    signatures: Sequence[object] = ()  # the inputs and outputs of its ONNX programs, known once they are loaded

    @abstractmethod
    def jobs(self, inputs: Any, request: EngineRequest) -> list[Any] | Awaitable[list[Any]]:
        """Makes a request's jobs, in a thread if that takes long. An empty list means that the answer is
        already whole."""

    def load(self) -> None:
        for runner in self.runners:
            runner.program.load()

    def unload(self) -> None:
        for runner in self.runners:
            runner.program.unload()
