"""A key's limits on requests, tokens and spending. A request holds what it may use, and is settled when it ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from substrate.accounts.records import Key, Price
from substrate.core.errors import LimitError
from substrate.core.requests import Usage

_FREE = Price()


@dataclass(slots=True)
class _Bucket:
    """It holds a minute's worth, and leaks evenly."""

    level: float = 0.0
    at_ms: float = 0.0

    def wait_s(self, now_ms: float, more: int, per_minute: int) -> float:
        self.level, self.at_ms = max(self.level - (now_ms - self.at_ms) * per_minute / 60_000, 0), now_ms
        return max(self.level + more - per_minute, 0) * 60 / per_minute


@dataclass(slots=True)
class Allowance:
    """What one key has used lately."""

    requests: _Bucket = field(default_factory=_Bucket)
    tokens: _Bucket = field(default_factory=_Bucket)
    held: int = 0  # the most that its running requests may cost

    def add(self, now_ms: float, key: Key, requests: int, tokens: int) -> None:
        """What another node has let it use."""
        for bucket, more, limit in (
            (self.requests, requests, key.requests_per_minute),
            (self.tokens, tokens, key.tokens_per_minute),
        ):
            if limit:
                bucket.wait_s(now_ms, 0, limit)
                bucket.level = max(bucket.level + more, 0)


class Tab:
    """One request's. It counts as a request from the start, so an invalid one does too."""

    def __init__(
        self,
        now_ms: float,
        key: Key,
        allowance: Allowance,
        spent: Callable[[Key], int],
        prices: Mapping[str, Price],
        tell: Callable[[str, int, int], None] | None = None,
    ) -> None:
        self.price = _FREE
        self._key, self._allowance, self._spent, self._prices, self._wait_s = key, allowance, spent, prices, 0.0
        self._tokens, self._cost, self._tell = 0, 0, tell
        if key.requests_per_minute:
            self._wait_s = allowance.requests.wait_s(now_ms, 1, key.requests_per_minute)
            allowance.requests.level += not self._wait_s
            if tell and not self._wait_s:
                tell(key.id, 1, 0)

    def open(self, *models: str) -> None:
        """Before any work is done on it. It is charged at the price that the first of `models` to have one has now."""
        self.price = next((self._prices[name] for name in models if name in self._prices), _FREE)
        if self._key.spend_cap is not None and (spent := self._spent(self._key)) >= self._key.spend_cap:
            raise self._over_cap(spent, "")
        if self._wait_s:
            raise _wait(f"this key may make {self._key.requests_per_minute} requests a minute", self._wait_s)

    def hold(self, now_ms: float, needed: Usage, most: Usage) -> None:
        """An answer without `max_tokens` is admitted on what it needs, but holds the most that it may cost."""
        self.settle(Usage())
        key, allowance, tokens = self._key, self._allowance, needed.input_tokens + needed.output_tokens
        price, spent = self.price, 0 if key.spend_cap is None else self._spent(key)
        if key.spend_cap is not None and spent + price.of(needed) > key.spend_cap:
            raise self._over_cap(spent, f", and this request may cost {price.of(needed)}")
        if key.spend_cap is not None and spent + allowance.held + price.of(needed) > key.spend_cap:
            raise _wait("this key's running requests may reach its spending cap; a lower max_tokens holds less", 1)
        if limit := key.tokens_per_minute:
            if tokens > limit:
                raise LimitError(f"this key may use {limit} tokens a minute, and this request alone needs {tokens}")
            if wait_s := allowance.tokens.wait_s(now_ms, tokens, limit):
                raise _wait(f"this key may use {limit} tokens a minute", wait_s)
        self._change(tokens, price.of(most))

    def settle(self, computed: Usage) -> None:
        self._change(computed.input_tokens + computed.output_tokens, 0)

    def _change(self, tokens: int, cost: int) -> None:
        if self._key.tokens_per_minute:
            bucket = self._allowance.tokens
            bucket.level = max(bucket.level + tokens - self._tokens, 0)
            if self._tell:
                self._tell(self._key.id, 0, tokens - self._tokens)
        self._allowance.held += cost - self._cost
        self._tokens, self._cost = tokens, cost

    def _over_cap(self, spent: int, more: str) -> LimitError:
        when = {"total": "", "month": " this month", "day": " today"}[self._key.spend_period]
        message = f"this key has spent {spent} of its cap of {self._key.spend_cap}{when}{more}"
        return LimitError(message, code="insufficient_quota")


def _wait(rule: str, wait_s: float) -> LimitError:
    error = LimitError(f"{rule}; try again in {max(wait_s, 0.1):.1f} s")
    error.retry_after_s = wait_s
    return error
