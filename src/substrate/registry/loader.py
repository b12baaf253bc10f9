"""Takes a listing to a warm model, off the path of every request. Its caller holds the `Served` throughout."""

import asyncio
import dataclasses
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from substrate.backends.contract import Loadable
from substrate.backends.upstream.client import Connections, Upstream
from substrate.core.errors import SetupError, SubstrateError
from substrate.core.faults import log
from substrate.core.progress import Progress
from substrate.core.requests import Kind
from substrate.engine.loop import Worker
from substrate.frontend.relay import Relay
from substrate.registry.blueprints.adapter import AdapterBlueprint
from substrate.registry.blueprints.builder import after_building, build_again
from substrate.registry.blueprints.contract import Blueprint, Built, Footprint, version_of
from substrate.registry.blueprints.sources import Source
from substrate.registry.listing import Listing
from substrate.registry.means import Means
from substrate.registry.residency import Residency
from substrate.registry.served import Served
from substrate.registry.threads import in_thread
from substrate.tasks.adapted import AdaptedModel

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Checked:
    """A model that has passed the quick checks."""

    kind: Kind
    build: Callable[[], Awaitable[None]]  # may take minutes, and needs no room in memory
    load: Callable[[Served | None], Awaitable[None]]  # beside the version that it replaces


class Loader:
    def __init__(self, worker: Worker, residency: Residency, means: Means) -> None:
        self.starting = True  # while the server is not ready, a build need not give way, and a cached model will do
        self._worker, self._residency, self._means = worker, residency, means
        self._connections = Connections()

    async def check(self, new: Served, old: Served | None, progress: Progress) -> Checked:
        checked = await self._check_source(new, old, progress)
        if new.listing.defaults:
            new.listing.defaults.check(checked.kind)
        return checked

    async def _check_source(self, new: Served, old: Served | None, progress: Progress) -> Checked:
        if new.listing.is_upstream:
            return Checked("generate", partial(self._connect, new, progress), lambda _: asyncio.sleep(0))
        if base := new.base:

            async def build_adapter() -> None:
                new.built = await self.build_adapter(new.listing, base, progress)

            return Checked(base.model.kind, build_adapter, partial(self._adapt, new))
        source = new.source = self._source(new.listing)
        blueprint = await self._built(partial(source.read, progress), source, progress)
        assert not isinstance(blueprint, AdapterBlueprint)
        new.weights, new.sites = blueprint.weights, await in_thread(lambda: blueprint.sites)
        if new.listing.weights not in (None, new.weights):
            raise SetupError(f"{source.place} has {new.weights or 'its own'} weights; leave them out", param="weights")
        new.context, new.sampling = blueprint.context, await in_thread(lambda: blueprint.sampling)
        self._reserve(new, old, blueprint.footprint())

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
        assert new.base and old.base and isinstance(old.model, AdaptedModel)
        if new.base.sites.keys() != old.base.sites.keys():
            new.built = await self.build_adapter(new.listing, new.base, progress)
            await self._adapt(new, old)
            return
        place = new.listing.source  # an id, or the whole path of a folder that may have been deleted since
        if not place.startswith("/") or await in_thread(partial(os.path.isdir, place)):
            await build_again(self._source(new.listing, new.base))  # which checks it against the new weights
        new.built, new.footprint, new.load_ms = old.built, old.footprint, old.load_ms
        new.model = self._adapted(new, old.model.adapter)
        self._residency.room.known.add(new)

    async def close(self) -> None:
        await self._connections.close()

    def _source(self, listing: Listing, base: Served | None = None) -> Source:
        means, newest = self._means, not self.starting
        weights, draft = listing.weights or means.weights, os.fsencode(listing.draft or "")
        batch = bool(listing.batch)
        sites, place = (base.sites, os.fsencode(base.listing.source)) if base else (None, b"")
        return Source(listing.source, weights, means.threads, sites, newest, means.capability, draft, batch, place)

    async def _load(self, new: Served, blueprint: Blueprint, progress: Progress, old: Served | None) -> None:
        self._reserve(new, old, blueprint.footprint(new.built))
        new.footprint = self._residency.room.settle(new, old)
        await self._residency.load(new, partial(blueprint.load, new.built, self._residency.room.most_pages(new)))
        for index, runner in enumerate(new.runners):
            progress("warming up", index / len(new.runners))
            await self._worker.add(runner)
        progress("warming up", 1)

    async def _adapt(self, new: Served, old: Served | None) -> None:
        self._reserve(new, old, Footprint(fixed_bytes=new.built.bytes))
        await self._residency.load(new, lambda: self._adapted(new, self._means.open_adapter(new.built.files)))

    def _adapted(self, new: Served, adapter: Loadable) -> AdaptedModel:
        base = new.with_base[0].model
        assert not isinstance(base, Relay)
        new.source = self._source(new.listing, new.base)
        return AdaptedModel(base, adapter, version_of([base.version, new.built.version]), new.built.text)

    async def _connect(self, new: Served, progress: Progress) -> None:
        listing, model = new.listing, new.listing.upstream_model or new.name
        upstream = Upstream(self._connections, listing.source, model, listing.upstream_key, listing.upstream_timeout_s)
        new.model = relay = Relay(upstream, version_of([listing.source, model]), self._worker.allotments)
        new.loaded = True
        progress("measuring the upstream", 0)
        try:
            await relay.warm(patience_s=10 if self.starting else None)
        except SubstrateError as error:
            if not self.starting:
                raise SetupError(f"{listing.source}: {error.message}") from error
            log.warning("%s: %s; it is listed all the same, in case it starts later", new.name, error.message)
        progress("measuring the upstream", 1)

    def _reserve(self, new: Served, old: Served | None, footprint: Footprint) -> None:
        new.footprint = footprint
        self._residency.room.known.add(new)
        self._residency.room.check(new, old)

    async def _built(self, step: Callable[[], T], source: Source, progress: Progress) -> T:
        return await after_building(step, source, progress, gently=not self.starting)
