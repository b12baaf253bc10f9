"""Divides the device among shares. Each tenant has one share, and its *part* is the fraction of the device that it is
due.

A promise that has been made is kept, so fairness among promises is decided at admission, in two ways.

First, room is held. Up to each deadline, other shares' unused reservations stay unbooked. A share that uses more than
its part must also leave room for the next few requests of those that use less, since those never come evenly.

Second, a share's lead is limited. While other shares get less than they ask for, all the time that its promises take
beyond its part adds to its lead, and past a limit it is refused. So no budget, short or long, buys more of the device
than having none.

Work without a deadline needs neither rule: each step takes rows from the shares that have had least for their part.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from substrate.core.shares import SERVER_SHARE, Allotments
from substrate.engine.scheduler.agenda import HeldTime
from substrate.engine.scheduler.jobs import Queue, Verdict

_ACTIVE_MS = 10_000  # a share that has asked for nothing for this long is forgotten
_MOST_QUIET = 16  # of the shares with no claim or lead, only this many are kept, since each costs time in every step
_SHORT_MS = 1000  # after it was crowded out, a share counts as going short for this long
_USE_MS = 1000  # how long a share's use of the device is remembered
_LEAD_MS = 1000  # the lead that any share may have, so that a burst within its part is not refused
_LONGEST_BUDGET_MS = 10_000  # a share may also book its part of a request's budget ahead, up to a budget of this length
_RESERVED_BURST = 6  # room is held for this many requests of a share with a reservation, and for one of any other
_TURN_MS = 50  # a share's best-effort work may be this far ahead of the last share's, so that they can be batched
_DEBT_MS = 500  # it never counts as further ahead than this
# Weighing a request takes time for each promise. When a share with many promises is refused, its next requests are
# refused without weighing for several times as long. Otherwise its flood would take all of the engine's time.
_MANY_PROMISES = 16
_REST_MS = 0.25  # for each promise


@dataclass(frozen=True, slots=True)
class Need:
    """What one request takes, on a device that is otherwise empty."""

    cost_ms: float
    budget_ms: float
    queue: Queue
    pages: int


@dataclass(slots=True)
class _Account:
    seen_ms: float = -math.inf
    short_ms: float = -math.inf  # when it was last crowded out
    need: Need | None = None  # of its latest request that could be kept at all
    refusal: Verdict | None = None
    rest_ms: float = -math.inf  # until when that refusal stands
    use_ms: float = 0.0  # the time that its promises have had, which fades
    lead_ms: float = 0.0
    turn_ms: float = 0.0  # all the time that it has had, divided by its part


class _FairParts:
    """What each of some shares is due when all of them want more: by weight, and at least its reservation."""

    def __init__(self, allotments: Allotments, shares: Collection[str]) -> None:
        self._allotments, self._shares = allotments, shares
        self._weight = sum(map(allotments.weight, shares))
        self._reserved = sum(allotments.reserved.get(share, 0) for share in shares)

    def of(self, share: str) -> float:
        """The share's fraction of the device. It need not be one of the shares that were given."""
        weight, reserved, among = self._allotments.weight(share), self._allotments.reserved.get(share, 0), self._shares
        by_weight = weight / (self._weight + weight * (share not in among))
        return max(reserved, min(by_weight, 1 - self._reserved + reserved * (share in among)))


class Shares:
    def __init__(self, allotments: Allotments) -> None:
        self.allotments = allotments
        self._accounts: dict[str, _Account] = defaultdict(_Account)
        self._waiting: Collection[str] = ()  # the shares that have best-effort work
        self._hindmost_ms = 0.0
        self._charged_ms = -math.inf

    def has_company(self, now_ms: float, share: str) -> bool:
        """Notes that the share is active, and returns whether any other is. If none is, no rule here applies to it."""
        self._accounts[share].seen_ms = now_ms
        return any(
            each not in (share, SERVER_SHARE) for among in (self._accounts, self.allotments.reserved) for each in among
        )

    def note_need(self, share: str, need: Need) -> None:
        self._accounts[share].need = need

    def note_crowded_out(self, now_ms: float, share: str, refusal: Verdict, promises: int) -> None:
        account = self._accounts[share]
        account.short_ms, account.refusal = now_ms, refusal
        account.rest_ms = now_ms + promises * _REST_MS * (promises >= _MANY_PROMISES)

    def standing_refusal(self, now_ms: float, share: str, has_backlog: bool) -> Verdict | None:
        """The refusal to repeat without weighing, if there is one. A share with a backlog stays refused, since it would
        gain nothing from a longer one, which would slow the planning of every step."""
        account = self._accounts[share]
        if has_backlog and now_ms - account.short_ms < _SHORT_MS:
            account.short_ms = now_ms
            return account.refusal
        return account.refusal if now_ms < account.rest_ms else None

    def within_reservation(self, now_ms: float) -> set[str]:
        reserved = self.allotments.reserved
        return {x for x in reserved if x in self._accounts and self._use(now_ms, self._accounts[x]) < reserved[x]}

    def part_of(self, now_ms: float, share: str, others: Collection[str]) -> float:
        """The share's fraction of the device, beside `others` and all shares that have asked for something lately."""
        active = {x for x, each in self._accounts.items() if now_ms - each.seen_ms <= _ACTIVE_MS}
        return _FairParts(self.allotments, {*others, *active} - {SERVER_SHARE}).of(share)

    def holds(self, now_ms: float, share: str, promises: int) -> list[HeldTime]:
        """The time that a new promise must leave for other shares, if its own has this many `promises` already."""
        account, reserved = self._accounts[share], self.allotments.reserved
        cost_ms = account.need.cost_ms if account.need else math.inf
        used = self._use(now_ms, account) + promises * cost_ms / _USE_MS if promises else self._use(now_ms, account)
        if used + cost_ms / _USE_MS <= reserved.get(share, 0):
            return []
        parts = _FairParts(self.allotments, self._accounts.keys() - {SERVER_SHARE})
        modest = {
            other: each.need
            for other, each in (self._accounts.items() if promises and used > parts.of(share) else ())
            if other != share and each.need and self._use(now_ms, each) < parts.of(other)
        }
        holds = [
            HeldTime(other, part, _RESERVED_BURST * need.cost_ms, need.budget_ms)
            if (need := modest.get(other))
            else HeldTime(other, part)
            for other, part in reserved.items()
            if other != share
        ]
        # The others will not all come at once, so they share the room of the one that needs most.
        others = [
            HeldTime(other, 0, need.cost_ms, need.budget_ms) for other, need in modest.items() if other not in reserved
        ]
        return holds + sorted(others, key=lambda hold: hold.burst_ms / (hold.budget_ms or math.inf))[-1:]

    def pages_held(self, share: str, queue: Queue, promised: Mapping[str, int]) -> int:
        """The pages that a new promise must leave for other shares. Those are their unused reservations. If `promised`
        takes this share past its part, each share that is short of its own part also gets one more request's worth."""
        floors = {other: int(part * queue.pages) for other, part in self.allotments.reserved.items()}
        needs = {other: x.need.pages for other, x in self._accounts.items() if x.need and x.need.queue is queue}
        parts = _FairParts(self.allotments, needs.keys() | promised.keys())
        for other, pages in needs.items() if promised[share] > parts.of(share) * queue.pages else ():
            wanted = min(promised.get(other, 0) + pages, int(parts.of(other) * queue.pages))
            floors[other] = max(floors.get(other, 0), wanted)
        return sum(max(floor - promised.get(other, 0), 0) for other, floor in floors.items() if other != share)

    def is_ahead(self, now_ms: float, share: str, booked_ms: float = 0, budget_ms: float = 0) -> bool:
        """Whether the share has had and booked so much time, while others went short, that it must wait for them."""
        if not (rivals := self._going_short(now_ms) - {share}):
            return False
        allowed_ms = _LEAD_MS + _FairParts(self.allotments, rivals).of(share) * min(budget_ms, _LONGEST_BUDGET_MS)
        return self._accounts[share].lead_ms + booked_ms > allowed_ms

    def whose_turn(self, waiting: set[str]) -> set[str]:
        """Which of the shares with best-effort work may have rows now. A share that was idle has saved up no time."""
        self._waiting, accounts = waiting, self._accounts
        if not waiting:
            return waiting
        for share in waiting:
            accounts[share].turn_ms = max(accounts[share].turn_ms, self._hindmost_ms)
        self._hindmost_ms = min(accounts[share].turn_ms for share in waiting)
        if len(waiting) < 2:
            return waiting
        parts = _FairParts(self.allotments, waiting)
        return {x for x in waiting if (accounts[x].turn_ms - self._hindmost_ms) * parts.of(x) <= _TURN_MS}

    def charge(self, now_ms: float, spent_ms: Mapping[str, float], on_promises_ms: Mapping[str, float]) -> None:
        """Charges each share its time in the run that has just stopped. `on_promises_ms` is the part that its promises
        had."""
        passed_ms, self._charged_ms = min(now_ms - self._charged_ms, _ACTIVE_MS), now_ms
        parts = _FairParts(self.allotments, self._waiting)
        for share, ms in spent_ms.items():
            account, part = self._accounts[share], parts.of(share)
            account.seen_ms = now_ms
            account.turn_ms = min(account.turn_ms + ms / part, self._hindmost_ms + _DEBT_MS / part)
        short, fade = self._going_short(now_ms), math.exp(-passed_ms / _USE_MS)
        parts = _FairParts(self.allotments, short)
        # The shares that wanted more competed for all the time that the other shares did not use.
        contested_ms = passed_ms - sum(ms for share, ms in spent_ms.items() if share not in short)
        for share, account in list(self._accounts.items()):
            had_ms, due_ms = on_promises_ms.get(share, 0), passed_ms + on_promises_ms.get(share, 0)
            if len(short) > (share in short):
                due_ms = parts.of(share) * (contested_ms + spent_ms.get(share, 0) * (share not in short))
                due_ms = max(due_ms, self.allotments.reserved.get(share, 0) * passed_ms)
            account.use_ms, account.lead_ms = account.use_ms * fade + had_ms, max(account.lead_ms + had_ms - due_ms, 0)
        if len(self._accounts) > 1:
            self._forget(now_ms, short)

    def _forget(self, now_ms: float, short: set[str]) -> None:
        accounts, reserved = self._accounts, self.allotments.reserved
        old = [x for x, each in accounts.items() if now_ms - each.seen_ms > _ACTIVE_MS and x not in self._waiting]
        quiet = [x for x, each in accounts.items() if not (each.lead_ms or x in short or x in reserved)]
        quiet.sort(key=lambda share: accounts[share].seen_ms)
        for share in {*old, *quiet[:-_MOST_QUIET]}:
            del accounts[share]

    def _going_short(self, now_ms: float) -> set[str]:
        crowded_out = (share for share, account in self._accounts.items() if now_ms - account.short_ms < _SHORT_MS)
        return {*crowded_out, *self._waiting} - {SERVER_SHARE}

    def _use(self, now_ms: float, account: _Account) -> float:
        """What its promises have used lately, as a fraction of the device."""
        return account.use_ms * math.exp((self._charged_ms - now_ms) / _USE_MS) / _USE_MS
