"""A job of any shape that only measures what a step costs. It reads pages as they are, and publishes none."""

from collections.abc import Sequence as Items

from substrate.backends.contract import Draw, Pick, Span
from substrate.core.generation import Sampling
from substrate.scheduler.jobs import Demand
from substrate.tasks.generate.sequence import Sequence


class Probe:
    outputs = 1, 1

    def __init__(self, demand: Demand, sequence: Sequence) -> None:
        self._demand: Demand | None = demand
        self._sequence = sequence

    def demand(self) -> Demand | None:
        return self._demand

    def use_cache(self) -> None:
        """There is nothing for it there."""

    def cut_short(self) -> bool:
        return False

    def release(self) -> None:
        self._sequence.release()

    def span(self, rows: int) -> Span:
        assert self._demand
        self._sequence.make_room(self._demand.length)
        draws = [Draw(row, Sampling(), 0.5) for row in range(0 if self._demand.dense else rows - 1, rows)]
        return Span([0] * rows, self._demand.length - rows, self._sequence.pages, draws)

    def commit(self, span: Span, picks: Items[Pick]) -> None:
        self._demand = None
