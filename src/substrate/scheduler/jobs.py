"""All that the scheduler knows of the work: rows to compute, and pages to hold."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Lane:
    """One program. Only jobs of the same lane can share a step."""

    max_rows: int
    max_outputs: int
    page_rows: int
    pages: int

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_rows)


@dataclass(frozen=True, slots=True)
class Demand:
    """What a job can do now. Its last row gives an output, after which it may demand more."""

    rows: int
    length: int  # of its sequence once these rows are done, which is what its pages must hold
    dense: bool = False  # every row gives an output
