"""The product's simulated engine, with noisy costs, draft tokens and a front end. A seed replays a run exactly.

It checks every step against the queue's limits as it goes.
"""

import dataclasses
import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from substrate.core.shares import Allotments
from substrate.engine.decoder import probe_demands
from substrate.engine.scheduler.costs import work_of
from substrate.engine.scheduler.jobs import Demand, Draft, EncoderTask, Queue
from substrate.engine.simulator import SimulatedEngine, SimulatedJob

BUCKETS = 8, 16, 32, 64, 128, 256, 512, 1024, 2048
# For texts, tiles, tensors, and texts on a model so small that batching saves next to nothing.
ENCODERS = [Queue(512, 512), Queue(1024, 1), Queue(512, 512, foreign=True), Queue(512, 512)]
DRAFTS = Queue(256, 64, 16)  # a model a tenth of the size


def true_ms(work):
    """About SmolLM2-135M on two cores. Reading weights overlaps with arithmetic, which the scheduler does not know."""
    _, rows, outputs, pairs, positions = work
    return math.hypot(6.5, 3 + 0.7 * rows + 0.25 * outputs) + 3e-4 * pairs + 2e-3 * positions


@dataclass(frozen=True)
class Gpu:
    """A device that cannot pause. Its costs are those expected of an H100, and were not measured on one."""

    least_ms: float  # of a step that only waits for the weights
    full_ms: float  # of 2,048 rows
    position_ms: float
    is_padded: bool = False  # a step costs as much as its whole bucket, and not only its tiles of up to 128 rows
    claims_to_pause: bool = False

    def queue(self, pages):
        return Queue(2048, 256, 16, pages, can_pause=self.claims_to_pause, buckets=BUCKETS)

    def true_ms(self, work):
        _, rows, outputs, pairs, positions = work
        padded = next(bucket for bucket in BUCKETS if bucket >= rows)
        padded = padded if self.is_padded else min(padded, -(-rows // 128) * 128)
        products_ms = math.hypot(self.least_ms, self.full_ms * (padded + outputs / 10) / 2048)
        return products_ms + self.position_ms * (positions + pairs / 30)


GPU_1B, GPU_8B, GPU_70B = Gpu(1, 9, 1.1e-5), Gpu(3.5, 60, 4.5e-5), Gpu(18, 550, 1.1e-4)


@dataclass(eq=False)
class Request(SimulatedJob):
    at_ms: float
    prompt: int = 24
    outputs: int = 8
    budget_ms: float | None = None
    pace_ms: float | None = None
    queue: int = 0
    dense: bool = False
    hang_up_ms: float | None = None
    encoder_tasks: int = 0
    encoder_rows: int = 0
    encoder_queue: int = 2
    claims: float = 0  # the chance that it gives for each draft token,
    luck: float = 0  # and the true one
    drafts: bool = False  # its draft tokens come from steps in the draft queue
    # What became of it:
    room: int = 0  # the positions that its pages hold
    drafted: int = 0
    ends: list = field(default_factory=list)

    def __post_init__(self):
        queue, rows = ENCODERS[self.encoder_queue - 2], self.encoder_rows
        self.encoder_task = EncoderTask(queue, rows, rows, self.encoder_tasks)

    @property
    def outcome(self):
        (outcome,) = self.ends
        return outcome

    def demand(self):
        if not (demand := super().demand()) or not (self.dense or self.claims):
            return demand
        length = demand.length
        is_streaming = self.claims and self.output_times and self.computed == length - 1
        most = min(-length % 16, self.outputs - len(self.output_times) - 1) if is_streaming else 0
        chances = tuple(self.claims**n for n in range(1, (min(self.drafted, most) if self.drafts else most) + 1))
        offer = Draft(DRAFTS, Demand(1, length), self.claims ** (self.drafted + 1), 64)
        draft = offer if self.drafts and self.drafted < most else None
        return dataclasses.replace(demand, dense=self.dense, draft_chances=chances, draft=draft)


@dataclass(frozen=True)
class Host:
    """What happens around the scheduler. By default, nothing takes any time."""

    gap_ms: float = 0  # the engine's Python, for each run
    job_ms: float = 0  # and for each job in it
    parse_ms: float = 0  # the front end's, for each request; one that it refuses by itself takes a quarter
    crowding: float = 1  # the device is this much slower while the front end works
    batch_ms: float = 0  # the front end sends what it has parsed this often
    stalls: tuple = ()  # from when until when the front end does nothing
    freezes: tuple = ()  # and from when until when nothing does


class Simulator(SimulatedEngine):
    def __init__(
        self,
        seed=0,
        noise=0.12,
        pages=4096,
        slowdown=lambda _: 1,
        encoders=False,
        drafts=False,
        host=None,
        gpu=None,
        **allotments,
    ):
        super().__init__(Allotments(**allotments), -30_000.0 if gpu else -10_000.0)
        self.host, self.runs, self.weighed = host or Host(), 0, 0
        self._unparsed, self._standing = deque(), {}
        self.gpu, self.longest_step_ms = gpu, 0.0
        self.queues = [gpu.queue(pages) if gpu else Queue(256, 64, 16, pages) for _ in range(2)] + ENCODERS * encoders
        self.spent_ms, self.pauses, self.best_effort_ms = Counter(), 0, 0.0
        self._random, self._noise, self._slowdown = random.Random(seed), noise, slowdown
        encoder_tasks = [(ENCODERS[0], 4), (ENCODERS[0], 64), (ENCODERS[0], 384), (ENCODERS[1], 1024)]
        encoder_tasks += [(ENCODERS[2], 64)] * 3 + [(ENCODERS[3], rows) for rows in (4, 16, 64, 384) * 3]
        probes = (
            [(queue, Demand(encoder_task=EncoderTask(queue, rows, rows))) for queue, rows in encoder_tasks]
            if encoders
            else []
        )
        for queue in [*self.queues[:2], *[DRAFTS] * drafts]:
            probes += [(queue, probe) for probe in probe_demands(queue, pages * 16) * 3]
        self.calibrate(probes)

    def run(self, requests):
        for request in requests:
            self.at(request.at_ms, self._receive if self.host.parse_ms else self._arrive, request)
        for start_ms, end_ms in self.host.freezes:
            self.at(start_ms, setattr, self, "now_ms", end_ms)
        self.run_out()
        assert not self.left_ms
        return requests

    def begin_run(self, plan):
        if plan not in self.left_ms:
            self._check(plan)
            super().begin_run(plan)
            self.longest_step_ms = max(self.longest_step_ms, self.left_ms[plan])
        self.runs += 1
        self.now_ms += self.host.gap_ms and self.host.gap_ms * self._random.lognormvariate(0, 0.5)
        self.now_ms += self.host.job_ms * len(plan.turns)

    def end_run(self, plan, ran_ms, has_ended):
        share = sum(rows for job, rows in plan.turns.items() if not job.promise()) / sum(plan.turns.values())
        self.best_effort_ms += ran_ms * share
        for job, rows in plan.turns.items():
            self.spent_ms[job.share] += ran_ms * rows / plan.work[1]
        assert has_ended or self.scheduler.should_pause(self.now_ms)
        self.pauses += not has_ended

    def can_pause(self, plan):
        return not self.gpu

    def slowdown(self):
        return self.host.crowding if self._unparsed else 1

    def commit(self, plan, job):
        assert job.demand(), "a step was repeated past a job's end"
        if job.encoder_tasks_done < job.encoder_tasks:
            return super().commit(plan, job)
        job.drafted = job.drafted + 1 if plan.queue is DRAFTS else 0
        for row in range(0 if job.drafted else plan.turns[job]):
            outputs = len(job.output_times)
            job.take_rows(1, self.now_ms)
            if len(job.output_times) > outputs and row + 1 < plan.turns[job] and self._random.random() >= job.luck:
                break
        return None

    def release(self, job):
        assert not any(job in plan.turns for plan in self.left_ms), "pages freed under a step"
        job.computed = job.room = job.drafted = 0

    def end(self, job, end):
        super().end(job, end)
        job.ends.append(end)

    def _check(self, plan):
        queue, demands = plan.queue, [(job.demand(), rows) for job, rows in plan.turns.items()]
        demands = [(demand.draft.demand if queue is DRAFTS else demand, rows) for demand, rows in demands]
        for demand, rows in demands:
            if encoder_task := demand.encoder_task:
                assert (rows, queue) == (encoder_task.rows, encoder_task.queue)
            else:
                assert 0 < rows <= demand.rows + len(demand.draft_chances)
        assert plan.work[2] <= queue.max_outputs
        assert not any(job in other.turns for other in self.left_ms for job in plan.turns)
        assert not (queue.foreign and any(other.queue is queue for other in self.left_ms))
        assert plan.work == work_of(demands)
        assert 0 < plan.work[1] <= queue.max_rows
        assert sum(rows if job.dense else 1 for job, rows in plan.turns.items()) <= queue.max_outputs  # if all skip
        in_steps = {
            job: rows + step.repeats
            for step in (plan, *self.left_ms)
            for job, rows in step.turns.items()
            if step.queue is queue
        }
        holders = [job for job in self.jobs | in_steps.keys() if self.queues[job.queue] is queue]
        for job in holders:  # it keeps the pages of repeats that were never run
            job.room = max(job.room, job.computed + in_steps.get(job, 0))
        assert sum(queue.pages_for(job.room) for job in holders) <= queue.pages

    def step_ms(self, plan):
        speed = self._slowdown(self.now_ms) / (10 if plan.queue is DRAFTS else 1)
        ms = 0.1 + 0.25 * plan.work[1] if plan.queue is ENCODERS[3] else true_ms(plan.work)
        ms = self.gpu.true_ms(plan.work) if self.gpu else ms
        return ms * speed * self._random.lognormvariate(0, self._noise)

    def _receive(self, request):
        self._unparsed.append(request)
        if len(self._unparsed) == 1:
            self._parse()

    def _parse(self):
        request, host = self._unparsed[0], self.host
        start_ms = next((end for start, end in host.stalls if start <= self.now_ms < end), self.now_ms)
        until_ms, like = self._standing.get((request.share, request.queue), (-math.inf, None))
        stands = start_ms < until_ms and (request.budget_ms or math.inf) <= like.budget_ms
        stands = stands and all(getattr(request, x) >= getattr(like, x) for x in ("prompt", "outputs", "encoder_rows"))
        self.at(start_ms + host.parse_ms / (4 if stands else 1), self._parsed, stands)

    def _parsed(self, is_refused):
        request, batch_ms = self._unparsed.popleft(), self.host.batch_ms
        if is_refused:
            request.ends.append("refused")
        else:
            self.at(self.now_ms + (batch_ms and -self.now_ms % batch_ms), self._arrive, request)
        if self._unparsed:
            self._parse()

    def _arrive(self, request):
        verdict, self.weighed = self.submit(request, self.queues[request.queue]), self.weighed + 1
        if verdict.refusal:
            request.ends.append("refused")
            if verdict.stands_ms and request.budget_ms:
                self._standing[request.share, request.queue] = self.now_ms + verdict.stands_ms, request
            if self.scheduler.needs_probe(self.now_ms):
                self._arrive(Request(self.now_ms, 8, 1, queue=min(request.queue, 1)))
        elif request.hang_up_ms is not None:
            self.at(request.at_ms + request.hang_up_ms, self.drop, request, "cancelled")


def poisson(rate, seconds, seed=0, **request):
    draw, at_ms, requests = random.Random(seed), 0.0, []
    while (at_ms := at_ms + draw.expovariate(rate / 1000)) < seconds * 1000:
        requests.append(Request(at_ms, **request))
    return requests


def bursts(count, times, period_ms=1000, **request):
    return [Request(n * period_ms, **request) for n in range(times) for _ in range(count)]


def alone_ms(**request):
    return Simulator(noise=0, encoders="encoder_tasks" in request).run([Request(0, **request)])[0].ended_ms
