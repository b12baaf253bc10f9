"""Feeds the device: asks the scheduler for a step, runs it, commits it, and asks again.

It is a task of the engine's event loop. The next step is started before anything is reported of the last, so the
reporting happens while the device works. A step of decoding may be repeated by the device itself. Its tokens are then
committed when the run ends, or one by one while it goes on if somebody waits for them.
"""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Sequence

from substrate.backends.contract import Device
from substrate.core.clock import now_ms
from substrate.core.errors import BudgetError, RequestError, SubstrateError
from substrate.core.faults import error_for_fault
from substrate.core.shares import Allotments
from substrate.engine.contract import Batch, Job, Runner
from substrate.engine.decoder import RepeatedBatch
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Queue, StepPlan, Verdict
from substrate.engine.scheduler.scheduler import Scheduler

_CALIBRATION_ROUNDS = 3  # the first touches cold memory, and the median leaves it out
_LONGEST_ALARM_S = 3600


class StepLoop:
    def __init__(self, device: Device, allotments: Allotments, report: Callable[[EngineRequest], None]) -> None:
        """`report` is called with each request that has news."""
        self.running_since_ms: float | None = None
        self._device, self._report, self._loop = device, report, asyncio.get_running_loop()
        self._scheduler: Scheduler[Job] = Scheduler(allotments)
        self._runners: dict[Queue, Runner] = {}
        self._requests: dict[Job, EngineRequest] = {}
        self._batches: dict[StepPlan[Job], Batch] = {}  # running or paused
        self._running: StepPlan[Job] | None = None
        self._repeating: RepeatedBatch | None = None  # if that is what runs
        self._alarm: asyncio.TimerHandle | None = None
        self._probes: set[EngineRequest] = set()
        self._wake = asyncio.Event()

    @property
    def job_count(self) -> int:
        return len(self._requests)

    def submit(self, runner: Runner, jobs: Sequence[Job], request: EngineRequest) -> Verdict:
        """Accepts all of a request's jobs, or none."""
        asked, now, terms = {}, now_ms(), request.terms
        for job in jobs:
            if request.is_promised:
                job.use_cache()
            if demand := job.demand():
                asked[job] = demand, request.promise_for(job, demand)
        weigh = self._scheduler.foresee if terms.is_trial else self._scheduler.admit
        if terms.every_ms:
            weigh = functools.partial(self._scheduler.reserve, holder=request, every_ms=terms.every_ms)
        elif terms.is_live and not terms.is_trial:
            weigh = functools.partial(self._scheduler.admit, is_live=True)
        verdict = weigh(now, runner.queue, asked, terms.tenant) if asked else Verdict()
        request.was_accepted, request.predicted_ms = not verdict.refusal, verdict.predicted_ms
        request.estimate = self._scheduler.estimate(now, runner.queue, asked) if asked else None
        if verdict.refusal or terms.is_trial or terms.every_ms or not asked:
            for job in jobs:
                job.release()
            if not verdict.refusal:
                self._report(request) if terms.every_ms else self.end(request)
            elif self._scheduler.needs_probe(now):
                self._begin_probe(runner, runner.probe())
            return dataclasses.replace(verdict, estimate=request.estimate)
        request.jobs, request.waiting_since_ms = set(asked), now
        self._requests |= dict.fromkeys(asked, request)
        if terms.due_ms is not None:
            request.deadline = self._loop.call_later((terms.due_ms - now) / 1000, self._expire, request)
        self._report(request)
        self._reconsider()
        return verdict

    def end(self, request: EngineRequest, error: SubstrateError | None = None) -> None:
        """Stops any work that is left."""
        if request.has_ended:
            return
        request.has_ended, request.error = True, error
        if self._running and self.running_since_ms is not None:
            self._note_busy(self._running, request.jobs, now_ms() - self.running_since_ms)
        if request.making:
            request.making.cancel()
            request.making = None
        if request.deadline:
            request.deadline.cancel()
        if request.ended and not request.ended.done():
            request.ended.set_result(None)
        self._probes.discard(request)
        self._scheduler.unreserve(request)
        self._report(request)
        if request.jobs:
            while request.jobs:
                del self._requests[job := request.jobs.pop()]
                self._scheduler.cancel(job)
            self._free()
            self._reconsider()

    def review_holds(self, request: EngineRequest, _: object = None) -> None:
        """A job sits out while its caller is behind with reading, or while it waits for work off the device."""
        for job in request.jobs:
            self._scheduler.hold(job, request.is_held or bool(job.pending))
        self._reconsider()

    def catch_up(self) -> None:
        """Commits the whole steps of a run that goes on."""
        if batch := self._repeating:
            self._commit(batch)
            for job in batch.jobs:
                if (request := self._requests.get(job)) and request.terms.streamed:
                    self._report(request)
            if not batch.is_wanted:
                self._device.pause()

    async def run(self) -> None:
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

    async def add(self, runner: Runner) -> None:
        """Warms its program and measures its costs, in best-effort steps."""
        self._runners[runner.queue] = runner
        for job in (job for _ in range(_CALIBRATION_ROUNDS) for job in runner.probes()):
            await self.probe(runner, job, is_spare=False)
        self._scheduler.calibrate(runner.queue)

    def remove(self, runner: Runner) -> None:
        self._runners.pop(runner.queue, None)
        self._scheduler.forget(runner.queue)

    def step_ms(self, runner: Runner) -> float:
        return self._scheduler.step_ms(now_ms(), runner.queue)

    async def probe(self, runner: Runner, job: Job, is_spare: bool = True) -> None:
        request = self._begin_probe(runner, job, is_spare)
        if not request.has_ended:
            request.ended = self._loop.create_future()
            await request.ended
        with contextlib.suppress(RequestError):  # a customer's model may refuse made-up inputs
            if request.error:
                raise request.error

    def stop_spare_probes(self) -> None:
        """They are the only jobs that nothing holds a model for, so they must end before any model is unloaded."""
        for request in list(self._probes):
            self.end(request)

    def _begin_probe(self, runner: Runner, job: Job, is_spare: bool = True) -> EngineRequest:
        if self.submit(runner, [job], request := EngineRequest()).refusal:
            self.end(request, SubstrateError("the queue is full"))
        elif is_spare and not request.has_ended:
            self._probes.add(request)
        return request

    async def _run_step(self, plan: StepPlan[Job], started_ms: float) -> float:
        """Returns when it stopped, which is also when the next one starts."""
        if plan not in self._batches and not self._begin(plan, started_ms):
            return started_ms
        batch = self._batches[plan]
        busy_before_ms, self.running_since_ms = batch.step.busy_ms, started_ms
        self._repeating = repeated = batch if isinstance(batch, RepeatedBatch) else None
        self._running = plan
        self._set_alarm()
        ended = await self._device.run(batch.step)
        self.running_since_ms = self._repeating = self._running = None

        if ended or repeated:
            self._commit(batch)
        stopped_ms, device_ms = now_ms(), batch.step.busy_ms - busy_before_ms
        requests = {self._requests[job] for job in plan.turns if job in self._requests}
        for request in requests:
            request.note_run(started_ms, stopped_ms, device_ms)
        self._note_busy(plan, self._requests, stopped_ms - started_ms)
        as_planned = batch.rows == sum(plan.turns.values())
        if not (steps := repeated.steps if repeated else int(ended)):
            if repeated:
                repeated.step.stop()
            self._scheduler.paused(stopped_ms, as_planned, device_ms)
            return stopped_ms
        self._batches.pop(plan).step.free()  # of a run that was paused, this drops the step that it was in
        demands = {job: job.demand() for job in plan.turns if job in self._requests}
        self._scheduler.finished(stopped_ms, demands, as_planned and ended, device_ms, steps)
        for job, demand in demands.items():
            if not demand:
                self._requests.pop(job).jobs.remove(job)
            elif pending := job.pending:
                self._scheduler.hold(job, True)
                pending.add_done_callback(functools.partial(self.review_holds, self._requests[job]))
        for request in requests:
            self._report(request) if request.jobs else self.end(request)
        return stopped_ms

    def _note_busy(self, plan: StepPlan[Job], jobs: Container[Job], ran_ms: float) -> None:
        for job in filter(jobs.__contains__, plan.turns):
            self._requests[job].busy_ms += ran_ms * plan.turns[job] / plan.work[1]

    def _begin(self, plan: StepPlan[Job], at_ms: float) -> bool:
        requests = {self._requests[job] for job in plan.turns}
        try:
            runner = self._runners[plan.queue]
            if plan.repeats:
                self._batches[plan] = repeated = runner.repeat(list(plan.turns), plan.repeats)
                repeated.step.on_progress = self.catch_up
            else:
                self._batches[plan] = runner.batch(list(plan.turns.items()))
        except Exception as fault:  # nothing has run, so only this step's requests are lost
            failure = error_for_fault("a step could not be made", fault)
            for request in requests:
                self.end(request, failure)
            self._scheduler.finished(at_ms, {}, as_planned=False)
            return False
        for request in requests:
            if not request.has_begun:
                request.has_begun = True
                self._report(request)
        return True

    def _commit(self, batch: Batch) -> None:
        for job, error in batch.commit().items():
            if job in self._requests:
                self.end(self._requests[job], error)

    def _expire(self, request: EngineRequest) -> None:
        """A stream that has begun is never dropped."""
        if not (request.terms.streamed and request.has_output):
            self.catch_up()
            acceptable = all(job.cut_short() for job in request.jobs)
            self.end(request, None if acceptable else BudgetError("its deadline has passed"))

    def _free(self) -> None:
        jobs, abandoned = self._scheduler.take_freed()
        for plan in abandoned:
            self._batches.pop(plan).step.free()
        for job in jobs:
            job.release()

    def _reconsider(self) -> None:
        """What the device should do next may have changed."""
        self._wake.set()
        if self._repeating and self._scheduler.should_stop_repeating:
            self._repeating.step.stop()
        if self._scheduler.tick(now_ms()):
            self._device.pause()
        else:
            self._set_alarm()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
        if (wait_s := (self._scheduler.pause_at_ms - now_ms()) / 1000) < _LONGEST_ALARM_S:
            self._alarm = self._loop.call_later(max(wait_s, 0), self._reconsider)
