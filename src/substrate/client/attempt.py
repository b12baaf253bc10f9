"""One call of the SDK: its id, its deadline, and what becomes of it when no answer comes."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import httpx

from substrate.client import wire
from substrate.client.calls import Metadata, PreparedRequest, metadata_header
from substrate.core.budget import Budget
from substrate.core.errors import BudgetError, RequestError, SubstrateError
from substrate.core.traces import MAX_NAME_LENGTH, Fallback, FallbackReason

R = TypeVar("R")
T = TypeVar("T")

_EARLY_S = 0.001  # timers wake late
_QUICK_BYTES = 100_000  # a body that takes no time worth counting to make


class Attempt(Generic[R, T]):
    def __init__(
        self,
        make_call: Callable[[], PreparedRequest[R]],
        budget: Budget,
        fallback: Callable[[], T] | None,
        metadata: Metadata | None,
    ) -> None:
        if fallback is not None and not callable(fallback):
            raise TypeError("fallback must be a function of no arguments")
        self._time, self._started = time.time(), time.monotonic()  # reading a file spends the budget too
        self.call, self.budget = make_call(), budget
        self.url: str | None = None  # the address last tried
        self.response: httpx.Response | None = None
        self._model, self._fallback = str(self.call.model)[:MAX_NAME_LENGTH], fallback
        self.id = f"req_{secrets.token_hex(16)}"
        self.headers = {"x-request-id": self.id} | metadata_header(metadata)

    @property
    def left_s(self) -> float | None:
        if self.budget.budget_ms is None:
            return None
        return max(self._started + self.budget.budget_ms / 1000 - _EARLY_S - time.monotonic(), 0)

    def headers_for(self, url: str) -> dict[str, str]:
        """The server gets only the time that is left, once media, or an earlier address, have taken their part."""
        budget_ms = self.budget.budget_ms
        if self.left_s is not None and (self.url or len(self.call.body) > _QUICK_BYTES):
            budget_ms = max(self.left_s * 1000, 0.001)
        self.url = url
        budgets = {"Substrate-Budget-Ms": budget_ms, "Substrate-Token-Budget-Ms": self.budget.token_budget_ms}
        headers = self.headers | {"Content-Type": self.call.content_type}
        return headers | {name: str(float(ms)) for name, ms in budgets.items() if ms}

    def result(self, response: httpx.Response) -> R:
        with wire.expecting_substrate():
            return self.call.read(response.json())

    def late(self) -> BudgetError:
        return BudgetError(f"no answer came in {self.budget.budget_ms} ms")

    def give_up(self, cause: SubstrateError | TimeoutError, report: Callable[[Fallback, str | None], None]) -> T:
        """The fallback's value; or, with none or for a mistake of the caller's, an error."""
        error = cause if isinstance(cause, SubstrateError) else self.late()
        if isinstance(error, RequestError):
            raise error
        if self._fallback is None:
            if self.budget.budget_ms and not isinstance(error, BudgetError):
                raise BudgetError(error.message, status=error.status, code=error.code) from error
            raise error
        budget_ms, reason = self.budget.budget_ms and float(self.budget.budget_ms), _reason(error)
        report(
            Fallback(self.id, self._time, self._model, budget_ms, reason),
            None if reason == "unreachable" else self.url,
        )
        return self._fallback()


def as_pieces(value: object) -> Iterator[Any]:
    """What a stream's fallback returned: a text or a sound, or the pieces of one."""
    is_whole = isinstance(value, str | bytes | bytearray | memoryview | dict)
    return iter(value) if isinstance(value, Iterable) and not is_whole else iter([value])


def _reason(error: SubstrateError) -> FallbackReason:
    if error.code in ("budget_exceeded", "unreachable"):
        return "late" if error.code == "budget_exceeded" else "unreachable"
    return "refused" if error.status in (409, 429, 503) else "failed"
