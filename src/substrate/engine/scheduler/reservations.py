"""Device time that is set aside for callers who will send one request after another, such as speakers.

A reservation names a typical request, its budget, and how often it comes. It takes more of the device than its mean
use, since requests collide, and the less time they have to wait for each other the emptier the device must be.

It promises no request: each is still admitted by the agenda. But other promises must leave room for it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from substrate.engine.scheduler.agenda import HeldTime
from substrate.engine.scheduler.jobs import Job, JobState, Queue, Refusal
from substrate.engine.scheduler.shares import Shares

_MOST = 0.9  # of the device may be reserved, including the tenants' own reservations
_COLLISIONS = 0.05  # the part of requests that may find too much work ahead, if all were as slow as admission plans for
_LIKE = 1.5  # a reservation does not cover a request with more than this many times its typical rows
_HOLDER = "\0"  # the share that this time is held for; it is no tenant's, so their other work cannot use it up


@dataclass(frozen=True, slots=True)
class Reservation:
    share: str
    queue: Queue
    work_ms: float  # of one request, at a slowdown of 1
    planned_ms: float  # of one request, as admission counts it
    budget_ms: float
    every_ms: float
    rows: int  # of one request

    @property
    def use(self) -> float:
        return self.planned_ms / self.every_ms

    @property
    def load(self) -> float:
        """Its effective bandwidth, by Kingman's bound on the wait in an M/D/1 queue. One alone never collides."""
        wait_ms = max(self.budget_ms - self.planned_ms, self.planned_ms / 10)
        exponent = -math.log(_COLLISIONS) * self.planned_ms / wait_ms
        return min(self.use * math.expm1(exponent) / exponent, _MOST)


class Reservations:
    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._made: dict[Hashable, Reservation] = {}

    def add(self, now_ms: float, holder: Hashable, new: Reservation) -> Refusal | None:
        """A share's first reservation may exceed its part, or small parts would shut everybody out."""
        loads, reserved = defaultdict[str, float](float), self._shares.allotments.reserved
        for each in (*self._made.values(), new):
            loads[each.share] += each.load
        own, is_first = loads.pop(new.share), all(each.share != new.share for each in self._made.values())
        others = sum(max(loads[x], reserved.get(x, 0)) for x in {*loads, *reserved} - {new.share})
        if own > reserved.get(new.share, 0):
            if (own if self._made else min(new.use, _MOST)) + others > _MOST + 1e-9:
                return "reserved"
            if not is_first and own > self._shares.part_of(now_ms, new.share, loads):
                return "share"
        self._made[holder] = new
        return None

    def remove(self, holder: Hashable) -> None:
        self._made.pop(holder, None)

    def holds(self, now_ms: float, newcomer: JobState[Job], promised: Sequence[JobState[Job]]) -> list[HeldTime]:
        """The time that a new promise must leave for reservations. It need leave none if its own share has a
        reservation for it, and each reservation covers one promise at a time.

        Against other shares, a share's reservations hold no more than its part, however many it made while it was
        alone.
        """
        share, queue, made, shares = newcomer.share, newcomer.queue, self._made.values(), self._shares
        if not made:
            return []
        own = (x for x in made if x.share == share and x.queue is queue and newcomer.demand.all_rows <= _LIKE * x.rows)
        if len([*own]) > sum(x.share == share and x.queue is queue for x in promised):
            return []
        is_sheltered, reserved = share in shares.within_reservation(now_ms), shares.allotments.reserved
        if not (heeded := [each for each in made if each.share == share or not is_sheltered]):
            return []
        uses = defaultdict[str, float](float)
        for each in heeded:
            uses[each.share] += each.use
        part = uses.pop(share, 0.0)
        for other, use in uses.items():  # its tenant's own reservation is held already
            part += max(min(use, shares.part_of(now_ms, other, {share, *uses})) - reserved.get(other, 0), 0)
        room = _MOST - sum(each for other, each in reserved.items() if other != share)
        urgent = max(heeded, key=lambda each: each.work_ms / each.budget_ms)
        return [HeldTime(_HOLDER, max(min(part, room), 0), urgent.work_ms, urgent.budget_ms)]
