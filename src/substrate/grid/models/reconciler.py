"""Makes this node hold its part of the Grid's list of models: it loads, swaps and drops them, and their files."""

import asyncio
import contextlib
import math
from collections.abc import Coroutine, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from substrate.core.clock import now_ms
from substrate.core.errors import SetupError, SubstrateError, UnavailableError
from substrate.core.faults import error_for_fault, log
from substrate.core.progress import Progress, silent
from substrate.frontend.node import Node
from substrate.grid.models.artifacts import Artifacts
from substrate.grid.models.placement import Placement
from substrate.grid.peers.members import Members
from substrate.grid.peers.messages import Holding, Stock, Tried
from substrate.grid.shared.records import ModelRecord, Records
from substrate.registry.admin import Activity, ModelAdmin, row_for
from substrate.registry.listing import Listing

_EVERY_S = 0.5
SPARE_MS = 10_000  # a replica goes once it has been one too many for so long
_TRIAL_MS = 15_000  # a model that was loaded on trial goes if it is not listed by then
_RETRY_MS, _RETRY_SOON_MS = 60_000, 3000  # after a fault of the model, and after any other
_TIDY_MS, _TIDY_SOON_MS = 30_000, 3000  # the second after any change in the Grid


class _Failure(NamedTuple):
    record: ModelRecord
    message: str
    retry_ms: float  # when it is tried again


class Reconciler:
    def __init__(
        self,
        node: Node,
        declared: Mapping[str, Listing],
        members: Members,
        records: Records,
        artifacts: Artifacts,
        placement: Placement,
    ) -> None:
        self._node, self._catalog, self._members, self._records = node, node.catalog, members, records
        self._artifacts, self._declared, self._placement = artifacts, declared, placement
        self._held: dict[str, ModelRecord] = {}
        self._loading: dict[str, tuple[ModelRecord, Activity]] = {}
        self._failed: dict[str, _Failure] = {}
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._trials: dict[str, float] = {}  # until when
        self._spare_since: dict[str, float] = {}
        self._has_begun = False
        self._catalog.on_damage(self._fetch_again)

    def stock(self) -> Stock:
        rows, stock = ModelAdmin(self._node.name, self._catalog).rows(), {}
        for name, (record, activity) in self._loading.items():
            row = rows.get(name) or row_for(name, record.listing)
            rows[name] = replace(row, progress=row.progress or activity)
        for name, (record, message, _) in self._failed.items():
            rows[name] = replace(rows.get(name) or row_for(name, record.listing), error=message)
        for name, row in rows.items():
            served, held, failed = self._catalog.served.get(name), self._held.get(name), self._failed.get(name)
            card, load_ms = (served.card, served.load_ms) if served else (None, 0.0)
            stock[name] = Holding(
                row, card, load_ms, held.revision if held else None, failed and failed.record.revision
            )
        return stock

    async def prepare(self) -> dict[str, Listing]:
        """Before the node loads what it was started with, where the Grid has the last word.

        Returns the models that were added while it stood alone, and that the Grid should have.
        """
        brought, others = {}, {name for each in self._members.peers.values() for name in each.record.declared}
        for name, listing in list(self._catalog.expected.items()):
            record = self._records.models.get(name)
            if record or (name in self._records.removed and name not in self._declared):
                self._catalog.expect(name, None)
            elif self._catalog.was_added(name) and name in others:
                log.warning("%s: the Grid's model of this name replaces the one that was added here", name)
                self._catalog.expect(name, self._declared.get(name))
            elif self._catalog.was_added(name):
                brought[name] = listing
            if record and name in self._declared and self._records.may_hold(self._members.me.record, record):
                log.warning("%s: what `substrate models add` gave the Grid replaces this node's declaration", name)
                with contextlib.suppress(SubstrateError):  # it is tried again with the rest of the list
                    await self._fetch(record, silent)
                    self._catalog.expect(name, self._own_listing(record))
                    self._held[name] = record
            if not self._node.engines:
                self._catalog.expect(name, None)
        return brought

    async def begin(self) -> None:
        """Returns once it holds what it should."""
        self._has_begun = True
        self._held = {name: record for name, record in self._held.items() if name in self._catalog.served}
        while self._reconcile():
            await asyncio.wait(self._tasks.values())

    async def run(self) -> None:
        tidied_ms, changes = -math.inf, -1
        try:
            while True:
                await asyncio.sleep(_EVERY_S)
                wait_ms = _TIDY_MS if self._members.changes == changes else _TIDY_SOON_MS
                if self._has_begun and not self._reconcile() and now_ms() - tidied_ms > wait_ms:
                    tidied_ms, changes = now_ms(), self._members.changes
                    await self._tidy()
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def try_out(self, record: ModelRecord) -> Tried:
        await self._wait_for(record.name)
        self._trials[record.name] = math.inf
        (task := self._start(record.name, self._load(record))).add_done_callback(
            lambda _: self._trials.update({record.name: now_ms() + _TRIAL_MS} if record.name in self._trials else {})
        )
        if error := await asyncio.shield(task):
            self._trials.pop(record.name, None)
            raise error
        served = self._catalog.served[record.name]
        needs = served.footprint
        return Tried(served.weights, needs.kept_bytes + needs.fixed_bytes + needs.fair_pages * needs.page_bytes)

    async def settle(self, name: str) -> None:
        if name not in self._records.models and name in self._loading:  # it was removed while it was being added
            with contextlib.suppress(SubstrateError):
                await self._catalog.remove(name)
        await self._wait_for(name)
        self._trials.pop(name, None)
        if self._has_begun:
            self._reconcile()
            await self._wait_for(name)

    def _reconcile(self) -> bool:
        """Begins what has to be loaded or dropped. Returns whether anything is under way."""
        me, listed, served, now = self._members.me, self._records.models, self._catalog.served, now_ms()
        self._trials = {name: until for name, until in self._trials.items() if until > now}
        # While it serves an older version, a failure stands through the retries, or requests would come back to that.
        self._failed = {
            name: failure
            for name, failure in self._failed.items()
            if listed.get(name) == failure.record and (failure.retry_ms > now or name in served)
        }
        placed = self._placement.placed()
        spare, self._spare_since = self._spare_since, {}
        for name in {*listed, *self._held, *self._declared} - self._tasks.keys() - self._trials.keys():
            record, held, nodes = listed.get(name), self._held.get(name), placed.get(name, [])
            if not record:
                if name not in me.record.declared:
                    self._drop(name)
                elif held:
                    self._start(name, self._restore(name))
                continue
            if not self._records.may_hold(me.record, record):
                self._drop(name)
                continue
            is_current = held and held.revision == record.revision
            is_spare = name in served and name not in self._declared and self._placement.is_spare(record, nodes)
            # A spare does not try again: dropping its old version may be what makes room on its disk.
            is_due = name not in self._failed or (self._failed[name].retry_ms <= now and not is_spare)
            can_load = is_due and (not record.listing.base or record.listing.base in served)
            if (me.name in nodes or name in served) and can_load and not is_current:
                self._start(name, self._load(record))
            elif is_spare:
                self._spare_since[name] = spare.get(name, now)
                if now - self._spare_since[name] > SPARE_MS:
                    self._drop(name)
        return bool(self._tasks)

    async def _restore(self, name: str) -> None:
        """What the node was started with, after a swap that was tried and never listed."""
        try:
            await self._catalog.put(name, self._declared[name])
        except SubstrateError:  # which the catalog has logged
            with contextlib.suppress(SubstrateError):
                await self._catalog.remove(name)
        self._held.pop(name, None)

    async def _fetch_again(self, name: str) -> None:
        if record := self._held.get(name):
            await self._fetch(record, silent)

    async def _fetch(self, record: ModelRecord, progress: Progress) -> None:
        """Its tenant's regions may have changed since this node was chosen, or may while its files come."""

        def check(activity: str, fraction: float) -> None:
            if not self._records.may_hold(me.record, record):
                raise UnavailableError(f"the node {me.name} may not hold {record.name}", code="model_unavailable")
            progress(activity, fraction)

        me = self._members.me
        check("fetching", 0)
        await self._artifacts.fetch(record, [record.region, *self._members.regions], check)

    def _drop(self, name: str) -> None:
        async def drop() -> None:
            with contextlib.suppress(SubstrateError):
                await self._catalog.remove(name)
            self._held.pop(name, None)

        has_adapters = any(each.listing.base == name for each in self._catalog.served.values())
        if name in self._catalog.names and name not in self._tasks and not has_adapters:
            self._start(name, drop())

    async def _load(self, record: ModelRecord) -> SubstrateError | None:
        def progress(activity: str, fraction: float) -> None:
            self._loading[name] = record, Activity(activity, round(fraction, 3))

        name, listing = record.name, self._own_listing(record)
        try:
            progress("fetching", 0)
            await self._fetch(record, progress)
            await self._catalog.put(name, listing)
            self._held[name] = record
            self._failed.pop(name, None)
            return None
        except Exception as fault:
            error = fault if isinstance(fault, SubstrateError) else error_for_fault("a load failed", fault)
            error.message = error.message.replace(listing.source, record.listing.source)
            if name not in self._trials:
                wait_ms = _RETRY_MS if isinstance(error, SetupError) else _RETRY_SOON_MS
                self._failed[name] = _Failure(record, error.message, now_ms() + wait_ms)
            return error
        finally:
            del self._loading[name]

    async def _tidy(self) -> None:
        """Of files: this node and its region's bucket keep those that they need, and none that they may not have."""
        if self._records.unreadable_models:  # whose files would look abandoned
            return
        me, listed = self._members.me.record, list(self._records.models.values())
        if not self._trials:
            wanted = [self._artifacts.source_of(each) for each in listed if self._records.may_hold(me, each)]
            self._artifacts.prune([*wanted, *(each.listing.source for each in self._node.residency.known)])
        shared = msgspec.structs.replace(
            me, tenant="", has_fp8=True, engines=1
        )  # the bucket is for all nodes of the region
        barred = [x for x in listed if not self._records.may_hold(shared, x) and self._is_served(x)]
        needed = {digest for each in listed if each not in barred for digest in each.files.values()}
        await self._artifacts.delete({digest for x in barred for digest in x.files.values()} - needed, [me.region])
        with contextlib.suppress(SubstrateError, OSError):
            await self._artifacts.sweep({digest for each in listed for digest in each.files.values()})
            for record in list(self._held.values()):
                current = self._records.models.get(record.name)
                if current and current.revision == record.revision and self._records.may_hold(shared, current):
                    await self._artifacts.replenish(record)

    def _is_served(self, record: ModelRecord) -> bool:
        holdings = (x.stock.get(record.name) for x in self._members.healthy if self._records.may_hold(x.record, record))
        return any(each and each.revision == record.revision for each in holdings)

    def _own_listing(self, record: ModelRecord) -> Listing:
        listing = record.listing
        pinned = listing.pinned or (record.name in self._declared and listing.pinned is None and not listing.idle)
        changes = {"source": self._artifacts.source_of(record), "tenant": listing.tenant or "", "pinned": pinned}
        weights, draft = record.weights or listing.weights, self._artifacts.draft_of(record)
        return msgspec.structs.replace(listing, weights=weights, draft=draft, **changes)

    def _start(self, name: str, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks[name] = task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._tasks.pop(name))
        return task

    async def _wait_for(self, name: str) -> None:
        while task := self._tasks.get(name):
            await asyncio.wait([task])
