"""An engine on a virtual clock: the real scheduler, and a device whose steps take what `step_ms` says.

It stands in for `loop.py`. Capacity reports replay traces through it, and the scheduler's tests build on it.
"""

import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from substrate.core.shares import SERVER_SHARE, Allotments
from substrate.engine.scheduler.jobs import Demand, EncoderTask, Promise, Queue, StepPlan, Verdict
from substrate.engine.scheduler.scheduler import Scheduler

_PAUSE_MS = 0.3  # until the threads have finished their tiles

End = Literal["answered", "missed", "cancelled"]


@dataclass(eq=False, kw_only=True)
class SimulatedJob:
    """A job that has encoder tasks, then a prompt, and then outputs. Each part may be empty."""

    at_ms: float
    prompt: int = 0
    outputs: int = 0
    booked_outputs: int = 0  # if its promise covers more than it will give
    budget_ms: float | None = None  # for the whole answer, or a stream's first output
    pace_ms: float | None = None
    streamed: bool = False  # a job with a pace always counts as streamed
    encoder_task: EncoderTask | None = None
    share: str = SERVER_SHARE
    is_live: bool = False
    runs_ahead: bool = False  # its steps of decoding may be repeated
    # What became of it:
    encoder_tasks_done: int = 0
    computed: int = 0
    output_times: list[float] = field(default_factory=list)
    ended_ms: float = math.inf

    @property
    def late_outputs(self) -> int:
        if not self.pace_ms:
            return 0
        first_ms = self.output_times[0] if self.budget_ms is None else self.at_ms + self.budget_ms
        return sum(at > first_ms + n * self.pace_ms for n, at in enumerate(self.output_times))

    def demand(self) -> Demand | None:
        length, left = self.prompt + len(self.output_times), self.outputs - len(self.output_times)
        if (task := self.encoder_task) and (count := task.count - self.encoder_tasks_done):
            return Demand(length, length, encoder_task=EncoderTask(task.queue, task.rows, task.keys, count))
        repeats = min(max(-length % 16, 7), left - 1) * self.runs_ahead
        return Demand(length - self.computed, length, repeats=repeats) if left > 0 else None

    def promise(self) -> Promise | None:
        if not (self.budget_ms or self.pace_ms):
            return None
        due_ms, outputs = self.budget_ms and self.at_ms + self.budget_ms, max(self.outputs, self.booked_outputs, 1)
        due_outputs = 1 if self.streamed or self.pace_ms else outputs
        return Promise(self.at_ms, due_ms, due_outputs, self.prompt + outputs - 1, self.pace_ms)

    def take_rows(self, rows: int, now_ms: float) -> None:
        if self.encoder_task and self.encoder_tasks_done < self.encoder_task.count:
            self.encoder_tasks_done += 1
            return
        self.computed += rows
        if self.computed == self.prompt + len(self.output_times):
            self.output_times.append(now_ms)


class SimulatedEngine(ABC):
    def __init__(self, allotments: Allotments, now_ms: float) -> None:
        self.scheduler: Scheduler[Any] = Scheduler(allotments)
        self.now_ms, self.jobs = now_ms, set[SimulatedJob]()
        self.left_ms: dict[StepPlan[Any], float] = {}  # of each step that has begun
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order, self._life = itertools.count(), self._live()

    @abstractmethod
    def step_ms(self, plan: StepPlan[Any]) -> float:
        """What the step truly takes."""

    def calibrate(self, probes: Iterable[tuple[Queue, Demand]]) -> None:
        """Runs one step of each, as a load does."""
        queues: dict[Queue, None] = {}
        for queue, probe in probes:
            self.scheduler.admit(self.now_ms, queue, {"probe": (probe, None)})
            plan = self.scheduler.next_step(self.now_ms)
            assert plan
            self.now_ms, queues[queue] = self.now_ms + self.step_ms(plan), None
            self.scheduler.finished(self.now_ms, {"probe": None})
        for queue in queues:
            self.scheduler.calibrate(queue)
        self.scheduler.take_freed()

    def at(self, time_ms: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._events, (time_ms, next(self._order), action, arguments))

    def run_until(self, time_ms: float) -> None:
        reached: list[None] = []
        self.at(time_ms, reached.append, None)
        while not reached:
            next(self._life)

    def run_out(self) -> None:
        """Runs until nothing is left to do."""
        while next(self._life):
            pass

    def submit(self, job: SimulatedJob, queue: Queue) -> Verdict:
        demand = job.demand()
        assert demand
        verdict = self.scheduler.admit(self.now_ms, queue, {job: (demand, job.promise())}, job.share, job.is_live)
        if not verdict.refusal:
            self.jobs.add(job)
            if job.budget_ms:
                self.at(job.at_ms + job.budget_ms, self._expire, job)
        return verdict

    def drop(self, job: SimulatedJob, end: End) -> None:
        if job in self.jobs:
            self.scheduler.cancel(job)
            self.end(job, end)

    def end(self, job: SimulatedJob, end: End) -> None:
        self.jobs.remove(job)
        job.ended_ms = self.now_ms

    def begin_run(self, plan: StepPlan[Any]) -> None:
        """A subclass may let the engine's own time pass here."""
        if plan not in self.left_ms:
            self.left_ms[plan] = self.step_ms(plan)

    def end_run(self, plan: StepPlan[Any], ran_ms: float, has_ended: bool) -> None:
        return

    def can_pause(self, plan: StepPlan[Any]) -> bool:
        return plan.queue.can_pause

    def slowdown(self) -> float:
        """How slow the device is from now until the next event."""
        return 1

    def commit(self, plan: StepPlan[Any], job: SimulatedJob) -> None:
        job.take_rows(plan.turns[job], self.now_ms)

    def release(self, job: SimulatedJob) -> None:
        job.computed = 0

    def _live(self) -> Iterator[bool]:
        """Yields True after each event, and False whenever nothing is left."""
        while True:
            plan = self.scheduler.next_step(self.now_ms)
            jobs, abandoned = self.scheduler.take_freed()
            for each in abandoned:
                del self.left_ms[each]
            for job in jobs:
                self.release(job)
            if plan:
                yield from self._run(plan)
            else:
                assert not self.jobs, "the device is idle while jobs wait"
                yield self._take_event()

    def _run(self, plan: StepPlan[Any]) -> Iterator[bool]:
        scheduler, started_ms, steps = self.scheduler, self.now_ms, 0
        self.begin_run(plan)
        begun_ms = self.now_ms
        while has_ended := (yield from self._step(plan)):
            for job in filter(self.jobs.__contains__, plan.turns):
                self.commit(plan, job)
            steps += 1
            if steps > plan.repeats or scheduler.should_stop_repeating:
                break
            if not self.can_pause(plan) and scheduler.should_pause(self.now_ms):
                break
            self.left_ms[plan] = self.step_ms(plan)
        self.end_run(plan, self.now_ms - started_ms, has_ended)
        if not steps:
            scheduler.paused(self.now_ms, device_ms=self.now_ms - begun_ms)
            return
        del self.left_ms[plan]
        demands = {job: job.demand() for job in plan.turns if job in self.jobs}
        scheduler.finished(self.now_ms, demands, has_ended, self.now_ms - begun_ms, steps)
        for job, demand in demands.items():
            if not demand:
                self.end(job, "answered")

    def _step(self, plan: StepPlan[Any]) -> Generator[bool, None, bool]:
        """Runs until it ends or is paused, and returns whether it ended."""
        while True:
            slowdown = self.slowdown()
            stop_ms = end_ms = self.now_ms + self.left_ms[plan] * slowdown
            if self.can_pause(plan):
                stop_ms = min(end_ms, max(self.scheduler.pause_at_ms, self.now_ms) + _PAUSE_MS)
            is_next = not self._events or self._events[0][0] > stop_ms
            self.now_ms = stop_ms if is_next else max(self.now_ms, self._events[0][0])
            self.left_ms[plan] = (end_ms - self.now_ms) / slowdown
            if is_next:
                return stop_ms == end_ms
            yield self._take_event()

    def _take_event(self) -> bool:
        if not self._events:
            return False
        time_ms, _, action, arguments = heapq.heappop(self._events)
        self.now_ms = max(self.now_ms, time_ms)
        action(*arguments)
        return True

    def _expire(self, job: SimulatedJob) -> None:
        if not ((job.streamed or job.pace_ms) and job.output_times):
            self.drop(job, "missed")
