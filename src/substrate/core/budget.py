"""How long a caller can wait."""

from dataclasses import dataclass
from numbers import Real

from substrate.core.errors import RequestError

MAX_BUDGET_MS = 24 * 3600 * 1000
OUTCOME_HEADER = "Substrate-Outcome"  # says "missed" on an answer that its deadline cut


@dataclass(frozen=True, slots=True)
class Budget:
    budget_ms: float | None = None  # from arrival to the whole answer; for a stream, to its first token
    token_budget_ms: float | None = None  # a stream's pace: token n is due n times this after the first is due
    streamed: bool = False

    def __post_init__(self) -> None:
        for name, value in (("budget_ms", self.budget_ms), ("token_budget_ms", self.token_budget_ms)):
            if value is None:
                continue
            if not (isinstance(value, (float, Real)) and not isinstance(value, bool) and 0 < value <= MAX_BUDGET_MS):
                raise RequestError(
                    f"{name} must be a number of milliseconds above 0, and at most a day",
                    param=name,
                    fault="it is out of range",
                )
        if self.token_budget_ms and not self.streamed:
            raise RequestError("token_budget_ms is the pace of a stream; set `stream`", param="token_budget_ms")

    @property
    def promised(self) -> bool:
        return bool(self.budget_ms or self.token_budget_ms)
