"""The answer to one request, from the worker that makes it to the protocol that sends it, and how timely it was."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Generic, Self

from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import BudgetError, SubstrateError
from substrate.core.requests import Event, Usage
from substrate.core.shares import HOUSE

# A reader this many events behind gets no more rows until it catches up, which bounds its memory.
MAX_BACKLOG = 512


class Answer(Generic[Event]):
    def __init__(self, share: str = HOUSE) -> None:
        self.share, self.arrived_ms = share, now_ms()
        self.budget = Budget()
        self.usage = Usage()
        self.error: SubstrateError | None = None
        self.delivered = False
        self.sent_tokens: int | None = None  # of a stream: the output tokens that have been written to its caller
        self.kept: list[Event] | None = None  # every event, for a tenant's retained content or for the bridge
        self.on_caught_up: Callable[[], None] | None = None

        self.node: str | None = None  # that computes it, if that is another
        self.predicted_ms: float | None = None
        self.first_token_ms: float | None = None
        self.fell_behind = False
        self.was_cut = False  # by its deadline, and sent as far as it had come
        self.has_begun = False  # some of it has been computed, or may have been
        self.expected_outputs = 0  # a high forecast, if its request sets no limit
        self.queue_ms = 0.0  # accepted, and waiting while the device did other work
        self.compute_ms = 0.0  # in steps, whoever shared them, from planning each to committing it
        self.device_ms = 0.0  # the device's own part of that

        self._waiting_since_ms = self.arrived_ms
        self._emitted: Counter[int] = Counter()
        self._events: list[Event] = []
        self._held_back: Counter[int] = Counter()  # by choice: tokens whose text is in no event yet
        self._spelled_tokens = self._taken_tokens = 0
        self._make_last: Callable[[], Awaitable[Event]] | None = None
        self._ended = False
        self._changed = asyncio.Event()

    @property
    def missed(self) -> bool:
        """It was accepted, and was not whole at its deadline."""
        return self.was_cut or bool(self.error and self.error.code == BudgetError.code)

    @property
    def backlogged(self) -> bool:
        return len(self._events) >= MAX_BACKLOG

    @property
    def longest_choice(self) -> int:
        """In tokens. An event is one token, but for an upstream's, which may hold several."""
        return max([*self._emitted.values(), self.usage.output_tokens // max(len(self._emitted), 1)])

    def note_accepted(self, at_ms: float) -> None:
        self._waiting_since_ms = at_ms

    def note_run(self, started_ms: float, stopped_ms: float, device_ms: float) -> None:
        self.queue_ms += max(started_ms - self._waiting_since_ms, 0)
        self.compute_ms += stopped_ms - started_ms
        self.device_ms += device_ms
        self._waiting_since_ms = stopped_ms

    def note_sent(self) -> None:
        """A stream's protocol calls this as it writes the events that it took last."""
        self.sent_tokens, self.delivered = self._taken_tokens, self._ended and not self._events

    def emit(self, event: Event) -> None:
        """With those before it, it holds the output tokens that `usage` has by now, but for any that it holds back."""
        if self._ended:
            return
        choice = getattr(event, "choice", 0)
        self._held_back[choice] = getattr(event, "held_back", 0)
        self._spelled_tokens = self.usage.output_tokens - self._held_back.total()
        elapsed_ms = now_ms() - self.arrived_ms
        self.first_token_ms = self.first_token_ms or elapsed_ms
        self.was_cut |= getattr(event, "is_cut", False)
        budget, index = self.budget, self._emitted[choice]
        self._emitted[choice] += 1
        if budget.streamed and (budget.token_budget_ms if index else budget.budget_ms):
            due_ms = (budget.budget_ms or self.first_token_ms) + index * (budget.token_budget_ms or 0)
            self.fell_behind |= elapsed_ms > due_ms
        self._events.append(event)
        self._changed.set()

    def end_with(self, make_last: Callable[[], Awaitable[Event]]) -> None:
        self._make_last = make_last

    def end(self, error: SubstrateError | None = None) -> None:
        if not self._ended:
            self._ended, self.error = True, error
            self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        """All that has come since the last call. An error is raised after the events that came before it."""
        while not self._events:
            if self._ended:
                make_last, self._make_last = self._make_last, None
                if make_last and not self.error:
                    self._events = [await make_last()]
                    self.first_token_ms = self.first_token_ms or now_ms() - self.arrived_ms
                    break
                self.delivered = True
                raise self.error or StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        events, self._events = self._events, []
        self._taken_tokens, self.delivered = self._spelled_tokens, self._ended and not self.budget.streamed
        if self.kept is not None:
            self.kept += events
        if caught_up := self.on_caught_up:
            self.on_caught_up = None
            caught_up()
        return events
