"""How a call has ended: its outcome and the cause of that, and what is billed."""

import re
from dataclasses import replace
from typing import Any

from substrate.core.clock import now_ms
from substrate.core.errors import (
    SCHEMA_MISMATCH,
    SUPERSEDED,
    UNKNOWN_FIELD,
    BudgetError,
    LimitError,
    RequestError,
    SubstrateError,
)
from substrate.core.requests import Usage
from substrate.core.traces import MAX_NAME_LENGTH, Cause, Outcome, Trace, cause_of_delay
from substrate.frontend.call import Call

# By an error's code, where the error itself says no more.
_REFUSALS: dict[str, Cause] = {
    "budget_unmeetable": "busy",
    "overloaded": "busy",
    "model_loading": "not_ready",
    "shutting_down": "not_ready",
}
_PARAMETER = re.compile(r"[\w-]{1,40}(?=[.\[]|\Z)", re.ASCII)
_FAULTS = {
    "context_length_exceeded": "it is longer than the model takes",
    "invalid_audio": "it is no recording that can be read, or is too long",
    "invalid_image": "it is no image that can be read, or is too large",
    "invalid_image_url": "the image could not be fetched from that address",
    "invalid_schema": "the schema or pattern cannot be enforced",
    "invalid_tensor": "a tensor's name, type or shape is not the model's",
    "model_not_allowed": "the key may not use this model",
    "model_not_found": "there is no such model",
    "region_not_allowed": "the tenant may not use this region",
    "request_timeout": "the body did not arrive in time",
    "request_too_large": "it is past a limit of size",
    "unsupported_parameter": "it is not supported",
    "wrong_kind_of_model": "the model is of another kind",
}


def trace_of(call: Call[Any], own_node: str, raised: BaseException | None) -> tuple[Trace, Usage | None]:
    """And what is to be metered, if anything is."""
    budget, latency_ms = call.budget, now_ms() - call.arrived_ms
    other = raised if isinstance(raised, Exception) else None
    error = raised if isinstance(raised, SubstrateError) else call.error or other  # the one that its caller was told
    outcome = _outcome(call, error, latency_ms)
    code = getattr(error, "code", SubstrateError.code) if error else None
    billed, on_time = _billed(call, outcome, code), _on_time(call, outcome, latency_ms)
    estimate = call.estimate or getattr(error, "estimate", None)
    param, fault = _mistake(error) if isinstance(error, RequestError) and outcome == "invalid" else (None, None)
    trace = Trace(
        id=call.id,
        time=call.time,
        tenant=call.key.tenant,
        model=call.model and call.model[:MAX_NAME_LENGTH],
        version=call.version,
        kind=call.kind,
        node=call.node or own_node,
        budget_ms=budget.budget_ms,
        token_budget_ms=budget.token_budget_ms,
        streamed=budget.streamed,
        predicted_ms=_rounded(call.predicted_ms),
        queue_ms=_rounded(call.queue_ms),
        compute_ms=_rounded(call.compute_ms),
        first_token_ms=_rounded(call.first_token_ms),
        latency_ms=_rounded(latency_ms),
        input_tokens=(billed or call.usage).input_tokens,
        output_tokens=(billed or call.usage).output_tokens,
        outcome=outcome,
        error=code or (BudgetError.code if call.was_cut else None),
        on_time=on_time,
        key=call.key.id,
        cost=call.price.of(billed) if billed else None,
        cause=_cause(call, error, outcome, latency_ms) if on_time is False or outcome == "refused" else None,
        param=param,
        fault=fault,
        address=str(call.peer.address) if fault and call.peer.address else None,
        busy_ms=_rounded(call.busy_ms),
        step_ms=estimate and round(estimate.step_ms, 3),
        input_ms=estimate and round(estimate.input_ms, 3),
        output_ms=estimate and round(estimate.output_ms, 4),
        booked_outputs=estimate and estimate.booked_outputs,
        cache_part=estimate and round(estimate.cache_part, 6),
    )
    return trace, billed


def _cause(call: Call[Any], error: Exception | None, outcome: Outcome, latency_ms: float) -> Cause | None:
    if outcome == "refused" and isinstance(error, SubstrateError):
        return error.cause or _REFUSALS[error.code]
    is_relayed = call.has_begun and not call.estimate  # all that it did not wait here was its upstream's time
    own_ms = latency_ms - call.queue_ms if is_relayed else call.busy_ms
    return None if outcome == "failed" else cause_of_delay(own_ms, latency_ms)


def _mistake(error: RequestError) -> tuple[str | None, str]:
    """The parameter and its fault. A name within a parameter, such as a camera's, may be the caller's own, and an
    upstream may give any text for one."""
    named = _PARAMETER.match(error.param or "") if error.fault != UNKNOWN_FIELD else None
    param = named[0] if named else None
    return param, error.fault or _FAULTS.get(error.code, "its value is not allowed" if param else "it is malformed")


def _outcome(call: Call[Any], error: Exception | None, latency_ms: float) -> Outcome:
    if getattr(error, "code", None) == SUPERSEDED:
        return "cancelled"
    if isinstance(error, RequestError):
        return "invalid"
    if isinstance(error, LimitError) or (isinstance(error, SubstrateError) and error.code in _REFUSALS):
        return "refused"
    if error and not isinstance(error, ConnectionError):
        return "missed" if isinstance(error, BudgetError) else "failed"
    if call.was_cut:
        return "missed"
    if call.delivered:
        return "answered"
    # The caller's clock started before ours, so one that waited out its budget hangs up a little early.
    budget_ms = call.budget.budget_ms
    waited_out = budget_ms and latency_ms >= budget_ms - min(max(budget_ms / 20, 10), budget_ms / 4)
    return "missed" if waited_out and not (call.budget.streamed and call.first_token_ms) else "cancelled"


def _billed(call: Call[Any], outcome: Outcome, code: str | None) -> Usage | None:
    if call.partial_usage and outcome not in ("answered", "failed"):  # or a hopeless budget would make those words free
        return call.partial_usage
    # A caller can bring each of these about at will, once it has all but the end of a stream.
    if (outcome in ("cancelled", "invalid") or code == SCHEMA_MISMATCH) and call.sent_tokens is not None:
        return replace(call.usage, output_tokens=call.sent_tokens)
    return call.usage if outcome == "answered" or (call.was_cut and call.delivered) else None


def _on_time(call: Call[Any], outcome: Outcome, latency_ms: float) -> bool | None:
    budget = call.budget
    begun = budget.streamed and call.first_token_ms is not None
    if not budget.promised or outcome == "invalid" or (outcome == "cancelled" and not begun):
        return None
    if outcome not in ("answered", "cancelled"):
        return False
    return not call.fell_behind if budget.streamed else latency_ms <= (budget.budget_ms or 0)


def _rounded(ms: float | None) -> float | None:
    return ms and round(ms, 2)
