"""Feeds the device: asks the scheduler for a step, runs it, commits it, and asks again.

It is a task of the engine's event loop. The next step is started before the last is reported, but for a stream's first
token, so the reporting happens while the device works. A step of decoding may be repeated by the device itself. Its
tokens are then committed when the run ends, or one by one while it goes on if somebody waits for them.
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
from substrate.engine.scheduler.scheduler import Asked, Scheduler

_CALIBRATION_ROUNDS = 3  # the first round touches cold memory, and the median leaves it out
_SLOW_PROBE_MS = 5000  # cold memory hardly shows in a step this long, so it is not worth running again
_LONGEST_ALARM_S = 3600


@dataclasses.dataclass(slots=True)
class _Run:
    """What is on the device just now."""

    plan: StepPlan[Job]
    started_ms: float
    repeated: RepeatedBatch | None


class StepLoop:
    def __init__(self, device: Device, allotments: Allotments, report: Callable[[EngineRequest], None]) -> None:
        """`report` is called with each request that has news."""
        self._device, self._report, self._loop = device, report, asyncio.get_running_loop()
        self._scheduler: Scheduler[Job] = Scheduler(allotments)
        self._runners: dict[Queue, Runner] = {}
        self._requests: dict[Job, EngineRequest] = {}
        self._batches: dict[StepPlan[Job], Batch] = {}  # running or paused
        self._running: _Run | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._probes: set[EngineRequest] = set()  # all that are under way, except those of a calibration
        self._unswept: set[Queue] = set()  # in which a step was given up
        self._wake = asyncio.Event()

    @property
    def job_count(self) -> int:
        return len(self._requests)

    @property
    def running_ms(self) -> float:
        """How long the device has been on its present run, or 0 if it is idle."""
        return now_ms() - self._running.started_ms if self._running else 0.0

    def submit(self, runner: Runner, jobs: Sequence[Job], request: EngineRequest) -> Verdict:
        """Accepts all of a request's jobs, or none."""
        asked, now, terms = {}, now_ms(), request.terms
        for job in jobs:
            if request.is_promised:
                job.use_cache()
            if demand := job.demand():
                asked[job] = demand, request.promise_for(job, demand)
        verdict = self._weigh(now, runner.queue, asked, request) if asked else Verdict()
        request.was_accepted, request.predicted_ms = not verdict.refusal, verdict.predicted_ms
        request.estimate = self._scheduler.estimate(now, runner.queue, asked) if asked else None
        if verdict.refusal or terms.is_trial or terms.every_ms or not asked:
            for job in jobs:
                job.release()
            if verdict.refusal:
                if self._scheduler.needs_probe(now):
                    self._begin_probe(runner, runner.probe())
            elif terms.every_ms:  # a reservation stays open until it is cancelled
                self._report(request)
            else:
                self.end(request)
            return dataclasses.replace(verdict, estimate=request.estimate)
        request.jobs, request.waiting_since_ms = set(asked), now
        self._requests |= dict.fromkeys(asked, request)
        if terms.due_ms is not None:
            request.deadline = self._loop.call_later((terms.due_ms - now) / 1000, self._expire, request)
        self._report(request)
        self._reconsider()
        return verdict

    def end(self, request: EngineRequest, error: SubstrateError | None = None) -> None:
        """Ends a request, and stops any of its work that is left."""
        if request.has_ended:
            return
        request.has_ended, request.error = True, error
        if self._running:
            self._note_busy(self._running.plan, request.jobs, self.running_ms)
        if request.making:
            request.making.cancel()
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
        """Commits the steps that a repeated run has finished so far, while the run goes on."""
        if self._running and (batch := self._running.repeated):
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
            elif self._unswept:
                if (runner := self._runners.get(self._unswept.pop())) and (job := runner.sweep()):
                    self._begin_probe(runner, job)
            else:
                self._wake.clear()
                await self._wake.wait()
                stopped_ms = now_ms()

    async def add(self, runner: Runner) -> None:
        """Warms its program and measures its costs, in best-effort steps."""
        self._runners[runner.queue] = runner
        for _ in range(_CALIBRATION_ROUNDS):
            times_ms = [await self.probe(runner, job, is_calibration=True) for job in runner.probes()]
            if all(ms > _SLOW_PROBE_MS for ms in times_ms):
                break
        self._scheduler.calibrate(runner.queue)

    def remove(self, runner: Runner) -> None:
        self._runners.pop(runner.queue, None)
        self._scheduler.forget(runner.queue)

    def step_ms(self, runner: Runner) -> float:
        return self._scheduler.step_ms(now_ms(), runner.queue)

    async def probe(self, runner: Runner, job: Job, is_calibration: bool = False) -> float:
        """Runs a job that answers nobody, and returns its milliseconds on the device."""
        request = self._begin_probe(runner, job, is_calibration)
        if not request.has_ended:
            request.ended = self._loop.create_future()
            await request.ended
        with contextlib.suppress(RequestError):  # a customer's model may refuse made-up inputs
            if request.error:
                raise request.error
        return request.device_ms

    def stop_probes(self) -> None:
        """Nothing keeps a probe's model loaded, so all probes must end before any model is unloaded."""
        for request in list(self._probes):
            self.end(request)

    def _weigh(self, now: float, queue: Queue, asked: Asked[Job], request: EngineRequest) -> Verdict:
        terms = request.terms
        if terms.every_ms:
            return self._scheduler.reserve(now, queue, asked, terms.tenant, request, terms.every_ms)
        if terms.is_trial:
            return self._scheduler.foresee(now, queue, asked, terms.tenant)
        return self._scheduler.admit(now, queue, asked, terms.tenant, terms.is_live)

    def _begin_probe(self, runner: Runner, job: Job, is_calibration: bool = False) -> EngineRequest:
        if self.submit(runner, [job], request := EngineRequest()).refusal:
            self.end(request, SubstrateError("the queue is full"))
        elif not (is_calibration or request.has_ended):
            self._probes.add(request)
        return request

    async def _run_step(self, plan: StepPlan[Job], started_ms: float) -> float:
        """Runs a step until it ends or is paused. Returns the time at which it stopped, which is when the next one
        starts."""
        if plan not in self._batches and not self._begin(plan, started_ms):
            return started_ms
        batch = self._batches[plan]
        busy_before_ms, repeated = batch.step.busy_ms, batch if isinstance(batch, RepeatedBatch) else None
        self._running = _Run(plan, started_ms, repeated)
        self._set_alarm()
        ended = await self._device.run(batch.step)
        self._running = None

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
        self._batches.pop(plan).step.free()  # if a repeated run was paused, this drops its unfinished step
        demands = {job: job.demand() for job in plan.turns if job in self._requests}
        self._scheduler.finished(stopped_ms, demands, as_planned and ended, device_ms, steps)
        for job, demand in demands.items():
            if not demand:
                self._requests.pop(job).jobs.remove(job)
            elif pending := job.pending:
                self._scheduler.hold(job, True)
                pending.add_done_callback(functools.partial(self.review_holds, self._requests[job]))
        for request in requests:
            if request.jobs:
                self._report(request)
            else:
                self.end(request)
        return stopped_ms

    def _note_busy(self, plan: StepPlan[Job], jobs: Container[Job], ran_ms: float) -> None:
        """Charges each of these jobs its part of a run's time, by its rows."""
        for job in filter(jobs.__contains__, plan.turns):
            self._requests[job].busy_ms += ran_ms * plan.turns[job] / plan.work[1]

    def _begin(self, plan: StepPlan[Job], at_ms: float) -> bool:
        """Has the plan's runner make its step. Returns False if that failed."""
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
        """Ends a request at its deadline, unless it is a stream that has begun."""
        if not (request.terms.streamed and request.has_output):
            self.catch_up()
            acceptable = all(job.cut_short() for job in request.jobs)
            self.end(request, None if acceptable else BudgetError("its deadline has passed"))

    def _free(self) -> None:
        jobs, abandoned = self._scheduler.take_freed()
        for plan in abandoned:
            self._batches.pop(plan).step.free()
            self._unswept.add(plan.queue)
        for job in jobs:
            job.release()

    def _reconsider(self) -> None:
        """Wakes the loop or interrupts the device, since what it should do next may have changed."""
        self._wake.set()
        if self._running and self._running.repeated and self._scheduler.should_stop_repeating:
            self._running.repeated.step.stop()
        if self._scheduler.should_pause(now_ms()):
            self._device.pause()
        else:
            self._set_alarm()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
        if (wait_s := (self._scheduler.pause_at_ms - now_ms()) / 1000) < _LONGEST_ALARM_S:
            self._alarm = self._loop.call_later(max(wait_s, 0), self._reconsider)
