"""Feeds the device: asks the scheduler for a step, runs it, commits it, and asks again.

It is a task of the event loop. The next step is submitted before any token of the last is sent, so the sending
happens while the device works.
"""

import asyncio
import functools
import time
from collections.abc import Sequence

from substrate.backends.contract import Device
from substrate.core.errors import SubstrateError, UnavailableError
from substrate.core.faults import log_fault
from substrate.node.answer import Answer
from substrate.scheduler.jobs import Lane
from substrate.scheduler.scheduler import Plan, Scheduler
from substrate.tasks.contract import Job, Model

# No step of a model that fits a machine takes this long, unless the device hangs.
STALL_S = 120.0


class Worker:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._scheduler: Scheduler[Job] = Scheduler()
        self._models: dict[Lane, Model] = {}
        self._answers: dict[Job, Answer] = {}
        self._jobs: dict[Answer, set[Job]] = {}
        self._in_step: set[Job] = set()
        self._wake = asyncio.Event()
        self.fault: str | None = None

    def submit(self, model: Model, jobs: Sequence[Job], answer: Answer) -> None:
        if self.fault:
            raise UnavailableError(self.fault)
        if not self._scheduler.admit(model.lane, {job: demand for job in jobs if (demand := job.demand())}):
            message = f"the queue is full at {self._scheduler.max_jobs} jobs; try again shortly"
            raise UnavailableError(message, code="overloaded")
        self._models[model.lane] = model
        self._answers |= dict.fromkeys(jobs, answer)
        self._jobs[answer] = set(jobs)
        self._wake.set()

    def cancel(self, answer: Answer, error: SubstrateError | None = None) -> None:
        answer.end(error)
        for job in self._jobs.pop(answer, ()):
            del self._answers[job]
            self._scheduler.cancel(job)
            if job not in self._in_step:  # or else the device may be writing to its pages
                job.release()

    def fail_all(self, reason: str) -> None:
        self.fault = reason
        for answer in list(self._jobs):
            self.cancel(answer, UnavailableError(reason))

    async def run(self) -> None:
        try:
            while True:
                if plan := self._scheduler.next_step():
                    await self._run_step(plan)
                else:
                    self._wake.clear()
                    await self._wake.wait()
        except Exception as error:
            log_fault("the worker died", error)
            self.fail_all("the worker has died; restart the server")

    async def _run_step(self, plan: Plan[Job]) -> None:
        for job in plan.evicted:
            job.release()
        batch = self._models[plan.lane].batch(plan.turns)
        self._in_step = {job for job, _ in plan.turns}
        started = time.monotonic()
        watchdog = asyncio.get_running_loop().call_later(STALL_S, self._declare_stall)
        try:
            while not await self._device.run(batch.step):
                pass
        finally:
            watchdog.cancel()
        if self.fault == _STALLED:
            self.fault = None

        for job, error in batch.commit().items():
            if job in self._answers:
                self.cancel(self._answers[job], error)
        batch.step.free()
        stepped, self._in_step = self._in_step, set()
        demands = {job: job.demand() for job in stepped if job in self._answers}
        self._scheduler.finished(plan, demands)
        answers = {self._answers[job] for job in demands}
        for job in stepped:
            if not demands.get(job):
                job.release()
                if answer := self._answers.pop(job, None):
                    self._jobs[answer].remove(job)
        for answer in answers:
            answer.note_step(started, batch.step.busy_ms)
            if not self._jobs[answer]:
                self.cancel(answer)
            elif answer.backlogged:
                self._hold(answer, True)
                answer.on_caught_up = functools.partial(self._hold, answer, False)

    def _hold(self, answer: Answer, held: bool) -> None:
        for job in self._jobs.get(answer, ()):
            self._scheduler.hold(job, held)
        self._wake.set()

    def _declare_stall(self) -> None:
        self.fail_all(_STALLED)


_STALLED = "the device has stopped answering"
