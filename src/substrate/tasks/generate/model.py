"""A language model, as the node sees it: requests become choices, and choices become steps."""

import asyncio
import functools
from collections.abc import Sequence as Items
from dataclasses import dataclass
from itertools import islice

from substrate.backends.contract import Program, Span, Step
from substrate.core.errors import SubstrateError
from substrate.core.generation import GenerateRequest, Usage
from substrate.scheduler.jobs import Demand, Lane
from substrate.tasks.contract import Emit, Job
from substrate.tasks.generate.choice import Choice
from substrate.tasks.generate.pages import Pages
from substrate.tasks.generate.probe import Probe
from substrate.tasks.generate.prompts import PromptReader, is_short
from substrate.tasks.generate.sequence import Sequence


@dataclass(frozen=True, slots=True)
class ChoiceBatch:
    step: Step
    spans: dict[Choice | Probe, Span]

    @property
    def rows(self) -> int:
        return sum(len(span.tokens) for span in self.spans.values())

    def commit(self) -> dict[Job, SubstrateError]:
        picks = iter(self.step.picks())
        failures: dict[Job, SubstrateError] = {}
        for choice, span in self.spans.items():
            try:
                choice.commit(span, list(islice(picks, len(span.draws))))
            except SubstrateError as error:
                failures[choice] = error
        return failures


class LanguageModel:
    def __init__(self, program: Program, reader: PromptReader, context: int, version: str) -> None:
        self.version = version
        self.lane = Lane(program.max_rows, program.max_draws, program.page_rows, program.cache_pages)
        self.context = min(context, program.cache_pages * program.page_rows)
        self.pages = Pages(program.cache_pages)
        self._program, self._reader = program, reader

    async def open(self, request: GenerateRequest, emit: Emit, usage: Usage) -> list[Choice]:
        make = functools.partial(self._make_choices, request, emit, usage)
        return make() if is_short(request) else await asyncio.to_thread(make)

    def batch(self, turns: Items[tuple[Job, int]]) -> "ChoiceBatch":
        spans = {job: job.span(rows) for job, rows in turns if isinstance(job, Choice | Probe)}
        return ChoiceBatch(self._program.prepare(list(spans.values())), spans)

    def probes(self) -> list[Probe]:
        far = min(self.context, 2048)
        shapes = [(1, 1, False), (8, 8, True), (32, 32, False), (32, 32, True), (1, far, False), (24, far, False)]
        return [self._probe(*shape) for shape in shapes]

    def probe(self) -> Probe:
        return self._probe(8, 8, dense=False)

    def _probe(self, rows: int, length: int, dense: bool) -> Probe:
        demand = Demand(min(rows, self.context), min(length, self.context), dense)
        return Probe(demand, Sequence((), self.pages, self.lane.page_rows))

    def _make_choices(self, request: GenerateRequest, emit: Emit, usage: Usage) -> list[Choice]:
        prompts = self._reader.read(request, self._program.vocabulary, self.context)
        usage.input_tokens = sum(map(len, prompts))
        sequences = (Sequence(tokens, self.pages, self.lane.page_rows) for tokens in prompts for _ in range(request.n))
        return [
            Choice(index, request, sequence, self.context, self._reader.vocabulary, emit, usage)
            for index, sequence in enumerate(sequences)
        ]
