"""One request in the front end, from its first byte to its last, whatever its protocol and however it ends."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Self

from substrate.accounts.audit import Entry
from substrate.accounts.limits import Allowance, Held
from substrate.accounts.records import Key, Price
from substrate.accounts.register import Peer
from substrate.core.budget import OUTCOME_HEADER, Budget
from substrate.core.clock import now_ms
from substrate.core.errors import BudgetError, RequestError, SubstrateError
from substrate.core.generation import Delta
from substrate.core.requests import Event, Request, Usage
from substrate.core.shares import SERVER_SHARE
from substrate.core.traces import MAX_NAME_LENGTH, Estimate
from substrate.frontend.view import View, check_kind
from substrate.registry.card import Cards
from substrate.tasks.resources import Lease

if TYPE_CHECKING:  # workers import this module, and should not load the whole server with it
    from substrate.registry.served import Served

# A reader this many events behind gets no more rows until it catches up, which bounds its memory.
MAX_BACKLOG = 512

_REQUEST_ID = re.compile(f"[ -~]{{1,{MAX_NAME_LENGTH}}}")
_NO_DELTA = Delta(0, "")  # any other kind of event is of one choice, and is neither held back nor cut
_FREE_BYTES = 2**16  # so that a tenant's uploads never shut out its small requests


class Call(Generic[Event]):
    """Iterating over it gives the events of its answer. `headers` are HTTP's, or gRPC's metadata."""

    # Who sent it. The gate finds these.
    key = Key(id="", tenant=SERVER_SHARE, models=())
    allowance = Allowance()  # with no key, nothing is limited
    prices: Mapping[str, Price] = {}
    price = Price()  # its model's, when it was opened
    rate_wait_s = 0.0  # until its key may make another request

    # What it asks for.
    kind = ""  # of inference; other routes have none
    model: str | None = None
    version: str | None = None
    request: Request[Any] | None = None
    budget = Budget()
    served: "Served | None" = None  # the version that it holds
    expected_outputs = 0  # a high forecast, if its request sets no limit
    held_tokens = 0, 0, 0  # the arguments of its last `hold_tokens`
    body_bytes = 0
    reserved_at: str | None = None  # the node that has time reserved for it
    lightened = False  # a lighter request was accepted in its place

    # What has become of it.
    node: str | None = None  # that computes it, if that is another
    error: SubstrateError | None = None
    has_begun = False  # some of it has been computed, or may have been
    has_ended = False
    alone_since_ms: float | None = None  # when this node took it up, if no other call has been in flight since
    was_cut = False  # by its deadline, and sent as far as it had come
    fell_behind = False
    delivered = False
    sent_tokens: int | None = None  # of a stream: the output tokens that have been written to its caller
    partial_usage: Usage | None = None  # of a partial result that its caller has had, which an answer replaces
    kept: list[Event] | None = None  # every event, for a tenant's retained content or for the bridge
    on_caught_up: Callable[[], None] | None = None

    predicted_ms: float | None = None
    estimate: Estimate | None = None
    first_token_ms: float | None = None
    queue_ms = 0.0  # accepted, and waiting while the device did other work
    compute_ms = 0.0  # in steps, whoever shared them, from planning each to committing it
    device_ms = 0.0  # the device's own part of that
    busy_ms = 0.0  # and this request's, by its rows

    _held = Held()
    _emitted_tokens = _taken_tokens = 0
    _lease: Lease | None = None
    _reader: asyncio.Future[None] | None = None

    def __init__(
        self, headers: Mapping[str, str] = {}, peer: Peer | None = None, arrived_ms: float | None = None
    ) -> None:
        self.headers, self.peer, self.arrived_ms = headers, peer or Peer(), arrived_ms or now_ms()
        self.time = time.time() - (now_ms() - self.arrived_ms) / 1000
        given = headers.get("x-request-id")
        self.id = given if given and _REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(16)}"
        self.metadata: dict[str, Any] = {}  # the caller's, which only the bridge passes on
        self.usage = Usage()
        self.on_leaving: list[Callable[[], object]] = []  # each stops some work for it, or learns from it
        self._events: list[Event] = []
        self._emitted: dict[int, int] = {}  # by choice
        self._held_back: dict[int, int] = {}  # by choice: tokens whose text is in no event yet

    def open(self, cards: Cards, request: Request[Any], budget: Budget) -> None:
        """Notes what it asks for, and checks that its key may."""
        self.model, self.request, self.budget = request.model, request, budget
        card = View(cards, self.key).find(request.model)
        self.version = card.version
        check_kind(card, request.kind)
        self.price = self.prices.get(card.name) or self.prices.get(card.base or "") or Call.price
        self.allowance.check(self.key, self.rate_wait_s)

    def read_budget(
        self, *budgets_ms: float | None, token_budget_ms: float | None = None, streamed: bool = False
    ) -> Budget:
        """The tightest that the request and its headers give, or with none its key's."""
        budgets = [Budget(budget_ms, token_budget_ms, streamed) for budget_ms in budgets_ms]
        in_headers = self._number("Substrate-Budget-Ms"), self._number("Substrate-Token-Budget-Ms")
        if in_headers != (None, None) or not budgets:
            budgets.append(Budget(*in_headers, streamed))
        budget = budgets[0]
        if len(budgets) > 1:
            budget = Budget(
                min(filter(None, (each.budget_ms for each in budgets)), default=None),
                min(filter(None, (each.token_budget_ms for each in budgets)), default=None),
                streamed,
            )
        return Budget(self.key.budget_ms, None, streamed) if self.key.budget_ms and not budget.promised else budget

    def hold_bytes(self, size: int) -> None:
        """Counts more of its bytes against its tenant's memory, since it keeps them in some form until it ends."""
        self.body_bytes += size
        if self.body_bytes > _FREE_BYTES:
            self._lease = self._lease or Lease()
            self._lease.grow(size)

    def release_bytes(self) -> None:
        self._lease = None

    def hold_tokens(self, needed: int = 0, most: int = 0, input_tokens: int | None = None) -> None:
        """Raises if its key's limits leave no room for its input and so many output tokens."""
        input_tokens = self.usage.input_tokens if input_tokens is None else input_tokens
        self.held_tokens = needed, most, input_tokens
        self.settle(Usage())
        usages = Usage(input_tokens, needed), Usage(input_tokens, most)
        self._held = self.allowance.hold(now_ms(), self.key, self.price, *usages)

    def settle(self, computed: Usage) -> None:
        """Only this counts against its key's limits from now on."""
        self._held = self.allowance.settle(self.key, self._held, computed)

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

    def emit(self, event: Event) -> None:
        """With those before it, it holds the output tokens that `usage` has by now, but for any that it holds back."""
        if self.has_ended:
            return
        delta = event if isinstance(event, Delta) else _NO_DELTA
        choice, self._held_back[delta.choice] = delta.choice, delta.held_back
        self._emitted_tokens = self.usage.output_tokens - sum(self._held_back.values())
        elapsed_ms = now_ms() - self.arrived_ms
        self.first_token_ms = self.first_token_ms or elapsed_ms
        self.was_cut |= delta.is_cut
        budget, index = self.budget, self._emitted.get(choice, 0)
        self._emitted[choice] = index + 1
        if budget.streamed and (budget.token_budget_ms if index else budget.budget_ms):
            due_ms = (budget.budget_ms or self.first_token_ms) + index * (budget.token_budget_ms or 0)
            self.fell_behind |= elapsed_ms > due_ms
        self._events.append(event)
        self._wake_reader()

    def end(self, error: SubstrateError | None = None) -> None:
        if not self.has_ended:
            self.has_ended, self.error = True, error
            self._wake_reader()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        """All that has come since the last time. An error is raised after the events that came before it."""
        while not self._events:
            if self.has_ended:
                self.delivered = True
                raise self.error or StopAsyncIteration
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        events, self._events = self._events, []
        self._taken_tokens, self.delivered = self._emitted_tokens, self.has_ended and not self.budget.streamed
        if self.kept is not None:
            self.kept += events
            if size := self.request and sum(map(self.request.bytes_of, events)):
                self.hold_bytes(size)
        if caught_up := self.on_caught_up:
            self.on_caught_up = None
            caught_up()
        return events

    def note_sent(self) -> None:
        """A stream's protocol calls this as it writes the events that it took last."""
        self.sent_tokens, self.delivered = self._taken_tokens, self.has_ended and not self._events

    def reply_headers(self, own_node: str) -> dict[str, str]:
        timing = f"queue;dur={self.queue_ms:.2f}, compute;dur={self.compute_ms:.2f}, device;dur={self.device_ms:.2f}"
        timing += f", total;dur={now_ms() - self.arrived_ms:.2f}"
        headers = {"Substrate-Node": self.node or own_node, "x-request-id": self.id, "Server-Timing": timing}
        if self.delivered and not self.error:
            headers["Substrate-Usage"] = ", ".join(f"{name}={n}" for name, n in self.usage.counts().items())
            headers |= {OUTCOME_HEADER: "missed"} if self.was_cut else {}
        return headers

    def audit_entry(
        self, action: str, error: SubstrateError | None, target: str | None, details: dict[str, Any] | None = None
    ) -> Entry:
        return Entry(
            action=action,
            status=error.status if error else 200,
            error=error.code if error else None,
            key=self.key.id or None,
            tenant=self.key.tenant or None,
            address=str(self.peer.address or "") or None,
            target=target,
            details=details or None,
        )

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _number(self, name: str) -> float | None:
        try:
            return None if (text := self.headers.get(name.lower())) is None else float(text)
        except ValueError:
            param = name.removeprefix("Substrate-").lower().replace("-", "_")
            raise RequestError(
                f"{name} must be a plain number of milliseconds, like 250", param=param, fault="it is not a number"
            ) from None
