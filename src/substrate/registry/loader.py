"""Takes a listing to a warm model, off the path of every request. Its caller holds the `Served` throughout."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from substrate.backends.upstream.client import Connections, Upstream
from substrate.core.errors import SetupError, SubstrateError
from substrate.core.faults import log
from substrate.core.progress import Progress
from substrate.core.requests import Kind
from substrate.core.threads import in_thread
from substrate.core.versions import version_of, version_with
from substrate.models.sources import pin
from substrate.registry.blueprints.adapter import AdapterBlueprint
from substrate.registry.blueprints.builder import Work, after_building
from substrate.registry.blueprints.contract import Blueprint, Footprint
from substrate.registry.blueprints.drafted import blaming_the_draft
from substrate.registry.blueprints.foreign import BorrowingFootprint
from substrate.registry.blueprints.sources import Source
from substrate.registry.blueprints.targets import target_for
from substrate.registry.devices import Devices
from substrate.registry.places import Places, keep
from substrate.registry.residency import Residency
from substrate.registry.served import Destination, Served, UpstreamModel
from substrate.store.cache import noting_entries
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

    async def check(self, new: Served, old: Served | None, progress: Progress, copies: Path | None = None) -> Checked:
        """With `copies`, its files on this machine are copied there, and it is built from the copy."""
        checked = await self._check(new, old, progress)

        async def build() -> None:
            nonlocal checked
            with _as_listed(new):
                if copies and await self._keep(new, copies, progress):
                    kind, checked = checked.kind, await self._check(new, old, progress)
                    if checked.kind != kind:
                        raise SetupError(f"{new.listing.source} changed while it was being read; add it again")
                await checked.build()

        async def load(old: Served | None) -> None:
            with _as_listed(new):
                await checked.load(old)

        return Checked(checked.kind, build, load)

    async def _check(self, new: Served, old: Served | None, progress: Progress) -> Checked:
        if new.listing.is_upstream:
            checked = Checked("generate", partial(self._connect, new, progress), lambda _: asyncio.sleep(0))
        else:
            with _as_listed(new):
                await self._pin(new)
                checked = await self._check_source(new, old, progress)
        if new.listing.defaults:
            new.listing.defaults.check(checked.kind)
        return checked

    async def _check_source(self, new: Served, old: Served | None, progress: Progress) -> Checked:
        new.destination = self._engines
        if base := new.base:
            new.engines = base.engines
            return Checked(base.model.kind, partial(self.build_adapter, new, progress), partial(self._adapt, new))
        source = new.source = self._source(new)
        blueprint = await self._built(new, partial(source.read, progress), Work(source, builds=False), progress)
        assert not isinstance(blueprint, AdapterBlueprint)
        is_foreign = isinstance(footprint := blueprint.footprint(), BorrowingFootprint)
        devices, listing = self._devices, new.listing
        new.engines = [devices.for_foreign(listing)] if is_foreign else devices.for_compiled(listing, source.place)
        new.weights, new.sites = blueprint.weights, await in_thread(lambda: blueprint.sites)
        if listing.weights not in (None, new.weights):
            raise SetupError(f"{source.place} has {new.weights or 'its own'} weights; leave them out", param="weights")
        if listing.batch is not None and blueprint.kind != "infer":
            raise SetupError("only an .onnx file takes batch", param="batch")
        if listing.image_size and blueprint.kind != "detect":
            raise SetupError("only a detector takes image_size", param="image_size")
        new.context, new.sampling = blueprint.context, await in_thread(lambda: blueprint.sampling)
        self._reserve(new, old, footprint)

        async def build() -> None:
            new.built = await self._built(new, partial(blueprint.build, progress), Work(source), progress)

        return Checked(blueprint.kind, build, partial(self._load, new, blueprint, progress))

    async def build_adapter(self, new: Served, progress: Progress) -> None:
        assert new.base
        if not new.base.sites:
            message = f"{new.base.name} takes no adapters: it is not a compiled text, image or speech model"
            raise SetupError(message, param="base")
        with _as_listed(new):
            source = self._source(new)
            new.built = await self._built(new, lambda: source.read(progress).build(progress), Work(source), progress)

    async def rebase(self, new: Served, old: Served, progress: Progress) -> None:
        """Gives an adapter the new version of its base. Its files fit that as they are, if the layers are the same."""
        assert new.base and old.base
        new.destination, new.engines, new.places = self._engines, new.base.engines, old.places
        fits = new.base.sites.keys() == old.base.sites.keys() and new.engines == old.engines
        place = new.places.source  # that of a declared adapter may have been deleted since
        if not (fits and place.startswith("/")) or await in_thread(partial(os.path.isdir, place)):
            await self.build_adapter(new, progress)  # which checks it against the new weights
        if not fits:
            await self._adapt(new, old)
            return
        new.built, new.footprint, new.load_ms = old.built, old.footprint, old.load_ms
        new.model, new.in_engines, new.cache_entries = self._adapted(new), old.in_engines, old.cache_entries
        self._residency.budget_of(new).known.add(new)

    async def close(self) -> None:
        await self._connections.close()

    async def _pin(self, new: Served) -> None:
        (source, draft), newest = new.places, not self.starting
        source = await in_thread(lambda: pin(source, newest))
        with blaming_the_draft():
            new.places = Places(source, draft and await in_thread(lambda: pin(draft, newest)))

    async def _keep(self, new: Served, copies: Path, progress: Progress) -> bool:
        """Whether any of its files have a new place. A start goes on without a copy that it has no room for."""
        before, kept = new.places, {}
        for place in (x for x in before if x and x.startswith("/")):
            step, work = partial(keep, place, copies, progress), Work(Source(place), copies=os.fsencode(copies))
            try:
                kept[place] = await self._built(new, step, work, progress)
            except SetupError as error:
                if not (self.starting and error.code == "storage_failed"):
                    raise
                log.warning("%s: %s; it is served from where it lies", new.name, error.message)
        new.places = before.mapped(lambda place: kept.get(place, place))
        return new.places != before

    def _source(self, served: Served) -> Source:
        devices, listing, base, (place, draft) = self._devices, served.listing, served.base, served.places
        return Source(
            place,
            listing.weights or devices.weights,
            threads=devices.for_foreign(listing).device.threads,
            base_sites=base.sites if base else None,
            newest=not self.starting,
            capability=(base.engines if base else devices.for_compiled(listing, place))[0].hardware.capability,
            draft=os.fsencode(draft or ""),
            batch=bool(listing.batch),
            image_size=listing.image_size,
            base=(os.fsencode(base.listing.source), os.fsencode(base.places.source)) if base else (b"", b""),
        )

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
        new.source = self._source(new)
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

    async def _built(self, new: Served, step: Callable[[], T], work: Work, progress: Progress) -> T:
        def noted() -> T:
            with noting_entries(entries):
                return step()

        entries = set[str]()
        result = await after_building(noted, work, progress, gently=not self.starting)
        new.cache_entries |= entries
        return result


@contextlib.contextmanager
def _as_listed(served: Served) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        error.message = served.places.renaming(error.message, Places.of(served.listing))
        raise
