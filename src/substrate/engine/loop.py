"""Feeds the device: asks the scheduler for a step, runs it, commits it, and asks again.

It is a task of the event loop. The next step is submitted before any token of the last is sent, so the sending
happens while the device works.
"""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from substrate.backends.contract import Device
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SubstrateError, UnavailableError
from substrate.core.faults import error_for_fault, log_fault
from substrate.core.shares import Allotments
from substrate.engine.contract import Batch, Job, Runner
from substrate.engine.scheduler.jobs import Queue, StepPlan, Verdict
from substrate.engine.scheduler.scheduler import Asked, Scheduler
from substrate.frontend import promises
from substrate.frontend.call import Call

# No step of a model that fits a machine takes this long, unless the device hangs.
STALL_S = 120.0
_STALLED = "the device has stopped answering"
_CALIBRATION_ROUNDS = 3  # the first touches cold memory, and the median leaves it out


class Worker:
    def __init__(self, device: Device, allotments: Allotments) -> None:
        self.fault: str | None = None
        self.allotments = allotments
        self._device = device
        self._scheduler: Scheduler[Job] = Scheduler(allotments)
        self._runners: dict[Queue, Runner] = {}
        self._answers: dict[Job, Call[Any]] = {}
        self._jobs: dict[Call[Any], set[Job]] = {}
        self._deadlines: dict[Call[Any], asyncio.TimerHandle] = {}
        self._batches: dict[StepPlan[Job], Batch] = {}  # running or paused
        self._alarm: asyncio.TimerHandle | None = None
        self._probes: set[Call[None]] = set()
        self._wake = asyncio.Event()

    @property
    def job_count(self) -> int:
        return len(self._answers)

    @property
    def request_count(self) -> int:
        return len(self._jobs)

    async def add(self, runner: Runner) -> None:
        """Warms its program and measures its costs, in best-effort steps."""
        self._runners[runner.queue] = runner
        for probe in (probe for _ in range(_CALIBRATION_ROUNDS) for probe in runner.probes()):
            self.submit(runner, [probe], answer := Call[None]())
            try:
                with contextlib.suppress(RequestError):  # a customer's model may refuse made-up inputs
                    await anext(answer, None)
            finally:
                self.cancel(answer)
        self._scheduler.calibrate(runner.queue)

    def remove(self, runner: Runner) -> None:
        self._runners.pop(runner.queue, None)
        self._scheduler.forget(runner.queue)

    def step_ms(self, runner: Runner) -> float:
        return self._scheduler.step_ms(now_ms(), runner.queue)

    def stop_probing(self) -> None:
        """A probe is the one job that no request holds a model for, so it must end before any model is unloaded."""
        while self._probes:
            self.cancel(self._probes.pop())

    async def probe(self, runner: Runner) -> bool:
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self.cancel, answer := self._begin_probe(runner))
                await anext(answer, None)
        except SubstrateError as error:
            return isinstance(error, RequestError)  # a customer's model may refuse made-up inputs
        return True

    def foresee(self, runner: Runner, jobs: Sequence[Job], answer: Call[Any]) -> None:
        """Raises the refusal that `submit` would."""
        verdict = self._scheduler.foresee(now_ms(), runner.queue, self._ask(jobs, answer), answer.key.tenant)
        self._judge(verdict, runner, jobs, answer)
        for job in jobs:
            job.release()

    def submit(self, runner: Runner, jobs: Sequence[Job], answer: Call[Any]) -> None:
        """Accepts a request's jobs, or raises why not."""
        if not (asked := self._ask(jobs, answer)):
            answer.end()
            return
        self._judge(
            self._scheduler.admit(now := now_ms(), runner.queue, asked, answer.key.tenant), runner, jobs, answer
        )
        answer.note_accepted(now)
        self._answers |= dict.fromkeys(jobs, answer)
        self._jobs[answer] = set(jobs)
        if (due_ms := promises.last_moment_ms(answer)) is not None:
            self._deadlines[answer] = asyncio.get_running_loop().call_later((due_ms - now) / 1000, self._expire, answer)
        self._wake.set()
        self._tick()

    def cancel(self, answer: Call[Any], error: SubstrateError | None = None) -> None:
        answer.end(error)
        if deadline := self._deadlines.pop(answer, None):
            deadline.cancel()
        if jobs := self._jobs.pop(answer, None):
            for job in jobs:
                del self._answers[job]
                self._scheduler.cancel(job)
            self._free()
            self._tick()
            self._wake.set()

    def has_accepted(self, answer: Call[Any]) -> bool:
        return answer in self._jobs

    def fail_all(self, reason: str) -> None:
        self.fault = reason
        for answer in list(self._jobs):
            self.cancel(answer, UnavailableError(reason))

    async def run(self) -> None:
        try:
            stopped_ms = now_ms()
            while True:
                plan = self._scheduler.next_step(stopped_ms)
                self._free()
                if plan:
                    stopped_ms = await self._run_step(plan, stopped_ms)
                else:
                    self._wake.clear()
                    await self._wake.wait()
                    stopped_ms = now_ms()
        except Exception as error:
            log_fault("the worker died", error)
            self.fail_all("the worker has died; restart the server")

    def _ask(self, jobs: Sequence[Job], answer: Call[Any]) -> Asked[Job]:
        if self.fault:
            raise UnavailableError(self.fault)
        if answer.error:  # it was replaced while it was being read
            raise answer.error
        due_ms, asked = promises.last_moment_ms(answer), {}
        for job in jobs:
            if answer.budget.promised:
                job.use_cache()
            if demand := job.demand():
                asked[job] = demand, promises.promise_for(answer, job, demand, due_ms)
        return asked

    def _judge(self, verdict: Verdict, runner: Runner, jobs: Sequence[Job], answer: Call[Any]) -> None:
        answer.predicted_ms = verdict.predicted_ms
        if verdict.refusal:
            for job in jobs:
                job.release()
            if self._scheduler.needs_probe(now_ms()):
                self._begin_probe(runner)
            raise promises.refusal(verdict, answer)

    def _begin_probe(self, runner: Runner) -> Call[None]:
        self.submit(runner, [runner.probe()], answer := Call[None]())
        self._probes = {each for each in (*self._probes, answer) if self.has_accepted(each)}
        return answer

    async def _run_step(self, plan: StepPlan[Job], started_ms: float) -> float:
        """Returns when it stopped. One run's end is the next one's start, so the costs learned leave out no gap."""
        if plan not in self._batches:
            try:
                self._batches[plan] = self._runners[plan.queue].batch(list(plan.turns.items()))
            except Exception as fault:  # nothing has run, so only this step's requests are lost
                failure = error_for_fault("a step could not be made", fault)
                for answer in {self._answers[job] for job in plan.turns}:
                    self.cancel(answer, failure)
                self._scheduler.finished(started_ms, {}, as_planned=False)
                return started_ms
            for job in plan.turns:
                self._answers[job].has_begun = True
        batch = self._batches[plan]
        busy_before_ms = batch.step.busy_ms
        watchdog = asyncio.get_running_loop().call_later(STALL_S, self.fail_all, _STALLED)
        self._set_alarm()
        try:
            ended = await self._device.run(batch.step)
        finally:
            watchdog.cancel()
        if self.fault == _STALLED:
            self.fault = None

        for job, error in batch.commit().items() if ended else ():
            if job in self._answers:
                self.cancel(self._answers[job], error)
        stopped_ms = now_ms()
        answers = {self._answers[job] for job in plan.turns if job in self._answers}
        for answer in answers:
            answer.note_run(started_ms, stopped_ms, batch.step.busy_ms - busy_before_ms)
        if ended:
            self._finish(plan, stopped_ms, answers)
        else:
            self._scheduler.paused(stopped_ms, as_planned=batch.rows == sum(plan.turns.values()))
        return stopped_ms

    def _finish(self, plan: StepPlan[Job], at_ms: float, answers: set[Call[Any]]) -> None:
        batch = self._batches.pop(plan)
        batch.step.free()
        demands = {job: job.demand() for job in plan.turns if job in self._answers}
        self._scheduler.finished(at_ms, demands, as_planned=batch.rows == sum(plan.turns.values()))
        for job, demand in demands.items():
            if not demand:
                self._jobs[self._answers.pop(job)].remove(job)
            elif pending := job.pending:
                self._scheduler.hold(job, True)
                pending.add_done_callback(functools.partial(self._review_holds, self._answers[job]))
        for answer in answers:
            if not self._jobs[answer]:
                self.cancel(answer)
            elif answer.backlogged:
                self._review_holds(answer)

    def _expire(self, answer: Call[Any]) -> None:
        """A stream that has begun is never dropped."""
        if answer.budget.streamed and answer.first_token_ms:
            return
        acceptable = all(job.cut_short() for job in self._jobs[answer])
        self.cancel(answer, None if acceptable else promises.missed(answer.budget))

    def _review_holds(self, answer: Call[Any], _: object = None) -> None:
        if answer.backlogged:
            answer.on_caught_up = functools.partial(self._review_holds, answer)
        for job in self._jobs.get(answer, ()):
            self._scheduler.hold(job, answer.backlogged or bool(job.pending))
        self._wake.set()
        self._tick()

    def _free(self) -> None:
        jobs, abandoned = self._scheduler.take_freed()
        for plan in abandoned:
            self._batches.pop(plan).step.free()
        for job in jobs:
            job.release()

    def _tick(self) -> None:
        if self._scheduler.tick(now_ms()):
            self._device.pause()
        else:
            self._set_alarm()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        if (wait_s := (self._scheduler.pause_at_ms - now_ms()) / 1000) < STALL_S:
            self._alarm = asyncio.get_running_loop().call_later(max(wait_s, 0), self._tick)
