"""What a request goes through whatever its protocol: its key, its limits, its trace, the meter and its errors."""

import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from substrate.accounts.accounts import Accounts
from substrate.accounts.audit import DENIED
from substrate.api.access import Access
from substrate.api.calls import attach
from substrate.api.exchange import Exchange
from substrate.api.images import Fetcher
from substrate.bridge.bridge import Bridge
from substrate.core.budget import OUTCOME_HEADER, Budget
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError, SubstrateError, UnavailableError
from substrate.core.faults import error_for_fault, without_frames
from substrate.core.networks import Network
from substrate.core.requests import Event, Kind, Request
from substrate.core.shares import SHARE, has_room
from substrate.evaluation.evaluation import Evaluation
from substrate.evaluation.uptime import Uptime
from substrate.grid.grid import Grid
from substrate.grid.settings import DEFAULT_REGION
from substrate.node.answer import Answer
from substrate.node.call import Call
from substrate.node.node import Node
from substrate.node.prober import Prober
from substrate.node.roster import Roster
from substrate.node.view import View

MAX_OPEN = 4096  # requests of one tenant


class Gate:
    def __init__(
        self,
        node: Node,
        accounts: Accounts,
        evaluation: Evaluation,
        bridge: Bridge,
        uptime: Uptime,
        image_hosts: Collection[str] = (),
        proxies: Sequence[Network] = (),
        grid: Grid | None = None,
    ) -> None:
        self.node, self.accounts, self.evaluation, self.proxies = node, accounts, evaluation, proxies
        self.bridge, self.uptime = bridge, uptime
        # What a node does by itself, a Grid does over all of its nodes.
        self.grid = grid
        self.dispatcher = grid.dispatcher if grid else node
        self.cards = grid.cards if grid else node.catalog
        self.roster = grid.roster if grid else Roster(node)
        self.region = grid.members.me.record.region if grid else DEFAULT_REGION
        self.prober = Prober(node, uptime, self.region, lambda: not self.dispatcher.unready)
        self.contents = grid.contents if grid else accounts.contents
        self._fetcher, self._open_by, self._open = Fetcher(image_hosts), Counter[str](), 0

    def admit(self, exchange: Exchange, access: Access, route: str | None) -> None:
        """`route` is for the audit log, so it must be our own words and not the caller's."""
        if access.roles:
            try:
                self._check_key(exchange, access)
            except RequestError as error:
                self.accounts.audit.add_denial(exchange.entry(DENIED, error, route))
                self.accounts.stir()
                raise
            SHARE.set(exchange.key.tenant)
        if exchange.headers.get("x-request-id", "") not in ("", exchange.id):
            raise RequestError("x-request-id must be at most 200 printable ASCII characters", param="x-request-id")

    @contextlib.contextmanager
    def keeping_open(self, exchange: Exchange) -> Iterator[None]:
        """Counts it among its tenant's open requests, so that one tenant cannot take every connection or all memory."""
        tenant = exchange.key.tenant
        if not has_room(self._open_by[tenant], self._open, 1, MAX_OPEN):
            raise UnavailableError("this tenant has too many requests open; try again shortly", code="overloaded")
        self._open_by[tenant], self._open = self._open_by[tenant] + 1, self._open + 1
        try:
            yield
        finally:
            exchange.let_go()
            self._open_by[tenant], self._open = self._open_by[tenant] - 1, self._open - 1

    def models_for(self, exchange: Exchange) -> View:
        return View(self.cards, exchange.key)

    @contextlib.contextmanager
    def attend(self, exchange: Exchange, kind: Kind) -> Iterator[Call]:
        """An inference, which ends in one trace and is metered once."""
        key = exchange.key
        exchange.answer = answer = Answer[Any](key.tenant)
        is_retained = bool(self.accounts.register.keep_content_s(key.tenant))
        answer.kept = [] if is_retained or self.bridge.routes_for(key.tenant) else None
        call = Call(exchange.id, key, self.accounts.tab_for(key), answer, kind, exchange.headers.get("traceparent"))
        with self.node.attend(call):
            try:
                attach(call, exchange.headers.get("substrate-metadata"))
                with self.keeping_open(exchange):
                    yield call
            finally:
                raised = sys.exception()  # a caller that has gone is no error of its request's
                self._record(call, None if isinstance(raised, ConnectionError) else raised, is_retained)

    async def infer(self, call: Call, request: Request[Event], budget: Budget) -> Answer[Event]:
        if request.images:
            self.dispatcher.check(call, request, budget)
            request = await self._fetcher.with_files(request, call.answer)
        return await self.dispatcher.infer(call, request, budget)

    async def result(self, call: Call, request: Request[Event], budget: Budget) -> Event:
        """For a request whose answer is one event."""
        (event,) = [event async for events in await self.infer(call, request, budget) for event in events]
        return event

    def reply_headers(self, exchange: Exchange) -> dict[str, str]:
        answer, total = exchange.answer, now_ms() - exchange.arrived_ms
        queue, compute, device = (answer.queue_ms, answer.compute_ms, answer.device_ms) if answer else (0, 0, 0)
        timing = f"queue;dur={queue:.2f}, compute;dur={compute:.2f}, device;dur={device:.2f}, total;dur={total:.2f}"
        node = (answer and answer.node) or self.node.name
        headers = {"Substrate-Node": node, "x-request-id": exchange.id, "Server-Timing": timing}
        if answer and answer.delivered and not answer.error:
            headers["Substrate-Usage"] = ", ".join(f"{name}={n}" for name, n in answer.usage.counts().items())
            headers |= {OUTCOME_HEADER: "missed"} if answer.was_cut else {}
        return headers

    async def close(self) -> None:
        await self._fetcher.close()

    def _check_key(self, exchange: Exchange, access: Access) -> None:
        scheme, _, secret = exchange.headers.get("authorization", "").partition(" ")
        if scheme.lower() not in ("bearer", "api-key") or not secret.strip():
            raise RequestError("send a key, as `Authorization: Bearer KEY`", status=401, code="invalid_api_key")
        if not (key := self.accounts.register.find(secret.strip())):
            raise RequestError("the key is wrong", status=401, code="invalid_api_key")
        exchange.key = key
        self.accounts.register.check(key, exchange.peer)
        if key.role not in access.roles:
            message = f"this needs a key with the role {' or '.join(access.roles)}, and this key's is {key.role}"
            raise RequestError(message, status=403, code="permission_denied")

    def _record(self, call: Call, raised: BaseException | None, is_retained: bool) -> None:
        if call.model and not call.version and not View(self.cards, call.key).has(call.model):
            call.model = None  # it could be anything, a prompt too
        trace, billed = call.close(self.node.name, raised)
        if billed:
            self.accounts.meter.add(call.key, call.model or "", trace.node or "", billed, trace.cost or 0)
            self.accounts.stir()
        # It was asked for when the request came, and still is.
        if billed and is_retained and self.accounts.register.keep_content_s(trace.tenant):
            self.contents.add(trace, call.request, call.answer.kept or ())
        loop = asyncio.get_running_loop()  # the rest is for after the reply has left
        loop.call_soon(self.evaluation.record, trace, call.traceparent)
        if call.answer.kept is not None:
            loop.call_soon(self.bridge.offer, trace, call.metadata, call.answer.kept)
        call.request, call.answer.kept, call.metadata = None, None, {}


def as_error(fault: Exception) -> SubstrateError:
    error = fault if isinstance(fault, SubstrateError) else error_for_fault("a request failed", fault)
    without_frames(fault)
    return error
