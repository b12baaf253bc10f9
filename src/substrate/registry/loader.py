"""Takes a listing to a warm model, off the path of every request. Its caller holds the `Served` throughout."""

import asyncio
import dataclasses
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from substrate.backends.upstream.client import Connections, Upstream
from substrate.core.errors import SetupError, SubstrateError
from substrate.core.faults import log
from substrate.core.progress import Progress
from substrate.core.requests import Kind
from substrate.core.threads import in_thread
from substrate.core.versions import version_of, version_with
from substrate.registry.blueprints.adapter import AdapterBlueprint
from substrate.registry.blueprints.builder import after_building, build_again
from substrate.registry.blueprints.contract import Blueprint, Built, Footprint
from substrate.registry.blueprints.foreign import BorrowingFootprint
from substrate.registry.blueprints.sources import Source
from substrate.registry.blueprints.targets import target_for
from substrate.registry.devices import Devices
from substrate.registry.listing import Listing
from substrate.registry.residency import Residency
from substrate.registry.served import Destination, Served, UpstreamModel
from substrate.tasks.adapted import AdaptedModel
from substrate.tasks.contract import Model

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Checked:
    """A model that has passed the quick checks."""

    kind: Kind
    build: Callable[[], Awaitable[None]]  # may take minutes, and needs no room in memory
    load: Callable[[Served | None], Awaitable[None]]  # beside the version that it replaces


class Loader:
    def __init__(
        self,
        devices: Devices,
        residency: Residency,
        engines: Destination,
        relay_for: Callable[[Upstream, str], UpstreamModel],
    ) -> None:
        self.starting = True  # while the server is not ready, a build need not give way, and a cached model will do
        self._devices, self._residency, self._engines, self._relay_for = devices, residency, engines, relay_for
        self._connections = Connections()

    async def check(self, new: Served, old: Served | None, progress: Progress) -> Checked:
        checked = await self._check_source(new, old, progress)
        if new.listing.defaults:
            new.listing.defaults.check(checked.kind)
        return checked

    async def _check_source(self, new: Served, old: Served | None, progress: Progress) -> Checked:
        if new.listing.is_upstream:
            return Checked("generate", partial(self._connect, new, progress), lambda _: asyncio.sleep(0))
        new.destination = self._engines
        if base := new.base:
            new.engines = base.engines

            async def build_adapter() -> None:
                new.built = await self.build_adapter(new.listing, base, progress)

            return Checked(base.model.kind, build_adapter, partial(self._adapt, new))
        source = new.source = self._source(new.listing)
        blueprint = await self._built(partial(source.read, progress), source, progress)
        assert not isinstance(blueprint, AdapterBlueprint)
        is_foreign = isinstance(footprint := blueprint.footprint(), BorrowingFootprint)
        new.engines = (
            [self._devices.for_foreign(new.listing)] if is_foreign else self._devices.for_compiled(new.listing)
        )
        new.weights, new.sites = blueprint.weights, await in_thread(lambda: blueprint.sites)
        if new.listing.weights not in (None, new.weights):
            raise SetupError(f"{source.place} has {new.weights or 'its own'} weights; leave them out", param="weights")
        new.context, new.sampling = blueprint.context, await in_thread(lambda: blueprint.sampling)
        self._reserve(new, old, footprint)

        async def build() -> None:
            new.built = await self._built(partial(blueprint.build, progress), source, progress)

        return Checked(blueprint.kind, build, partial(self._load, new, blueprint, progress))

    async def build_adapter(self, listing: Listing, base: Served, progress: Progress) -> Built:
        if not base.sites:
            message = f"{base.name} takes no adapters: it is not a compiled text, image or speech model"
            raise SetupError(message, param="base")
        source = self._source(listing, base)
        return await self._built(lambda: source.read(progress).build(progress), source, progress)

    async def rebase(self, new: Served, old: Served, progress: Progress) -> None:
        """Gives an adapter the new version of its base. Its files fit that as they are, if the layers are the same."""
        assert new.base and old.base
        new.destination, new.engines = self._engines, new.base.engines
        if new.base.sites.keys() != old.base.sites.keys() or new.engines != old.engines:
            new.built = await self.build_adapter(new.listing, new.base, progress)
            await self._adapt(new, old)
            return
        place = new.listing.source  # an id, or the whole path of a folder that may have been deleted since
        if not place.startswith("/") or await in_thread(partial(os.path.isdir, place)):
            await build_again(self._source(new.listing, new.base))  # which checks it against the new weights
        new.built, new.footprint, new.load_ms = old.built, old.footprint, old.load_ms
        new.model, new.in_engines = self._adapted(new), old.in_engines
        self._residency.budget_of(new).known.add(new)

    async def close(self) -> None:
        await self._connections.close()

    def _source(self, listing: Listing, base: Served | None = None) -> Source:
        devices, newest = self._devices, not self.starting
        weights, draft = listing.weights or devices.weights, os.fsencode(listing.draft or "")
        threads = devices.for_foreign(listing).device.threads
        capability = (base.engines if base else devices.for_compiled(listing))[0].hardware.capability
        sites, place = (base.sites, os.fsencode(base.listing.source)) if base else (None, b"")
        return Source(listing.source, weights, threads, sites, newest, capability, draft, bool(listing.batch), place)

    async def _load(self, new: Served, blueprint: Blueprint, progress: Progress, old: Served | None) -> None:
        self._reserve(new, old, blueprint.footprint(new.built))
        new.footprint = (budget := self._residency.budget_of(new)).settle(new, old if old in budget.known else None)
        new.on_warming = partial(progress, "warming up", 0)
        await self._residency.load(new, partial(blueprint.load, new.built, budget.most_pages(new) // len(new.engines)))
        progress("warming up", 1)

    async def _adapt(self, new: Served, old: Served | None) -> None:
        self._reserve(new, old, Footprint(fixed_bytes=new.built.bytes, mapped_bytes=new.built.bytes))
        await self._residency.load(new, partial(self._adapted, new))

    def _adapted(self, new: Served) -> AdaptedModel:
        base = new.with_base[0].model
        assert isinstance(base, Model)
        new.source = self._source(new.listing, new.base)
        adapter = target_for(new.source.capability).adapter(new.built.files)
        return AdaptedModel(base, adapter, version_with(base.version, new.built.version.encode()), new.built.text)

    async def _connect(self, new: Served, progress: Progress) -> None:
        listing, model = new.listing, new.listing.upstream_model or new.name
        upstream = Upstream(self._connections, listing.source, model, listing.upstream_key, listing.upstream_timeout_s)
        new.model = new.destination = relay = self._relay_for(upstream, version_of([listing.source, model]))
        progress("measuring the upstream", 0)
        try:
            await relay.warm(patience_s=10 if self.starting else None)
        except SubstrateError as error:
            if not self.starting:
                raise SetupError(f"{listing.source}: {error.message}") from error
            log.warning("%s: %s; it is listed all the same, in case it starts later", new.name, error.message)
        progress("measuring the upstream", 1)

    def _reserve(self, new: Served, old: Served | None, footprint: Footprint) -> None:
        new.footprint, budget = footprint.in_each_of(len(new.engines)), self._residency.budget_of(new)
        budget.known.add(new)
        budget.check(new, old if old in budget.known else None)

    async def _built(self, step: Callable[[], T], source: Source, progress: Progress) -> T:
        return await after_building(step, source, progress, gently=not self.starting)
