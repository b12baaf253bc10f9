"""The answer to one request, from the worker that makes it to the protocol that sends it."""

import asyncio
import time
from collections.abc import Callable

from substrate.core.errors import SubstrateError
from substrate.core.generation import Usage
from substrate.tasks.contract import Event

# A reader this many events behind gets no more rows until it catches up, which bounds its memory.
MAX_BACKLOG = 512


class Answer:
    def __init__(self) -> None:
        self.usage = Usage()
        self.on_caught_up: Callable[[], None] | None = None
        self._events: list[Event] = []
        self._ended = False
        self._error: SubstrateError | None = None
        self._changed = asyncio.Event()
        self._arrived = time.monotonic()
        self.queue_ms = 0.0  # until its first step began
        self.compute_ms = 0.0  # the steps that it was in, whoever shared them

    @property
    def backlogged(self) -> bool:
        return len(self._events) >= MAX_BACKLOG

    def emit(self, event: Event) -> None:
        if not self._ended:
            self._events.append(event)
            self._changed.set()

    def end(self, error: SubstrateError | None = None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._changed.set()

    def note_step(self, started: float, busy_ms: float) -> None:
        if not self.compute_ms:
            self.queue_ms = (started - self._arrived) * 1000
        self.compute_ms += busy_ms

    def __aiter__(self) -> "Answer":
        return self

    async def __anext__(self) -> list[Event]:
        """All that has come since the last call. An error is raised after the events that came before it."""
        while not self._events:
            if self._ended:
                raise self._error or StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        events, self._events = self._events, []
        if caught_up := self.on_caught_up:
            self.on_caught_up = None
            caught_up()
        return events
