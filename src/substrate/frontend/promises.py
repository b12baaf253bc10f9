"""Between a request's budget and the scheduler's promises: what is asked for, and how a refusal is worded."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any

from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import BudgetError, SubstrateError, UnavailableError
from substrate.core.traces import Cause, cause_of_delay
from substrate.engine.scheduler.jobs import Verdict
from substrate.frontend.call import Call

# A refusal names this much more than was needed just then, since the estimate of the device's speed moves.
_HEADROOM = 1.25
# A request may always take so long to read or to weigh, so that even a tiny budget's refusal can say what would do.
LEAST_WAIT_MS = 20


def last_moment_ms(call: Call[Any]) -> float | None:
    """When the answer, or word that there is none, must leave for the caller to have it by its deadline."""
    budget_ms = call.budget.budget_ms
    return None if budget_ms is None else call.arrived_ms + budget_ms - _way_back_ms(call, budget_ms)


def _way_back_ms(call: Call[Any], budget_ms: float) -> float:
    """An answer that its deadline may cut gets more, since all of it is then still to be sent."""
    may_be_cut = call.expected_outputs and not call.budget.streamed
    return min(min(max(budget_ms / 25, 8), 50) if may_be_cut else min(max(budget_ms / 100, 3), 20), budget_ms / 5)


@contextlib.asynccontextmanager
async def in_time(call: Call[Any], activity: str, cause: Cause | None = None) -> AsyncIterator[None]:
    """Refuses a request if what must be done before its admission takes its whole budget."""
    if (due_ms := last_moment_ms(call)) is None:
        yield
        return
    if (left_ms := max(due_ms, call.arrived_ms + LEAST_WAIT_MS) - now_ms()) <= 0:
        raise spent("waiting to be read", call.budget, cause_of_spending(call))
    try:
        async with asyncio.timeout(left_ms / 1000):
            yield
    except TimeoutError:
        raise spent(activity, call.budget, cause or cause_of_spending(call)) from None


def cause_of_spending(call: Call[Any]) -> Cause:
    """Why a budget ran out before admission. If the call had the node to itself, more nodes would not have helped."""
    now = now_ms()
    return cause_of_delay(call.alone_since_ms and now - call.alone_since_ms, now - call.arrived_ms)


def refusal(verdict: Verdict, call: Call[Any]) -> SubstrateError:
    """It names the obstacle, and a budget or a pace only where a longer one would help."""
    call.predicted_ms, call.estimate = verdict.predicted_ms, verdict.estimate
    error = _worded(verdict, call)
    error.cause = _cause_of(verdict, call.budget)
    if isinstance(error, BudgetError):
        error.estimate = verdict.estimate
    return error


def _cause_of(verdict: Verdict, budget: Budget) -> Cause:
    if verdict.estimate and verdict.estimate.is_too_slow(budget.budget_ms, budget.token_budget_ms):
        return "too_slow"
    match verdict.refusal:
        case "time" | "pace" if not verdict.is_crowded:
            return "too_slow"
        case "pages":
            return "cache"
        case "share":
            return "share"
        case "unmeasured" | "unready":
            return "not_ready"
    return "busy"


def _worded(verdict: Verdict, call: Call[Any]) -> SubstrateError:
    budget, needed_ms = call.budget, (verdict.predicted_ms or 0) * _HEADROOM
    company = "beside the work already accepted or reserved" if verdict.is_crowded else "even with nothing in its way"
    match verdict.refusal:
        case "queue":
            return UnavailableError("the queue is full; try again shortly", code="overloaded")
        case "unready":
            return spent("preparing its grammar and its choices", budget)
        case "pace" if budget.token_budget_ms:
            pace_ms = call.predicted_ms = math.ceil(10 * needed_ms) / 10
            message = f"this needs {pace_ms:g} ms for a token {company}, and has {budget.token_budget_ms:g} ms"
            return _unmeetable(message, pace_ms)
        case "pace":
            return _unmeetable(f"this cannot be made as fast as it is played {company}; no budget would help", None)
        case "time" if budget.budget_ms:
            budget_ms = call.predicted_ms = _with_way_back(call, needed_ms)
            message = f"this needs a budget of about {budget_ms} ms {company}, and has {budget.budget_ms:g} ms"
            if call.expected_outputs and not budget.streamed:
                message += f"; without max_tokens, its answer is expected to take {call.expected_outputs} tokens"
            return _unmeetable(message, budget_ms)
        case "pages" if verdict.is_crowded:
            message = "there is no room beside the requests already accepted; a lower max_tokens needs less"
        case "pages":
            message = "there is no room to promise so many choices of this length; a lower n or max_tokens needs less"
        case "share":
            message = "this tenant has had more than its share of the device, and others are waiting; try again shortly"
        case "reserved":
            message = "the device has no time left to reserve; a longer budget needs less, or try again later"
        case "unmeasured":
            message = "the upstream has not answered yet, so nothing is known of its speed; try again shortly"
        case _:
            message = "this would make requests late that are already accepted; try again shortly"
    return _unmeetable(message, verdict.predicted_ms and _with_way_back(call, needed_ms))


def not_resident(name: str, wait_ms: float, call: Call[Any]) -> BudgetError:
    budget_ms = _with_way_back(call, max(now_ms() - call.arrived_ms + wait_ms, call.budget.budget_ms or 0))
    message = f"model {name!r} is not resident; its load has begun, and alone needs a budget of about {budget_ms} ms"
    return _unmeetable(message, budget_ms, "not_ready")


def spent(activity: str, budget: Budget, cause: Cause = "busy") -> BudgetError:
    """What the rest would have needed is not known, so it names no budget."""
    return _unmeetable(f"{activity} takes more than the budget of {budget.budget_ms:g} ms", None, cause)


def missed(budget: Budget) -> BudgetError:
    return BudgetError(f"the request was accepted, but could not be answered within {budget.budget_ms:g} ms")


def _with_way_back(call: Call[Any], needed_ms: float) -> int:
    return math.ceil(needed_ms + _way_back_ms(call, needed_ms * 5 / 4))


def _unmeetable(message: str, predicted_ms: float | None, cause: Cause | None = None) -> BudgetError:
    error = BudgetError(message, status=503, code="budget_unmeetable", cause=cause)
    error.predicted_ms = predicted_ms
    return error
