"""A key's limits on requests, tokens and spending. A request holds what it may use, and is settled when it ends."""

from collections.abc import Callable
from dataclasses import dataclass

from substrate.accounts.records import Key, Price
from substrate.core.errors import LimitError
from substrate.core.requests import Usage


@dataclass(slots=True)
class _Bucket:
    """It holds a minute's worth, and leaks evenly."""

    level: float = 0.0
    at_ms: float = 0.0

    def wait_s(self, now_ms: float, more: int, per_minute: int) -> float:
        self.level, self.at_ms = max(self.level - (now_ms - self.at_ms) * per_minute / 60_000, 0), now_ms
        return max(self.level + more - per_minute, 0) * 60 / per_minute


@dataclass(frozen=True, slots=True)
class Held:
    """What one request counts for against its key's limits."""

    tokens: int = 0
    cost: int = 0  # the most that it may yet cost


class Allowance:
    """What one key has used lately. `tell` hears of the requests and tokens that it takes of its rates."""

    def __init__(
        self, spent: Callable[[Key], int] = lambda _: 0, tell: Callable[[str, int, int], None] = lambda *_: None
    ) -> None:
        self.held = 0  # the most that its running requests may cost
        self._requests, self._tokens, self._spent, self._tell = _Bucket(), _Bucket(), spent, tell

    def add(self, now_ms: float, key: Key, requests: int, tokens: int) -> tuple[float, float]:
        """What another node has let it use. Returns the requests and tokens that now count against it."""
        for bucket, more, limit in (
            (self._requests, requests, key.requests_per_minute),
            (self._tokens, tokens, key.tokens_per_minute),
        ):
            if limit:
                bucket.wait_s(now_ms, 0, limit)
                bucket.level = max(bucket.level + more, 0)
        return self._requests.level, self._tokens.level

    def set(self, now_ms: float, requests: float, tokens: float) -> None:
        """What counts against it in the whole Grid."""
        self._requests, self._tokens = _Bucket(max(requests, 0), now_ms), _Bucket(max(tokens, 0), now_ms)

    def count_request(self, now_ms: float, key: Key) -> float:
        """If its rate has no room for it, returns the seconds until it has."""
        if not key.requests_per_minute:
            return 0.0
        if not (wait_s := self._requests.wait_s(now_ms, 1, key.requests_per_minute)):
            self._requests.level += 1
            self._tell(key.id, 1, 0)
        return wait_s

    def check(self, key: Key, wait_s: float) -> None:
        """Before any work is done on a request. `wait_s` is from `count_request`."""
        if key.spend_cap is not None and (spent := self._spent(key)) >= key.spend_cap:
            raise _over_cap(key, spent, "")
        if wait_s:
            raise _wait(f"this key may make {key.requests_per_minute} requests a minute", wait_s)

    def check_room(self, now_ms: float, key: Key) -> None:
        """For work that takes nothing of its rates, but may not go on once they are used up."""
        for bucket, limit in (self._requests, key.requests_per_minute), (self._tokens, key.tokens_per_minute):
            if limit and (wait_s := bucket.wait_s(now_ms, 1, limit)):
                raise _wait("this key has used up its rate", wait_s)

    def hold(self, now_ms: float, key: Key, price: Price, needed: Usage, most: Usage) -> Held:
        """An answer without `max_tokens` is admitted on what it needs, but holds the most that it may cost."""
        tokens = needed.input_tokens + needed.output_tokens
        if key.spend_cap is not None:
            if (spent := self._spent(key)) + price.of(needed) > key.spend_cap:
                raise _over_cap(key, spent, f", and this request may cost {price.of(needed)}")
            if spent + self.held + price.of(needed) > key.spend_cap:
                raise _wait("this key's running requests may reach its spending cap; a lower max_tokens holds less", 1)
        if limit := key.tokens_per_minute:
            if tokens > limit:
                raise LimitError(f"this key may use {limit} tokens a minute, and this request alone needs {tokens}")
            if wait_s := self._tokens.wait_s(now_ms, tokens, limit):
                raise _wait(f"this key may use {limit} tokens a minute", wait_s)
        return self._change(key, Held(), Held(tokens, price.of(most)))

    def settle(self, key: Key, held: Held, computed: Usage) -> Held:
        return self._change(key, held, Held(computed.input_tokens + computed.output_tokens))

    def _change(self, key: Key, before: Held, after: Held) -> Held:
        if key.tokens_per_minute:
            self._tokens.level = max(self._tokens.level + after.tokens - before.tokens, 0)
            self._tell(key.id, 0, after.tokens - before.tokens)
        self.held += after.cost - before.cost
        return after


def _over_cap(key: Key, spent: int, more: str) -> LimitError:
    when = {"total": "", "month": " this month", "day": " today"}[key.spend_period]
    return LimitError(
        f"this key has spent {spent} of its cap of {key.spend_cap}{when}{more}", code="insufficient_quota"
    )


def _wait(rule: str, wait_s: float) -> LimitError:
    error = LimitError(f"{rule}; try again in {max(wait_s, 0.1):.1f} s")
    error.retry_after_s = wait_s
    return error
