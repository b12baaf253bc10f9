"""The declared routes, each with its courier. A request only hands its result over, after its reply has left."""

import asyncio
import contextlib
import functools
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from substrate.accounts.record_store import Records, RecordStore
from substrate.bridge.courier import Courier
from substrate.bridge.outbox import Outbox, Refused
from substrate.bridge.results import encode_result
from substrate.bridge.routes import Route, RouteTerms, declared, renewed
from substrate.core.backlogs import Backlog
from substrate.core.errors import RequestError, SubstrateError, UnavailableError
from substrate.core.faults import log
from substrate.core.traces import Trace
from substrate.evaluation.metrics import Metrics

MAX_ROUTES = 256
_MAX_WAITING = 10_000  # results, for a disk that is slow
_MAX_HELD_BYTES = 64 * 2**20  # of results in memory, for a disk that is full
_RETRY_S = 1.0
_LAST_RESULTS_S = 5.0
_DISCARD_S = 60.0  # an older order to discard is being read again, and was not meant for what is refused by now


class _Discard(msgspec.Struct):
    """It goes through the register, to reach every node of a Grid."""

    id: str | None  # of a result; None is all that were refused
    time: float


class _Held(NamedTuple):
    """A result that the disk did not take."""

    couriers: Sequence[Courier]
    id: str
    body: bytes


class Bridge:
    def __init__(self, data_dir: Path, record_store: RecordStore) -> None:
        self.routes: dict[str, Route] = {}  # it is replaced whole, since the outbox's thread reads it
        self._record_store = record_store
        self._couriers: dict[str, Courier] = {}  # by id, as are the tasks
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._held: deque[_Held] = deque()
        self._held_bytes, self._retrying = 0, set[asyncio.Task[None]]()
        self._outbox = Outbox(data_dir / "outbox.sqlite", self._is_declared)
        self.store = self._outbox.store
        self._discarding, self._started = set[asyncio.Task[None]](), time.time()
        record_store.follow(self._take)
        record_store.follow(self._take_discard)

    @property
    def backlogs(self) -> dict[str, Backlog]:
        """This node's, by the route's name."""
        return {each.route.name: each.backlog for each in self._couriers.values()}

    @property
    def waiting(self) -> int:
        return sum(each.backlog for each in self.backlogs.values())

    def routes_for(self, tenant: str) -> list[Route]:
        return [route for route in self.routes.values() if route.tenant in (None, tenant)]

    async def put(self, name: str, terms: RouteTerms) -> Route:
        def decide() -> Records:
            if name not in self.routes and len(self.routes) >= MAX_ROUTES:
                raise RequestError(f"there are {MAX_ROUTES} routes, which is the limit", status=409, code="conflict")
            return {("route", name): declared(name, terms, self.routes.get(name))}

        await self._record_store.change(decide)
        return self._find(name)

    async def remove(self, name: str) -> None:
        await self._record_store.change(lambda: {("route", self._find(name).name): None})

    async def renew_secret(self, name: str) -> Route:
        await self._record_store.change(lambda: {("route", name): renewed(self._find(name))})
        return self._find(name)

    async def refused(self, name: str, count: int) -> list[Refused]:
        """On this node."""
        return await self._outbox.refused(self._find(name), count)

    async def discard(self, name: str, id: str | None) -> None:
        await self._record_store.change(lambda: {("discard", self._find(name).name): _Discard(id, time.time())})
        await asyncio.gather(*self._discarding)

    def offer(self, trace: Trace, metadata: Mapping[str, Any], events: Sequence[Any]) -> None:
        if not (couriers := [each for each in self._couriers.values() if each.route.takes(trace)]):
            return
        if self.store.waiting >= _MAX_WAITING:
            for courier in couriers:
                courier.note_dropped("the disk is too slow", was_counted=False)
            return
        body = functools.partial(encode_result, id := f"msg_{secrets.token_hex(16)}", trace, metadata, events)
        stored, loop = self._outbox.add([each.route for each in couriers], id, body), asyncio.get_running_loop()

        def note_end(_: object) -> None:
            """It runs on the outbox's thread, where encoding holds up no request."""
            if isinstance(stored.exception(), UnavailableError):
                loop.call_soon_threadsafe(self._hold, _Held(couriers, id, body()))
            else:
                loop.call_soon_threadsafe(_note_stored, couriers, stored)

        stored.add_done_callback(note_end)

    async def close(self) -> None:
        """Destinations that are well get a moment for the last results, since a node may never start again."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_RESULTS_S):
                await asyncio.sleep(0)  # the last calls' results are on their way
                while self.store.waiting or any(x.backlog and not x.error for x in self.backlogs.values()):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        tasks = *self._tasks.values(), *self._retrying, *self._discarding
        await asyncio.gather(*(task for task in tasks if task.cancel()), return_exceptions=True)
        self._outbox.close()
        while self._held:
            for courier in self._let_go().couriers:
                courier.note_dropped("the server stops before its disk has room", was_counted=False)
        for name, each in self.backlogs.items():
            if each.backlog:
                log.warning("%d results for the route %s wait until this node is started again", each.backlog, name)

    def _hold(self, result: _Held) -> None:
        if self._held_bytes + len(result.body) > _MAX_HELD_BYTES:
            for courier in result.couriers:
                courier.note_dropped("the disk is full, and too many wait in memory", was_counted=False)
            return
        self._held.append(result)
        self._count(result, 1)
        if len(self._held) == 1:
            self._retrying.add(task := asyncio.create_task(self._store_held()))
            task.add_done_callback(self._retrying.discard)

    async def _store_held(self) -> None:
        while self._held:
            couriers, id, body = self._held[0]
            stored = self._outbox.add([each.route for each in couriers], id, functools.partial(bytes, body))
            try:
                await asyncio.wrap_future(stored)
            except SubstrateError as error:
                if isinstance(error, UnavailableError):
                    await asyncio.sleep(_RETRY_S)
                    continue
            _note_stored(self._let_go().couriers, stored)

    def _let_go(self) -> _Held:
        self._count(result := self._held.popleft(), -1)
        return result

    def _count(self, result: _Held, sign: int) -> None:
        self._held_bytes += sign * len(result.body)
        for courier in result.couriers:
            courier.held += sign

    def _find(self, name: str) -> Route:
        if not (route := self.routes.get(name)):
            message = f"there is no route {name[:100]!r}; there are: {', '.join(sorted(self.routes)[:20]) or 'none'}"
            raise RequestError(message, status=404, code="route_not_found", param="name")
        return route

    def _take_discard(self, kind: str, name: str, body: str | None) -> None:
        if kind == "discard" and body and (route := self.routes.get(name)):
            order = msgspec.json.decode(body, type=_Discard)
            if order.time > max(self._started, time.time() - _DISCARD_S):
                self._discarding.add(task := asyncio.create_task(self._couriers[route.id].discard(order.id)))
                task.add_done_callback(self._discarding.discard)

    def _take(self, kind: str, name: str, body: str | None) -> None:
        if kind != "route":
            return
        old, new = self.routes.get(name), msgspec.json.decode(body, type=Route) if body else None
        self.routes = {key: route for key, route in (self.routes | {name: new}).items() if route}
        if old:
            self._tasks.pop(old.id).cancel()
        if old and not (new and new.id == old.id):
            del self._couriers[old.id]
            self._outbox.sweep()
        if new:
            courier = self._couriers[new.id] = self._couriers.get(new.id) or Courier(new, self._outbox)
            courier.route, self._tasks[new.id] = new, asyncio.create_task(courier.run())

    def _is_declared(self, id: str) -> bool:
        """Nothing is erased on a guess: the file also has the routes that are not yet read, or cannot be."""
        if any(route.id == id for route in self.routes.values()):
            return True
        try:
            return id in self._record_store.stored("route", "id").values()
        except UnavailableError:
            return True


def _note_stored(couriers: Sequence[Courier], stored: Future[list[bool]]) -> None:
    for index, courier in enumerate(couriers):
        if error := stored.exception():
            courier.note_dropped(str(error), was_counted=False)
        elif stored.result()[index]:
            courier.note_added()
        else:
            courier.note_dropped(
                f"they do not fit its outbox of {courier.route.outbox_bytes:,} bytes", was_counted=True
            )


def watch_bridge(metrics: Metrics, bridge: Bridge) -> None:
    """Each node reports its own outbox."""

    def watch(name: str, meaning: str, read: Callable[[Backlog], float]) -> None:
        metrics.watch_each(f"bridge_{name}", meaning, "route", lambda: {k: read(x) for k, x in bridge.backlogs.items()})

    def limits() -> dict[str, float]:
        return {name: route.outbox_bytes for name, route in bridge.routes.items()}

    watch("backlog", "Results that wait in the outbox.", lambda x: x.backlog)
    watch("backlog_bytes", "The size of the results that wait.", lambda x: x.backlog_bytes)
    watch(
        "oldest_seconds", "How long the oldest result has waited.", lambda x: (x.oldest and time.time() - x.oldest) or 0
    )
    watch("delivered_total", "Results that their destination has taken.", lambda x: x.delivered)
    watch("failures_total", "Tries that failed.", lambda x: x.failures)
    watch("dropped_total", "Results lost to a full outbox or a failing disk.", lambda x: x.dropped)
    watch("full", "Whether a result was dropped in the last minute.", lambda x: x.full)
    metrics.watch_each("bridge_outbox_bytes", "The most that may wait.", "route", limits)
