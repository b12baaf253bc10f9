"""The scheduler of an upstream. An upstream cannot be paused or told what is urgent, so this decides only what to send.

A request with a promise is sent if, at the load that it makes, both it and every promise that is on time now are
predicted to be on time. A request without one waits until it would break no promise.

The upstream's capacity is unknown, so a reservation cannot be a fraction of it. Instead, other shares must keep the
load so low that the reserving share's latest request would be on time if it came again.
"""

import dataclasses
from collections import Counter
from dataclasses import dataclass

from substrate.core.shares import SERVER_SHARE, Allotments, has_room
from substrate.engine.scheduler.jobs import Promise, Verdict
from substrate.engine.scheduler.latency import Latency, Speed
from substrate.engine.scheduler.scheduler import MAX_BEST_EFFORT

_REMEMBERED_MS = 10_000  # for so long, room is left for a reserving share's next request
_BURST = 2  # room is left for this many such requests at once


@dataclass(eq=False, slots=True)
class Flight:
    """One request. Its choices are taken to advance together."""

    choices: int
    prompt_tokens: int
    promise: Promise | None = None
    share: str = SERVER_SHARE
    outputs: float = 0  # of each choice, so far
    sent_ms: float = 0.0
    first_ms: float | None = None
    peak_load: int = 0  # the highest load before its first token
    area_at_first: float = 0.0  # `Remote._area` at its first token
    teaches: bool = True  # whether the upstream's speed is learned from it


class Remote:
    def __init__(self, allotments: Allotments) -> None:
        self.latency, self._allotments = Latency(), allotments
        self._latest: dict[str, Flight] = {}  # each reserving share's latest promised request, as it arrived
        self._flying: dict[Flight, None] = {}
        self._waiting: dict[Flight, None] = {}
        self._load = 0
        self._area = self._area_ms = 0.0  # the load summed over time, and up to when

    @property
    def idle(self) -> bool:
        return not self._flying

    def admit(self, now_ms: float, flight: Flight) -> Verdict:
        """If a request with a promise is accepted, the caller sends it at once. Any other waits until `take_sendable`
        returns it."""
        if not (promise := flight.promise):
            shares = [each.share for each in (*self._waiting, *self._flying)]
            if not has_room(shares.count(flight.share), len(shares), 1, MAX_BEST_EFFORT):
                return Verdict("queue")
            self._waiting[flight] = None
            return Verdict()
        if not self.latency.known:
            return Verdict("unmeasured")
        # A place is kept for best-effort work that waits, or a steady flow of promises would starve it.
        kept = bool(self._waiting) and all(each.promise for each in self._flying)
        flight.sent_ms, load = now_ms, self._load + flight.choices + kept
        speed = self.latency.speed(now_ms, load)
        if flight.share in self._allotments.reserved and _on_time(flight, now_ms, self.latency.speed(now_ms, 1)):
            self._latest[flight.share] = dataclasses.replace(flight)
        predicted_ms = _done_ms(flight, now_ms, speed) - promise.arrived_ms
        if promise.pace_ms and speed.pace_ms > promise.pace_ms:
            return Verdict("pace", speed.pace_ms, not self.idle)
        if not _on_time(flight, now_ms, speed):
            return Verdict("time", predicted_ms, not self.idle)
        if self._would_break(now_ms, speed):
            return Verdict("harm", predicted_ms, is_crowded=True)
        if self._would_crowd_out(now_ms, flight):
            return Verdict("share", predicted_ms)
        self._send(now_ms, flight)
        return Verdict(None, predicted_ms)

    def take_sendable(self, now_ms: float) -> list[Flight]:
        """Returns the waiting requests to send now. Each is the oldest of the share that has least in flight for its
        weight."""
        sendable, flying = [], Counter(each.share for each in self._flying) if self._waiting else Counter()
        while self._waiting:
            flight = min(self._waiting, key=lambda each: flying[each.share] / self._allotments.weight(each.share))
            speed = self.latency.speed(now_ms, self._load + flight.choices)
            if self._would_break(now_ms, speed) or self._would_crowd_out(now_ms, flight):
                break
            flying[flight.share] += 1
            del self._waiting[flight]
            self._send(now_ms, flight)
            sendable.append(flight)
        return sendable

    def note_outputs(self, now_ms: float, flight: Flight, outputs: float) -> None:
        flight.outputs = outputs
        if flight.first_ms is None:
            flight.first_ms, flight.area_at_first = now_ms, self._area_until(now_ms)
            if flight.teaches:
                self.latency.learn_first(now_ms, flight.peak_load, flight.prompt_tokens, now_ms - flight.sent_ms)

    def end(self, now_ms: float, flight: Flight) -> None:
        """A request that was given up is learned from too, or a load at which nothing finishes would always be
        accepted."""
        self._waiting.pop(flight, None)
        if self._flying.pop(flight, True):
            return
        area, self._load = self._area_until(now_ms), self._load - flight.choices
        if not flight.teaches:
            return
        if flight.first_ms is None:
            expected_ms = self.latency.speed(now_ms, flight.peak_load).first_ms(flight.prompt_tokens)
            if self.latency.known and (waited_ms := now_ms - flight.sent_ms) > expected_ms:
                self.latency.learn_first(now_ms, flight.peak_load, flight.prompt_tokens, 2 * waited_ms)
        elif flight.outputs >= 2 and (spent_ms := now_ms - flight.first_ms) > 0:
            self.latency.learn_pace(now_ms, (area - flight.area_at_first) / spent_ms, spent_ms / (flight.outputs - 1))

    def _send(self, now_ms: float, flight: Flight) -> None:
        self._area_until(now_ms)
        flight.sent_ms, self._flying[flight], self._load = now_ms, None, self._load + flight.choices
        for each in self._flying:
            each.peak_load = max(each.peak_load, self._load) if each.first_ms is None else each.peak_load

    def _would_break(self, now_ms: float, then: Speed) -> bool:
        promised, now = [each for each in self._flying if each.promise], self.latency.speed(now_ms, self._load)
        return any(_on_time(each, now_ms, now) and not _on_time(each, now_ms, then) for each in promised)

    def _would_crowd_out(self, now_ms: float, flight: Flight) -> bool:
        """Whether sending it would leave a reserving share no room. Every share may have one request in flight."""
        self._latest = {share: x for share, x in self._latest.items() if now_ms - x.sent_ms < _REMEMBERED_MS}
        others = [latest for share, latest in self._latest.items() if share != flight.share]
        if not others or all(each.share != flight.share for each in self._flying):
            return False
        load = self._load + flight.choices
        return not all(_on_time(x, x.sent_ms, self.latency.speed(now_ms, load + _BURST * x.choices)) for x in others)

    def _area_until(self, now_ms: float) -> float:
        self._area, self._area_ms = self._area + self._load * (now_ms - self._area_ms), now_ms
        return self._area


def _done_ms(flight: Flight, now_ms: float, speed: Speed) -> float:
    """When it will have given the outputs that were promised."""
    assert flight.promise
    start_ms = now_ms if flight.outputs else max(flight.sent_ms + speed.first_ms(flight.prompt_tokens), now_ms)
    return start_ms + (flight.promise.outputs - max(flight.outputs, 1)) * speed.pace_ms


def _on_time(flight: Flight, now_ms: float, speed: Speed) -> bool:
    promise = flight.promise
    assert promise
    if promise.pace_ms and speed.pace_ms > promise.pace_ms:
        return False
    return not promise.due_ms or flight.outputs >= promise.outputs or _done_ms(flight, now_ms, speed) <= promise.due_ms
