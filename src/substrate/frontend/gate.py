"""What a request goes through whatever its protocol: its key and limits first, and its trace and the meter last."""

import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

from substrate.accounts.accounts import Accounts
from substrate.accounts.audit import DENIED
from substrate.accounts.limits import Allowance
from substrate.bridge.bridge import Bridge
from substrate.core.budget import Budget
from substrate.core.clock import now_ms
from substrate.core.errors import (
    RequestError,
    UnavailableError,
)
from substrate.core.networks import Network
from substrate.core.requests import Event, Request, Usage, Work
from substrate.core.shares import SHARE, has_room
from substrate.core.traces import Trace
from substrate.evaluation.evaluation import Evaluation
from substrate.frontend.access import Access
from substrate.frontend.call import Call
from substrate.frontend.floods import Floods
from substrate.frontend.images import Fetcher
from substrate.frontend.node import Node
from substrate.frontend.tracing import trace_of
from substrate.frontend.view import View
from substrate.ipc.turns import note_request
from substrate.registry.card import Cards

MAX_OPEN = 4096  # requests of one tenant


class Dispatcher(Protocol):
    """A node that stands alone, or a Grid, which chooses among its nodes."""

    @property
    def cards(self) -> Cards: ...

    @property
    def unready(self) -> str | None:
        """Why a load balancer should send nothing here."""

    def check(self, call: Call[Any], request: Request[Any], budget: Budget) -> None: ...

    async def infer(self, call: Call[Any], request: Request[Any], budget: Budget) -> None: ...

    async def reserve(self, call: Call[Any], request: Request[Any], budget: Budget, every_ms: float) -> None: ...

    def is_reserved(self, call: Call[Any]) -> bool: ...


class ContentStore(Protocol):
    def add(self, trace: Trace, request: Request[Any] | None, events: Sequence[Any]) -> None: ...


class Gate:
    def __init__(
        self,
        node: Node,
        dispatcher: Dispatcher,
        accounts: Accounts,
        contents: ContentStore,
        evaluation: Evaluation,
        bridge: Bridge,
        image_hosts: Collection[str] = (),
        proxies: Sequence[Network] = (),
    ) -> None:
        self.node, self.dispatcher, self.accounts, self.evaluation = node, dispatcher, accounts, evaluation
        self.bridge, self.proxies, self._contents = bridge, proxies, contents
        self._fetcher, self._open_by, self._open = Fetcher(image_hosts), Counter[str](), 0
        self.floods = Floods()

    def admit(self, call: Call[Any], access: Access, route: str | None) -> None:
        """`route` is for the audit log, so it must be our own words and not the caller's."""
        if access.roles:
            try:
                self._check_key(call, access)
            except RequestError as error:
                self.accounts.note_denial(call.audit_entry(DENIED, error, route))
                raise
            SHARE.set(call.key.tenant)
        if call.headers.get("x-request-id", "") not in ("", call.id):
            raise RequestError("x-request-id must be at most 200 printable ASCII characters", param="x-request-id")

    @contextlib.contextmanager
    def keeping_open(self, call: Call[Any]) -> Iterator[None]:
        """Counts it among its tenant's open requests, so that one tenant cannot take every connection or all memory."""
        tenant = call.key.tenant
        if not has_room(self._open_by[tenant], self._open, 1, MAX_OPEN):
            raise UnavailableError(
                "this tenant has too many requests open; try again shortly", code="overloaded", cause="share"
            )
        self._open_by[tenant], self._open = self._open_by[tenant] + 1, self._open + 1
        try:
            yield
        finally:
            call.release_bytes()
            self._open_by[tenant], self._open = self._open_by[tenant] - 1, self._open - 1

    def models_for(self, call: Call[Any]) -> View:
        return View(self.dispatcher.cards, call.key)

    @contextlib.contextmanager
    def attend(self, call: Call[Any], kind: Work) -> Iterator[None]:
        """Encloses an inference, which ends in one trace and is metered once. An invalid one counts as a request."""
        note_request((key := call.key).tenant)
        is_retained = bool(self.accounts.register.keep_content_s(key.tenant))
        call.kind, call.kept = kind, [] if is_retained or self.bridge.routes_for(key.tenant) else None
        call.allowance, call.prices = self.accounts.allowances[key.id], self.accounts.register.prices
        call.rate_wait_s = call.allowance.count_request(now_ms(), key)
        with self.node.attend(call):
            try:
                with self.keeping_open(call):
                    yield
            finally:
                raised = sys.exception()  # a caller that has gone is no error of its request's
                self._record(call, None if isinstance(raised, ConnectionError) else raised, is_retained)

    @contextlib.contextmanager
    def attend_unrecorded(self, call: Call[Any]) -> Iterator[None]:
        """Encloses work on behalf of other calls, which are traced and metered in its place. It takes its tenant's
        device time, and nothing of its key's rates."""
        self.accounts.allowances[call.key.id].check(call.key, 0)
        call.allowance = Allowance()
        with self.node.attend(call):
            yield

    async def infer(self, call: Call[Any], request: Request[Event], budget: Budget) -> Call[Event]:
        """Returns the call once it is accepted, for its events to be read; or raises why it is not."""
        if request.images:
            self.dispatcher.check(call, request, budget)
            request = await self._fetcher.with_files(request, call)
        await self.dispatcher.infer(call, request, budget)
        return call

    async def result(self, call: Call[Any], request: Request[Event], budget: Budget) -> Event:
        """For a request whose answer is one event."""
        (event,) = [event async for events in await self.infer(call, request, budget) for event in events]
        return event

    async def close(self) -> None:
        await self._fetcher.close()

    def _check_key(self, call: Call[Any], access: Access) -> None:
        given = call.headers.get("authorization") or f"Bearer {call.headers.get('x-api-key', '')}"  # Anthropic's
        scheme, _, secret = given.partition(" ")
        if scheme.lower() not in ("bearer", "api-key") or not secret.strip():
            raise RequestError("send a key, as `Authorization: Bearer KEY`", status=401, code="invalid_api_key")
        if not (key := self.accounts.register.find(secret.strip())):
            raise RequestError("the key is wrong", status=401, code="invalid_api_key")
        call.key = key
        self.accounts.register.check(key, call.peer)
        if key.role not in access.roles:
            message = f"this needs a key with the role {' or '.join(access.roles)}, and this key's is {key.role}"
            raise RequestError(message, status=403, code="permission_denied")

    def _record(self, call: Call[Any], raised: BaseException | None, is_retained: bool) -> None:
        if call.model and not call.version and not self.models_for(call).has(call.model):
            call.model = None  # it could be anything, a prompt too
        trace, billed = trace_of(call, self.node.name, raised)
        if trace.outcome == "refused":
            self.floods.note_refusal(trace.tenant)
        call.settle(call.usage if call.has_begun else billed or Usage())  # or hanging up would be free
        if billed:
            self.accounts.meter.add(call.key, call.model or "", trace.node or "", billed, trace.cost or 0)
            self.accounts.store_soon()
        # It was asked for when the request came, and still is.
        if billed and is_retained and self.accounts.register.keep_content_s(trace.tenant):
            self._contents.add(trace, call.request, call.kept or ())
        loop = asyncio.get_running_loop()  # the rest is for after an error's reply has left
        loop.call_soon(self.evaluation.record, trace, call.headers.get("traceparent"))
        if call.kept is not None:
            loop.call_soon(self.bridge.offer, trace, call.metadata, call.kept)
        call.request, call.kept, call.metadata = None, None, {}
