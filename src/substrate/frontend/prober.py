"""Once a minute, finds out whether this node answers."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from substrate.evaluation.metrics import Metrics
from substrate.evaluation.objective import standing
from substrate.evaluation.uptime import Uptime
from substrate.frontend.node import Node

MINUTE_S = 60.0


class Prober:
    """It samples the top of each minute, and not each start, so that on average an outage counts as long as it is."""

    def __init__(self, node: Node, uptime: Uptime, region: str, is_ready: Callable[[], bool]) -> None:
        self.was_answered = True
        self._node, self._uptime, self._region, self._is_ready = node, uptime, region, is_ready

    def report_to(self, metrics: Metrics) -> None:
        def left() -> dict[str, float]:
            return {self._region: 60 * standing(self._uptime.days[self._region], time.time()).error_budget_left_minutes}

        metrics.watch("probe_answered", "Whether this node answered its last uptime probe.", lambda: self.was_answered)
        metrics.watch_each("error_budget_left_seconds", "The downtime that the objective still allows.", "region", left)

    async def run(self) -> None:
        if not self._node.engines:  # that a front end answers does not show that its region does
            return
        if not self._uptime.days[self._region]:  # so that a new site has something to show
            await self._probe(int(time.time() // MINUTE_S), MINUTE_S / 2)
        while True:
            minute = int(time.time() // MINUTE_S) + 1
            await asyncio.sleep(minute * MINUTE_S - time.time())
            if -1 < (late_s := time.time() - minute * MINUTE_S) < MINUTE_S / 2:  # or it was frozen, or the clock set
                await self._probe(minute, MINUTE_S / 2 - late_s)

    async def _probe(self, minute: int, patience_s: float) -> None:
        answered, limit = False, time.monotonic() + patience_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                answered = self._is_ready() and await self._node.probe() and time.monotonic() < limit
        if answered:
            self._uptime.note_up(self._region, minute)
        self.was_answered = answered
