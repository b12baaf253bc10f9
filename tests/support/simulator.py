"""The real scheduler, on a virtual clock and a device with noisy costs. A seed replays a run exactly.

The simulator plays the worker's part, and checks every step against the queue's limits as it goes.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field

from substrate.core.shares import SERVER_SHARE, Allotments
from substrate.engine.scheduler.costs import work_of
from substrate.engine.scheduler.jobs import Demand, Draft, EncoderTask, Promise, Queue
from substrate.engine.scheduler.scheduler import Scheduler

PAUSE_MS = 0.3
PROBES = [Demand(1, 1), Demand(8, 8, True), Demand(32, 32), Demand(32, 32, True), Demand(1, 2048), Demand(24, 2048)]
ENCODERS = [Queue(512, 512), Queue(1024, 1), Queue(512, 512, foreign=True)]  # for texts, tiles and tensors
DRAFTS = Queue(256, 64, 16)  # a model a tenth of the size


def true_ms(work):
    """About SmolLM2-135M on two cores. Reading weights overlaps with arithmetic, which the scheduler does not know."""
    _, rows, outputs, pairs, positions = work
    return math.hypot(6.5, 3 + 0.7 * rows + 0.25 * outputs) + 3e-4 * pairs + 2e-3 * positions


@dataclass(eq=False)
class Request:
    at_ms: float
    prompt: int = 24
    outputs: int = 8
    budget_ms: float | None = None  # for the whole answer; with a pace, for the first output
    pace_ms: float | None = None
    queue: int = 0
    dense: bool = False
    hang_up_ms: float | None = None
    encoder_tasks: int = 0  # that come before the prompt
    encoder_rows: int = 0
    encoder_queue: int = 2
    share: str = SERVER_SHARE
    claims: float = 0  # the chance that it gives for each guess,
    luck: float = 0  # and the true one
    drafts: bool = False  # its guesses come from steps in the draft queue
    # What became of it:
    encoder_tasks_done: int = 0
    computed: int = 0
    drafted: int = 0
    output_times: list = field(default_factory=list)
    ends: list = field(default_factory=list)
    ended_ms: float = math.inf

    @property
    def outcome(self):
        (outcome,) = self.ends
        return outcome

    @property
    def late_outputs(self):
        first = self.output_times[0] if self.budget_ms is None else self.at_ms + self.budget_ms
        return sum(at > first + n * self.pace_ms for n, at in enumerate(self.output_times))

    def demand(self):
        length = self.prompt + len(self.output_times)
        if left := self.encoder_tasks - self.encoder_tasks_done:
            encoder_task = EncoderTask(ENCODERS[self.encoder_queue - 2], self.encoder_rows, self.encoder_rows, left)
            return Demand(length, length, self.dense, encoder_task)
        if len(self.output_times) >= self.outputs:
            return None
        is_streaming = self.claims and self.output_times and self.computed == length - 1
        most = min(-length % 16, self.outputs - len(self.output_times) - 1) if is_streaming else 0
        chances = tuple(self.claims**n for n in range(1, (min(self.drafted, most) if self.drafts else most) + 1))
        offer = Draft(DRAFTS, Demand(1, length), self.claims ** (self.drafted + 1), 64)
        draft = offer if self.drafts and self.drafted < most else None
        return Demand(length - self.computed, length, self.dense, draft_chances=chances, draft=draft)

    def promise(self):
        if self.budget_ms or self.pace_ms:
            due_ms, outputs = self.budget_ms and self.at_ms + self.budget_ms, max(self.outputs, 1)
            return Promise(self.at_ms, due_ms, 1 if self.pace_ms else outputs, self.prompt + outputs - 1, self.pace_ms)
        return None


class Simulator:
    def __init__(
        self, seed=0, noise=0.12, pages=4096, slowdown=lambda now_ms: 1, encoders=False, drafts=False, **allotments
    ):
        self.queues = [Queue(256, 64, 16, pages), Queue(256, 64, 16, pages), *ENCODERS * encoders]
        self.scheduler, self.spent_ms = Scheduler(Allotments(**allotments)), Counter()
        self.now_ms, self.pauses, self.best_effort_ms = -10_000.0, 0, 0.0
        self._random, self._noise, self._slowdown = random.Random(seed), noise, slowdown
        self._events, self._order, self._live, self._left_ms = [], itertools.count(), set(), {}
        encoder_tasks = [(ENCODERS[0], 4), (ENCODERS[0], 64), (ENCODERS[0], 384), (ENCODERS[1], 1024)]
        encoder_tasks += [(ENCODERS[2], 64)] * 3
        probes = (
            [(queue, Demand(encoder_task=EncoderTask(queue, rows, rows))) for queue, rows in encoder_tasks]
            if encoders
            else []
        )
        for queue, probe in [*probes, *itertools.product([*self.queues[:2], *[DRAFTS] * drafts], PROBES * 3)]:
            if queue.pages_for(probe.length) > pages:
                probe = Demand(probe.rows, pages * 16, probe.dense)
            self.scheduler.admit(self.now_ms, queue, {"probe": (probe, None)})
            self.now_ms += self._cost_ms(self.scheduler.next_step(self.now_ms))
            self.scheduler.finished(self.now_ms, {"probe": None})
        for queue in [*self.queues, *[DRAFTS] * drafts]:
            self.scheduler.calibrate(queue)
        self.scheduler.take_freed()

    def run(self, requests):
        for request in requests:
            self._at(request.at_ms, self._arrive, request)
        while True:
            plan = self.scheduler.next_step(self.now_ms)
            self._free()
            if plan:
                self._run_step(plan)
            elif self._events:
                assert not self._live, "the device is idle while jobs wait"
                self._next_event()
            else:
                assert not self._live
                assert not self._left_ms
                return requests

    def _run_step(self, plan):
        if plan not in self._left_ms:
            self._check(plan)
            self._left_ms[plan] = self._cost_ms(plan)
        started_ms, end_ms = self.now_ms, self.now_ms + self._left_ms[plan]
        while True:
            stop_ms = min(end_ms, max(self.scheduler.pause_at_ms, self.now_ms) + PAUSE_MS)
            if not self._events or self._events[0][0] > stop_ms:
                break
            self._next_event()
        self.now_ms = stop_ms
        share = sum(rows for job, rows in plan.turns.items() if not job.promise()) / sum(plan.turns.values())
        self.best_effort_ms += (stop_ms - started_ms) * share
        for job, rows in plan.turns.items():
            self.spent_ms[job.share] += (stop_ms - started_ms) * rows / plan.work[1]
        if stop_ms < end_ms:
            assert self.scheduler.tick(stop_ms)
            self.pauses, self._left_ms[plan] = self.pauses + 1, end_ms - stop_ms
            self.scheduler.paused(stop_ms)
            return
        del self._left_ms[plan]
        live = [job for job in plan.turns if job in self._live]
        for job in live:
            if job.encoder_tasks_done < job.encoder_tasks:
                job.encoder_tasks_done += 1
                continue
            job.drafted = job.drafted + 1 if plan.queue is DRAFTS else 0
            for row in range(0 if job.drafted else plan.turns[job]):
                job.computed += 1
                if job.computed == job.prompt + len(job.output_times):
                    job.output_times.append(stop_ms)
                    if row + 1 < plan.turns[job] and self._random.random() >= job.luck:
                        break
        self.scheduler.finished(stop_ms, {job: job.demand() for job in live})
        for job in live:
            if not job.demand():
                self._end(job, "answered")

    def _check(self, plan):
        queue, demands = plan.queue, [(job.demand(), rows) for job, rows in plan.turns.items()]
        demands = [(demand.draft.demand if queue is DRAFTS else demand, rows) for demand, rows in demands]
        for demand, rows in demands:
            if encoder_task := demand.encoder_task:
                assert (rows, queue) == (encoder_task.rows, encoder_task.queue)
            else:
                assert 0 < rows <= demand.rows + len(demand.draft_chances)
        assert plan.work[2] <= queue.max_outputs
        assert not any(job in other.turns for other in self._left_ms for job in plan.turns)
        assert not (queue.foreign and any(other.queue is queue for other in self._left_ms))
        assert plan.work == work_of(demands)
        assert 0 < plan.work[1] <= queue.max_rows
        assert sum(rows if job.dense else 1 for job, rows in plan.turns.items()) <= queue.max_outputs  # if all skip
        in_steps = {
            job: rows for step in (plan, *self._left_ms) for job, rows in step.turns.items() if step.queue is queue
        }
        holders = [job for job in self._live | in_steps.keys() if self.queues[job.queue] is queue]
        assert sum(queue.pages_for(job.computed + in_steps.get(job, 0)) for job in holders) <= queue.pages

    def _cost_ms(self, plan):
        speed = self._slowdown(self.now_ms) / (10 if plan.queue is DRAFTS else 1)
        return true_ms(plan.work) * speed * self._random.lognormvariate(0, self._noise)

    def _arrive(self, request):
        jobs = {request: (request.demand(), request.promise())}
        if self.scheduler.admit(self.now_ms, self.queues[request.queue], jobs, request.share).refusal:
            request.ends.append("refused")
            if self.scheduler.needs_probe(self.now_ms):
                self._arrive(Request(self.now_ms, 8, 1, queue=min(request.queue, 1)))
            return
        self._live.add(request)
        if request.budget_ms:
            self._at(request.at_ms + request.budget_ms, self._expire, request)
        if request.hang_up_ms is not None:
            self._at(request.at_ms + request.hang_up_ms, self._drop, request, "cancelled")

    def _expire(self, request):
        if not (request.pace_ms and request.output_times):
            self._drop(request, "missed")

    def _drop(self, request, outcome):
        if request in self._live:
            self.scheduler.cancel(request)
            self._end(request, outcome)

    def _end(self, request, outcome):
        self._live.remove(request)
        request.ends.append(outcome)
        request.ended_ms = self.now_ms

    def _free(self):
        jobs, abandoned = self.scheduler.take_freed()
        for plan in abandoned:
            del self._left_ms[plan]
        for job in jobs:
            assert not any(job in plan.turns for plan in self._left_ms), "pages freed under a step"
            job.computed = job.drafted = 0

    def _at(self, time_ms, action, *arguments):
        heapq.heappush(self._events, (time_ms, next(self._order), action, arguments))

    def _next_event(self):
        time_ms, _, action, arguments = heapq.heappop(self._events)
        self.now_ms = max(self.now_ms, time_ms)
        action(*arguments)


def poisson(rate, seconds, seed=0, **request):
    draw, at_ms, requests = random.Random(seed), 0.0, []
    while (at_ms := at_ms + draw.expovariate(rate / 1000)) < seconds * 1000:
        requests.append(Request(at_ms, **request))
    return requests


def alone_ms(**request):
    return Simulator(noise=0, encoders="encoder_tasks" in request).run([Request(0, **request)])[0].ended_ms
