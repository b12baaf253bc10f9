"""The record of one request. It holds times and counts, and never content."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["answered", "refused", "missed", "cancelled", "invalid", "failed", "unreachable"]
FallbackReason = Literal["refused", "late", "unreachable", "failed"]
Cause = Literal["too_slow", "busy", "share", "cache", "limit", "not_ready"]

MAX_NAME_LENGTH = 200  # of an id or a model's name, which callers choose
_LEAST_MARGIN = 1.43  # of the device's speed, best effort's share and the way back, as admission keeps them at least
_MOSTLY = 0.75


@dataclass(frozen=True, slots=True)
class Estimate:
    """A request's work, at the device's speed when it was weighed. It is all that a replay needs of the request."""

    step_ms: float  # of any step of its model, which the requests in it share
    input_ms: float  # that it adds to steps, up to its first output
    output_ms: float  # and for each later one
    booked_outputs: int  # that its budget must cover
    cache_part: float  # of the KV cache, that it may need

    def is_too_slow(self, budget_ms: float | None, pace_ms: float | None) -> bool:
        """Whether an idle device would refuse it too."""
        each_ms = self.step_ms + self.output_ms
        alone_ms = self.step_ms + self.input_ms + (self.booked_outputs - 1) * each_ms
        return any(has and needs * _LEAST_MARGIN > has for needs, has in ((alone_ms, budget_ms), (each_ms, pace_ms)))


@dataclass(frozen=True, slots=True, kw_only=True)
class Trace:
    id: str
    time: float  # of arrival, in seconds since 1970
    tenant: str
    model: str | None = None
    version: str | None = None
    kind: str | None = None
    node: str | None = None
    budget_ms: float | None = None
    token_budget_ms: float | None = None
    streamed: bool = False
    predicted_ms: float | None = None
    queue_ms: float | None = None
    compute_ms: float | None = None
    first_token_ms: float | None = None
    latency_ms: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    outcome: Outcome
    error: str | None = None  # its code
    on_time: bool | None = None  # None if nothing was asked for
    fell_back: bool = False
    fallback_reason: str | None = None
    key: str | None = None  # its id
    cost: int | None = None  # None if it was not metered
    cause: Cause | None = None  # of a refusal, a miss or a late answer
    param: str | None = None  # of an invalid request, as are the next two
    fault: str | None = None
    address: str | None = None
    busy_ms: float | None = None  # its own part of the steps that it was in
    step_ms: float | None = None  # the rest are its Estimate
    input_ms: float | None = None
    output_ms: float | None = None
    booked_outputs: int | None = None
    cache_part: float | None = None


def cause_of_delay(busy_ms: float | None, latency_ms: float | None) -> Cause:
    """Of a request that was accepted. If it had the device to itself, another device would not have helped."""
    return "too_slow" if busy_ms and latency_ms and busy_ms >= _MOSTLY * latency_ms else "busy"


@dataclass(frozen=True, slots=True)
class Fallback:
    """A caller's word that it did without the answer to its request `id`."""

    id: str
    time: float
    model: str | None
    budget_ms: float | None
    reason: str
