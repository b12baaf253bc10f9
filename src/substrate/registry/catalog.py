"""The names that a node serves, and how they change while it does.

A swap makes its new version warm beside the old, and then changes one entry of a dict. A request holds the version that
it began on, so the old one is freed by whichever of them ends last.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from substrate.core.errors import RequestError, SetupError, SubstrateError, UnavailableError
from substrate.core.faults import error_for_fault, log
from substrate.core.progress import Progress
from substrate.registry.card import Card, no_such_model
from substrate.registry.listing import Listing
from substrate.registry.loader import Checked, Loader
from substrate.registry.model_list import ModelList
from substrate.registry.places import Places
from substrate.registry.residency import Residency
from substrate.registry.served import Served
from substrate.registry.storage import Storage


@dataclass(eq=False)
class Change:
    """A model that is being added or swapped."""

    name: str
    listing: Listing
    activity: str = "waiting"
    fraction: float = 0.0
    is_final: bool = False  # it is being stored, and can no longer be cancelled
    task: asyncio.Task[Served] = field(init=False)

    def progress(self, activity: str, fraction: float) -> None:
        self.activity, self.fraction = activity, fraction


def check_no_adapters(name: str, adapters: Sequence[str]) -> None:
    if adapters:
        message = f"{name} is the base of {', '.join(adapters[:20])}; remove its adapters first"
        raise RequestError(message, status=409, code="conflict")


def load_cancelled(name: str) -> RequestError:
    message = f"the load of {name} ended early: it was cancelled, the model was removed, or the server stopped"
    return RequestError(message, status=409, code="conflict")


class Catalog:
    def __init__(self, model_list: ModelList, loader: Loader, residency: Residency, storage: Storage) -> None:
        self.served: dict[str, Served] = {}
        self.changes: list[Change] = []
        self.failed: dict[str, tuple[Listing, str]] = {}  # stored models that the start could not load, and why
        self._list, self._loader, self._residency = model_list, loader, residency
        self.storage, self._stored = storage, model_list.stored()
        # What the start has still to load.
        self.expected = {**model_list.declared, **model_list.still_private, **self._stored}
        self._starting: dict[str, Change] = {}  # how far each of them has come
        # Changes build side by side, and then load one at a time: two might each hold the room that the other needs.
        self._switching = asyncio.Lock()

    @property
    def listings(self) -> dict[str, Listing]:
        """Of every name: those that are loading, have failed to, or are served."""
        listings = {each.name: each.listing for each in self.changes} | self.expected
        listings |= {name: listing for name, (listing, _) in self.failed.items()}
        return listings | {name: each.listing for name, each in self.served.items()}

    @property
    def names(self) -> Collection[str]:
        return {**self.served, **self.listings}.keys()

    def owner_of(self, name: str) -> str | None:
        listing = served.listing if (served := self.served.get(name)) else self.listings.get(name)
        return (listing.tenant or "") if listing else None

    def on_damage(self, fetch_again: Callable[[str], Awaitable[None]]) -> None:
        """It is called with the name of an evicted model that fails to load, before that is built again."""
        self._residency.fetch_again = fetch_again

    def change_of(self, name: str) -> Change | None:
        """The load that is under way: a swap's, an add's or the start's."""
        if name in self.expected:
            return self._starting.get(name) or Change(name, self.expected[name])
        return next((each for each in self.changes if each.name == name), None)

    def card(self, name: str) -> Card:
        return self.find(name).card

    def was_added(self, name: str) -> bool:
        """While an earlier run served, and not by this one's start."""
        return name in self._stored

    def is_declared(self, name: str) -> bool:
        return name in self._list.declared

    def places_of(self, name: str, listing: Listing) -> Places:
        return self._list.places_of(name, listing)

    def expect(self, name: str, listing: Listing | None) -> None:
        """Before the start: what the Grid's list has under a name, in place of what this node has."""
        self.expected.pop(name, None)
        if listing:
            self.expected[name] = self._stored[name] = listing

    def find(self, name: str) -> Served:
        if served := self.served.get(name):
            return served
        if name in self.expected or any(change.name == name for change in self.changes):
            raise UnavailableError(f"model {name!r} is still loading", code="model_loading")
        if name in self.failed:
            message = f"model {name!r} could not be loaded; `substrate models list` says why"
            raise UnavailableError(message, code="model_unavailable")
        raise no_such_model(name, self.listings)

    async def start(self, progress_of: Callable[[str], Progress], on_loaded: Callable[[], None] = lambda: None) -> None:
        """`on_loaded` is called before anybody can learn that the last model is ready."""
        async with self.storage.loading():
            await self._load_expected(progress_of)
            on_loaded()
            self._list.note_start({name: (each.listing, each.places) for name, each in self.served.items()})
            self._loader.starting, self.storage.has_started = False, True
            self._warn_of_short_contexts()

    async def _load_expected(self, progress_of: Callable[[str], Progress]) -> None:
        """Loads the bases and then the adapters. Each group's quick checks all come before its slow work."""
        for adapters in (False, True):
            all_checked: dict[Served, Checked] = {}
            for name, listing in [each for each in self.expected.items() if bool(each[1].base) == adapters]:
                with self._failing_at_start(name):
                    new = Served(name, listing, self._base_for(name, listing))
                    new.places, progress = self._list.places_of(name, listing), self._noting(new, progress_of(name))
                    with self._residency.holding(new):
                        all_checked[new] = await self._loader.check(new, None, progress, self._copies_at_start(new))
                        self._residency.hold(new)
            for new, checked in all_checked.items():
                with self._failing_at_start(new.name), contextlib.ExitStack() as stack:
                    stack.callback(self._residency.release, new)
                    await checked.build()
                    await checked.load(None)
                    self._list_now(new)

    def _copies_at_start(self, new: Served) -> Path | None:
        """A declared source is read where it lies, unless an add has copied it."""
        declared, named = self._list.declared.get(new.name), Places.of(new.listing)
        is_declared = new.name not in self._stored or (declared and Places.of(declared) == named == new.places)
        return None if is_declared else self._copies

    @property
    def _copies(self) -> Path | None:
        return self.storage.copies if self._list.copies_sources else None

    async def put(self, name: str, listing: Listing) -> Served:
        """Returns once it serves. The change goes on if its caller leaves, and comes after those asked for before."""
        self._check_started()
        if listing.tenant is None:  # a swap must not make a private model public by leaving something out
            others = self.listings.get(name), *(each.listing for each in self.changes if each.name == name)
            listing = msgspec.structs.replace(listing, tenant=next((x.tenant for x in others if x and x.tenant), None))
        earlier, change = [each.task for each in self.changes if each.name == name], Change(name, listing)
        change.task = asyncio.create_task(self._change(change, earlier))
        change.task.add_done_callback(lambda _: self._note_end(change))
        self.changes.append(change)
        await asyncio.wait([change.task])
        if change.task.cancelled():
            raise load_cancelled(name)
        return change.task.result()

    def cancel(self, name: str) -> None:
        """Its adds and swaps. A version that serves goes on."""
        for change in self.changes:
            if change.name == name and not change.is_final:
                change.task.cancel()

    async def remove(self, name: str) -> None:
        """Running requests finish."""
        self._check_started()
        self._check_no_adapters(name)
        loading = [change.task for change in self.changes if change.name == name and change.task.cancel()]
        if loading:
            await asyncio.wait(loading)
        elif name not in self.failed:
            self.find(name)
        async with self._switching:
            self._check_no_adapters(name)
            await asyncio.to_thread(self._list.remove, name)
            self.failed.pop(name, None)
            if old := self.served.pop(name, None):
                self._residency.retire(old)
        await self.storage.tidy()

    async def close(self) -> None:
        for change in self.changes:
            change.task.cancel()
        self.storage.close()
        await self._loader.close()

    def _noting(self, new: Served, show: Progress) -> Progress:
        change = self._starting[new.name] = Change(new.name, new.listing)

        def progress(activity: str, fraction: float) -> None:
            change.progress(activity, fraction)
            show(activity, fraction)

        return progress

    async def _change(self, change: Change, earlier: list[asyncio.Task[Served]]) -> Served:
        if earlier:
            await asyncio.wait(earlier)
        change.progress("reading", 0)
        async with self.storage.loading(), contextlib.AsyncExitStack() as held:
            if base := self._base_for(change.name, change.listing):
                # Its base may change until it has the lock. If none does, its check finds this work in the cache.
                await self._loader.build_adapter(Served(change.name, change.listing, base), change.progress)
                await held.enter_async_context(self._switching)
            new, checked = await self._check(change, held)
            await checked.build()
            if not base:
                await held.enter_async_context(self._switching)
            if old := self.served.get(new.name):
                held.enter_context(self._residency.holding(old))
            await checked.load(old)
            rebased = [await self._rebase(each, new, change, held) for each in self._adapters_of(new.name)]
            change.is_final = True
            await asyncio.to_thread(self._list.put, new.name, new.listing, new.places)
            for each in (new, *rebased):
                self._list_now(each)
            if not (old or base):
                self._warn_of_short_contexts()
            return new

    async def _check(self, change: Change, held: contextlib.AsyncExitStack) -> tuple[Served, Checked]:
        name, listing, old = change.name, change.listing, self.served.get(change.name)
        if old:
            listing = listing.inheriting(old.listing.pinned, old.listing.idle, old.listing.defaults)
        new = Served(name, listing, self._base_for(name, listing))
        held.enter_context(self._residency.holding(new))
        checked = await self._loader.check(new, old, change.progress, self._copies)
        if old and checked.kind != old.model.kind:
            raise SetupError(f"{name} can {old.model.kind} and this model can {checked.kind}; remove {name} first")
        return new, checked

    async def _rebase(self, old: Served, base: Served, change: Change, held: contextlib.AsyncExitStack) -> Served:
        _check_privacy(old.name, old.listing, base)
        new = Served(old.name, old.listing, base, since=old.since)
        held.enter_context(self._residency.holding(new))
        try:
            await self._loader.rebase(new, old, change.progress)
        except SetupError as error:
            raise SetupError(f"the adapter {old.name} does not fit the new {base.name}: {error.message}") from error
        return new

    def _list_now(self, new: Served) -> None:
        old, self.served[new.name], new.stage = self.served.get(new.name), new, "listed"
        self.expected.pop(new.name, None)
        self.failed.pop(new.name, None)
        if old:
            self._residency.retire(old, new)

    def _base_for(self, name: str, listing: Listing) -> Served | None:
        if not listing.base:
            return None
        if not (base := self.served.get(listing.base)) or base.base or base.name == name:
            bases = ", ".join(each.name for each in self.served.values() if each.sites and each.name != name) or "none"
            raise SetupError(
                f"{name} cannot have {listing.base!r} as its base; these can be one: {bases}", param="base"
            )
        self._check_no_adapters(name)
        _check_privacy(name, listing, base)
        return base

    def _adapters_of(self, name: str) -> list[Served]:
        return [each for each in self.served.values() if each.listing.base == name]

    def _check_no_adapters(self, name: str) -> None:
        check_no_adapters(name, [each.name for each in self._adapters_of(name)])

    def _warn_of_short_contexts(self) -> None:
        for name, each in self.served.items():
            if each.loaded and each.model.context < each.context:
                log.warning("%s: memory allows a context of %d tokens, not %d", name, each.model.context, each.context)

    def _check_started(self) -> None:
        if self._loader.starting:
            raise UnavailableError("the server is still loading its first models", code="model_loading")

    @contextlib.contextmanager
    def _failing_at_start(self, name: str) -> Iterator[None]:
        """A stored model is put right through the admin route, so neither it nor its adapters stop the server. Another
        does, with the key of the file that declares it."""
        try:
            yield
        except Exception as error:
            if name in self._stored or self.expected[name].base in self.failed:
                known = error if isinstance(error, SubstrateError) else error_for_fault("a load failed", error)
                log.error("%s is not served: %s", name, known.message)
                self.failed[name] = self.expected.pop(name), known.message
            elif isinstance(error, SetupError) and (origin := self._list.origins.get(name)):
                raise SetupError(f"{origin}.{error.param or 'source'}: {error.message}") from error
            else:
                raise

    def _note_end(self, change: Change) -> None:
        self.changes.remove(change)
        if change.task.cancelled():
            return
        if error := change.task.exception():
            log.warning("%s could not be loaded: %s", change.name, error)
        else:
            log.info("%s serves version %s", change.name, change.task.result().model.version)


def _check_privacy(name: str, adapter: Listing, base: Served) -> None:
    if (tenant := base.listing.tenant) and adapter.tenant != tenant:
        raise SetupError(f"{base.name} is private to {tenant}, so its adapter {name} must be too", param="tenant")
