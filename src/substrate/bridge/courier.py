"""Takes one route's results from the outbox to its destination, for as long as that takes."""

import asyncio
import contextlib
import time

from substrate.bridge.broker import Broker
from substrate.bridge.destination import Blame, DeliveryError, Destination
from substrate.bridge.outbox import Delivery, Outbox
from substrate.bridge.routes import Route
from substrate.bridge.webhook import Webhook
from substrate.core.backlogs import Backlog
from substrate.core.errors import UnavailableError
from substrate.core.faults import log, log_fault, without_frames

_AT_ONCE = 8
_FIRST_PAUSE_S, _MAX_RETRY_AFTER_S = 0.25, 300.0
_MAX_PAUSE_S: dict[Blame, float] = {"connection": 10.0, "unclear": 1.0, "result": 0.05}
_FULL_S = 60.0  # for so long after a result was dropped, the outbox is shown as full, and the log does not repeat it


class Courier:
    def __init__(self, route: Route, outbox: Outbox) -> None:
        self.route, self._outbox, self._has_news = route, outbox, asyncio.Event()
        self.held = 0  # results that wait in memory for room on the disk
        self._error: str | None = None
        self._failures = self._unstored = 0
        self._full_until = self._quiet_until = 0.0

    @property
    def backlog(self) -> Backlog:
        tally, is_full = self._outbox.tally(self.route), time.monotonic() < self._full_until
        counts = tally.delivered, self._failures, tally.dropped + self._unstored
        error = "the disk is full, so results wait in memory" if self.held else self._error
        return Backlog(tally.backlog + self.held, tally.bytes, tally.oldest, *counts, is_full, error)

    def note_added(self) -> None:
        self._has_news.set()

    def note_dropped(self, reason: str, was_counted: bool) -> None:
        """`was_counted` by the outbox itself."""
        self._unstored += not was_counted
        self._full_until = (now := time.monotonic()) + _FULL_S
        if now >= self._quiet_until:
            self._quiet_until = now + _FULL_S
            log.error("the route %s is dropping results: %s", self.route.name, reason)

    async def discard(self, id: str | None) -> None:
        try:
            await self._outbox.discard(self.route, id)
        except UnavailableError as error:
            log.error("the route %s could not discard what was refused: %s", self.route.name, error.message)
        else:
            self._note([])

    async def run(self) -> None:
        destination: Destination = Webhook(self.route) if self.route.secret else Broker(self.route)
        pause_s, count = 0.0, 1  # one at a time, until the destination has taken one
        try:
            while True:
                errors = await self._deliver_some(destination, count)
                pause_s = min(max(2 * pause_s, _FIRST_PAUSE_S), max((_MAX_PAUSE_S[x.blame] for x in errors), default=0))
                count = _AT_ONCE if all(each.blame == "result" for each in errors) else 1
                self._note(errors)
                await asyncio.sleep(max([pause_s, *(min(x.retry_after_s, _MAX_RETRY_AFTER_S) for x in errors)]))
        finally:
            await destination.close()

    async def _deliver_some(self, destination: Destination, count: int) -> list[DeliveryError]:
        try:
            deliveries = await self._due(count)
            errors = await asyncio.gather(*(_try(destination, delivery) for delivery in deliveries))
            delivered = [delivery for delivery, error in zip(deliveries, errors, strict=True) if not error]
            refused = [
                delivery
                for delivery, error in zip(deliveries, errors, strict=True)
                if error and error.blame != "connection"
            ]
            if delivered or refused:
                await self._outbox.settle(self.route, delivered, refused)
        except UnavailableError as error:
            return [DeliveryError(error.message, "connection")]
        return list(filter(None, errors))

    async def _due(self, count: int) -> list[Delivery]:
        while True:
            self._has_news.clear()
            deliveries, wait_s = await self._outbox.next(self.route, count)
            if deliveries:
                return deliveries
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._has_news.wait()

    def _note(self, errors: list[DeliveryError]) -> None:
        self._failures += len(errors)
        if errors:
            if not self._error:
                log.warning("the route %s is failing, and its results wait: %s", self.route.name, errors[0])
            self._error = str(errors[0])
        elif self._error and not self._outbox.tally(self.route).has_refused:
            log.info("the route %s delivers again", self.route.name)
            self._error = None


async def _try(destination: Destination, delivery: Delivery) -> DeliveryError | None:
    try:
        await destination.send(delivery)
    except DeliveryError as error:
        return without_frames(error)
    except Exception as fault:
        log_fault("a delivery failed", fault)
        return DeliveryError("the server failed on a result; its log says where", "unclear")
    return None
