"""Runs traces again, on simulated engines, to see which would have been on time with more of them or longer budgets.

A trace has its request's `Estimate`, in milliseconds. So each model becomes a queue whose rows cost what a usual output
of it does, and each request as many rows as make up its time.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from substrate.core.shares import Allotments
from substrate.core.traces import Trace
from substrate.engine.decoder import probe_demands
from substrate.engine.scheduler.jobs import Demand, EncoderTask, Queue, StepPlan
from substrate.engine.simulator import End, SimulatedEngine, SimulatedJob

_NOISE = 0.1  # the standard deviation of the logarithm of a step's time
_WAY_MS = 4.0  # of a budget, for the front end's work before and after the engine's
_TRIES = 3  # engines that a request is offered to
_TASK_ROWS = 32  # of a model's usual request, if it writes no tokens
_PAGE_ROWS = 16
_MOST_PROMPT_STEPS = 16  # where an output costs next to nothing, an image or a sound makes millions of rows
_LOADED_MS = -60_000.0


@dataclass(frozen=True)
class Window:
    """Consecutive traces. The first `lead` only fill the queues, and are not counted."""

    traces: list[Trace]
    lead: int


@dataclass(frozen=True)
class _Model:
    queue: Queue
    step_ms: float
    row_ms: float
    writes: bool

    @classmethod
    def of(cls, weighed: Sequence[Trace]) -> "_Model":
        step_ms, output_ms = median(x.step_ms or 0 for x in weighed), median(x.output_ms or 0 for x in weighed)
        if not output_ms:
            row_ms = max(median(x.input_ms or 0 for x in weighed), 1e-3) / _TASK_ROWS
            rows = max(round(max(x.input_ms or 0 for x in weighed) / row_ms), 16 * _TASK_ROWS)
            return cls(Queue(rows, rows, joined_rows=16 * _TASK_ROWS), max(step_ms, 1e-3), row_ms, writes=False)
        caches = [
            ((x.input_ms or 0) / output_ms + max(x.booked_outputs or 0, x.output_tokens)) / x.cache_part
            for x in weighed
            if x.cache_part
        ]
        longest = max((x.input_ms or 0) / output_ms + max(x.booked_outputs or 0, x.output_tokens) for x in weighed)
        pages = int(max(median(caches), 2 * longest) / _PAGE_ROWS) + 2 if caches else 2**31
        rows = max(round(max(x.input_ms or 0 for x in weighed) / output_ms / _MOST_PROMPT_STEPS), 256)
        return cls(Queue(rows, 64, _PAGE_ROWS, pages), max(step_ms, 1e-3), output_ms, writes=True)

    def probes(self) -> list[Demand]:
        if self.writes:
            # Rows include attention. Without a full step far into a prompt, the scheduler would guess at more.
            rows = min(self.queue.max_rows, context := self.queue.pages * _PAGE_ROWS)
            far = min(_MOST_PROMPT_STEPS * rows, context)
            return [*probe_demands(self.queue, context), *(Demand(rows, end, is_whole=True) for end in (rows, far))]
        return [Demand(encoder_task=EncoderTask(self.queue, rows, 1)) for rows in (4, _TASK_ROWS, 8 * _TASK_ROWS)]

    def job(self, trace: Trace, like: Trace, outputs: int, start: float, budget_factor: float) -> SimulatedJob:
        """`like` has the estimate."""
        rows = max(round((like.input_ms or 0) / self.row_ms), 1)
        job = SimulatedJob(at_ms=(trace.time - start) * 1000, share=trace.tenant, runs_ahead=True)
        if budget_ms := trace.budget_ms:
            job.budget_ms = max(budget_ms * budget_factor - _WAY_MS, budget_ms / 2)
        if not self.writes:
            job.encoder_task = EncoderTask(self.queue, rows, 1)
            return job
        job.prompt, job.booked_outputs, job.streamed = rows, like.booked_outputs or 0, trace.streamed
        job.pace_ms = trace.token_budget_ms and trace.token_budget_ms * budget_factor
        job.outputs = max(min(outputs, job.booked_outputs) if job.budget_ms and not job.streamed else outputs, 1)
        return job


class _Engine(SimulatedEngine):
    def __init__(self, models: Sequence[_Model], slowdown: float, allotments: Allotments, draw: random.Random) -> None:
        super().__init__(allotments, _LOADED_MS)
        self._models, self._draw, self._noise = {each.queue: each for each in models}, draw, 0.0
        self.on_time, self._slowdown = set[SimulatedJob](), slowdown
        self.calibrate((each.queue, probe) for each in models for probe in each.probes())
        self._noise = _NOISE

    def step_ms(self, plan: StepPlan[Any]) -> float:
        model = self._models[plan.queue]
        return (
            (model.step_ms + model.row_ms * plan.work[1]) * self._slowdown * self._draw.lognormvariate(0, self._noise)
        )

    def end(self, job: SimulatedJob, end: End) -> None:
        super().end(job, end)
        if end == "answered" and not job.late_outputs:
            self.on_time.add(job)


def is_replayed(trace: Trace) -> bool:
    """The others end as they did, whatever the hardware."""
    if trace.outcome in ("invalid", "failed", "unreachable") or trace.kind == "tokenize":
        return False
    return trace.cause not in ("limit", "not_ready") and bool(trace.busy_ms or trace.outcome != "cancelled")


def replay(
    window: Window, engines: int, part: float, budget_factor: float, slowdown: float, allotments: Allotments
) -> tuple[Counter[str], Counter[str]]:
    """By model, how many counted requests were not on time, and how many of them would not be. Only a random `part` of
    the traffic is run, so that a few engines can stand for many."""
    draw, was_lost, would_be = random.Random(0), Counter[str](), Counter[str]()
    weighed: dict[str, list[Trace]] = defaultdict(list)
    for trace in window.traces:
        weighed[trace.model or ""] += [trace] * (trace.step_ms is not None)
    models = {name: _Model.of(traces) for name, traces in weighed.items() if traces}
    latest = {name: weighed[name][0] for name in models}
    lengths = {name: [x.output_tokens for x in weighed[name] if x.outcome == "answered"] for name in models}
    devices = [_Engine(list(models.values()), slowdown, allotments, draw) for _ in range(engines)]
    counted: list[tuple[Trace, SimulatedJob | None]] = []
    for index, trace in enumerate(window.traces):
        if draw.random() >= part:
            continue
        job, name = None, trace.model or ""
        if name in models and is_replayed(trace):
            # One that was refused unread is taken to be like the one before, and any refused one as long as others.
            like = latest[name] = trace if trace.step_ms is not None else latest[name]
            outputs = trace.output_tokens
            if trace.outcome in ("refused", "missed"):
                outputs = draw.choice(lengths[name] or [like.booked_outputs or 1])
            job = models[name].job(trace, like, outputs, window.traces[0].time, budget_factor)
            _offer(job, models[name], devices)
        counted += [(trace, job)] * (index >= window.lead and trace.on_time is not None)
    for device in devices:
        device.run_out()
    on_time = set[SimulatedJob]().union(*(device.on_time for device in devices))
    for trace, job in counted:
        was_lost[trace.model or ""] += not trace.on_time
        would_be[trace.model or ""] += job not in on_time if job else not trace.on_time
    return was_lost, would_be


def _offer(job: SimulatedJob, model: _Model, devices: Sequence[_Engine]) -> None:
    for device in devices:
        device.run_until(job.at_ms)
    for device in sorted(devices, key=lambda each: len(each.jobs))[:_TRIES]:
        if not device.submit(job, model.queue).refusal:
            return
