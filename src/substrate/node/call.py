"""One caller's request from its first byte to its trace, whatever its protocol and however it ends."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from substrate.accounts.limits import Tab
from substrate.accounts.records import Key
from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import SCHEMA_MISMATCH, SUPERSEDED, BudgetError, LimitError, RequestError, SubstrateError
from substrate.core.requests import Request, Usage
from substrate.core.traces import MAX_NAME_LENGTH, Outcome, Trace
from substrate.node.answer import Answer
from substrate.node.card import Cards
from substrate.node.forecasts import Forecast
from substrate.node.residency.served import Served
from substrate.node.view import View, check_kind

_REFUSALS = {"budget_unmeetable", "overloaded", "model_loading", "shutting_down"}


@dataclass(slots=True)
class Call:
    id: str
    key: Key
    tab: Tab
    answer: Answer[Any]
    kind: str
    traceparent: str | None = None
    model: str | None = None
    version: str | None = None
    request: Request[Any] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)  # the caller's, which only the bridge passes on
    served: Served | None = None  # the version that it holds
    time: float = field(default_factory=time.time)
    held: tuple[int, int, int] = 0, 0, 0  # the arguments of its last `hold`
    lightened: bool = False
    forecast: Forecast | None = None  # that its answer's length is told to
    on_leaving: Callable[[], object] | None = None

    def open(self, cards: Cards, request: Request[Any], budget: Budget) -> None:
        """Notes what it asks for, and checks that its key may."""
        self.model, self.request, self.answer.budget = request.model, request, budget
        card = View(cards, self.key).find(request.model)
        self.version = card.version
        check_kind(card, request.kind)
        self.tab.open(card.name, card.base or card.name)

    def hold(self, needed: int = 0, most: int = 0, input_tokens: int | None = None) -> None:
        """Raises if its key's limits leave no room for its input and so many output tokens."""
        input_tokens = self.answer.usage.input_tokens if input_tokens is None else input_tokens
        self.held = needed, most, input_tokens
        self.tab.hold(now_ms(), Usage(input_tokens, needed), Usage(input_tokens, most))

    def close(self, node: str, raised: BaseException | None) -> tuple[Trace, Usage | None]:
        """Its trace, and what is to be metered, if anything is."""
        answer, budget = self.answer, self.answer.budget
        latency_ms = now_ms() - answer.arrived_ms
        error = answer.error or (raised if isinstance(raised, Exception) else None)
        outcome = self._outcome(error, latency_ms)
        code = getattr(error, "code", SubstrateError.code) if error else None
        billed = self._billed(outcome, code)
        self.tab.settle(answer.usage if billed or answer.has_begun else Usage())  # or hanging up would be free
        trace = Trace(
            id=self.id,
            time=self.time,
            tenant=self.key.tenant,
            model=self.model and self.model[:MAX_NAME_LENGTH],
            version=self.version,
            kind=self.kind,
            node=answer.node or node,
            budget_ms=budget.budget_ms,
            token_budget_ms=budget.token_budget_ms,
            streamed=budget.streamed,
            predicted_ms=_rounded(answer.predicted_ms),
            queue_ms=_rounded(answer.queue_ms),
            compute_ms=_rounded(answer.compute_ms),
            first_token_ms=_rounded(answer.first_token_ms),
            latency_ms=_rounded(latency_ms),
            input_tokens=answer.usage.input_tokens,
            output_tokens=(billed or answer.usage).output_tokens,
            outcome=outcome,
            error=code or (BudgetError.code if answer.was_cut else None),
            on_time=self._on_time(outcome, latency_ms),
            key=self.key.id,
            cost=self.tab.price.of(billed) if billed else None,
        )
        return trace, billed

    def _billed(self, outcome: Outcome, code: str | None) -> Usage | None:
        answer = self.answer
        # A caller can bring each of these about at will, once it has all but the end of a stream.
        if (outcome in ("cancelled", "invalid") or code == SCHEMA_MISMATCH) and answer.sent_tokens is not None:
            return replace(answer.usage, output_tokens=answer.sent_tokens)
        return answer.usage if outcome == "answered" or (answer.was_cut and answer.delivered) else None

    def _on_time(self, outcome: Outcome, latency_ms: float) -> bool | None:
        answer, budget = self.answer, self.answer.budget
        begun = budget.streamed and answer.first_token_ms is not None
        if not budget.promised or outcome == "invalid" or (outcome == "cancelled" and not begun):
            return None
        if outcome not in ("answered", "cancelled"):
            return False
        return not answer.fell_behind if budget.streamed else latency_ms <= (budget.budget_ms or 0)

    def _outcome(self, error: Exception | None, latency_ms: float) -> Outcome:
        answer, budget_ms = self.answer, self.answer.budget.budget_ms
        if getattr(error, "code", None) == SUPERSEDED:
            return "cancelled"
        if isinstance(error, RequestError):
            return "invalid"
        if isinstance(error, LimitError) or (isinstance(error, SubstrateError) and error.code in _REFUSALS):
            return "refused"
        if error and not isinstance(error, ConnectionError):
            return "missed" if isinstance(error, BudgetError) else "failed"
        if answer.was_cut:
            return "missed"
        if answer.delivered:
            return "answered"
        # The caller's clock started before ours, so one that waited out its budget hangs up a little early.
        waited_out = budget_ms and latency_ms >= budget_ms - min(max(budget_ms / 20, 10), budget_ms / 4)
        return "missed" if waited_out and not (answer.budget.streamed and answer.first_token_ms) else "cancelled"


def _rounded(ms: float | None) -> float | None:
    return ms and round(ms, 2)
