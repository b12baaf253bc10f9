"""Which models are in memory. A pinned one stays. Another leaves when it is the least recently used and its room is
needed, or after its idle time, and comes back with its next request. An engine that has died gets its own back."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

from substrate.backends.onnx.messages import Signature
from substrate.core.clock import now_ms
from substrate.core.errors import SetupError, SubstrateError, UnavailableError
from substrate.core.faults import log
from substrate.core.threads import in_thread
from substrate.engine import protocol
from substrate.engine.process import EngineProcess, crashed
from substrate.ipc.parcels import pack
from substrate.registry.blueprints.builder import build_again
from substrate.registry.devices import Devices
from substrate.registry.memory import MemoryBudget
from substrate.registry.served import Served
from substrate.store.cache import is_undamaged
from substrate.tasks.contract import Model

PATIENCE_S = 60.0  # for busy models to make room
_CAUTION = 1.5  # times its last load, since the request must also run, and the disk may be slower this time


class Residency:
    def __init__(self, devices: Devices) -> None:
        self._budgets = devices.budgets
        self._tasks: set[asyncio.Task[None]] = set()
        self._unloading: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        # A Grid sets this, to replace the damaged files of a model's source.
        self.fetch_again: Callable[[str], Awaitable[None]] = lambda _: asyncio.sleep(0)
        self.on_freed: Callable[[], None] = lambda: None  # of any version
        for engine in devices.engines:
            engine.on_death = self._refill

    @property
    def known(self) -> set[Served]:
        return {each for budget in self._budgets.values() for each in budget.known}

    def budget_of(self, served: Served | None = None) -> MemoryBudget:
        """By default, that of the device which takes most models."""
        return self._budgets[served.engines[0] if served and served.engines else next(iter(self._budgets))]

    def hold(self, served: Served) -> None:
        for each in served.with_base:
            each.holders += 1
            if each.idle_timer:
                each.idle_timer.cancel()

    def release(self, served: Served) -> None:
        """The last holder of a version that is not listed frees it."""
        for each in reversed(served.with_base):
            each.holders, each.used_ms = each.holders - 1, now_ms()
            if each.holders:
                continue
            if each.stage != "listed":
                self._free(each)
            elif idle_s := each.listing.idle_s:
                each.idle_timer = asyncio.get_running_loop().call_later(idle_s, self._evict_if_unpinned, each)
            self._changed.set()

    @contextlib.contextmanager
    def holding(self, served: Served) -> Iterator[None]:
        self.hold(served)
        try:
            yield
        finally:
            self.release(served)

    def retire(self, old: Served, successor: Served | None = None) -> None:
        """An adapter that only changes its base keeps its files, so it stays as resident as it was."""
        with self.holding(old):
            old.stage, budget = "outgoing", self.budget_of(old)
            if successor and successor.in_engines is old.in_engines and old in budget.resident:
                budget.resident = budget.resident - {old} | {successor}
            self._share(budget)

    def is_squeezed(self, served: Served) -> bool:
        """Whether its context is short, and a swap that holds two versions in memory has a part in that."""
        base = served.with_base[0]
        return base.model.context < base.context and any(x.stage != "listed" for x in self.budget_of(base).resident)

    async def load(self, served: Served, make_model: Callable[[], Model] | None = None) -> None:
        """For a holder. The load goes on if that gives up."""
        for load in self._begin(served, make_model):
            await asyncio.shield(load)

    def begin_loading(self, served: Served) -> float:
        """Returns a high estimate of the milliseconds that it will take."""
        missing = [each for each in served.with_base if not each.loaded]
        wait_ms = _CAUTION * sum(each.load_ms if each.in_engines.warm else each.open_ms for each in missing)
        could_fit = self._could_fit(missing or [served])
        self._begin(served)
        return wait_ms if could_fit else max(wait_ms, PATIENCE_S * 1000)

    def allow(self, served: Served, pages: int) -> None:
        """Its engines get equal parts of them."""
        if (pages := pages // len(served.engines)) != served.pages:
            served.pages = pages
            for engine in served.in_engines.opened:
                engine.send(protocol.Allow(served.in_engines.number, pages))
        if isinstance(model := getattr(served, "model", None), Model):
            model.allow(pages)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _begin(self, served: Served, make_model: Callable[[], Model] | None = None) -> list[asyncio.Task[None]]:
        for each in served.with_base:
            if not each.loading and len(each.in_engines.ready) < len(each.engines):
                self.hold(each)
                each.loading = asyncio.create_task(self._load(each, make_model if each is served else None))
                each.loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody may wait
        return [each.loading for each in served.with_base if each.loading]

    async def _load(self, served: Served, make_model: Callable[[], Model] | None) -> None:
        try:
            await self._make_room(served)
            if self._unloading:
                await asyncio.wait(self._unloading)
            if make_model:
                served.model = await in_thread(make_model)
                self._share(self.budget_of(served))
            missing = [each for each in served.engines if each not in served.in_engines.ready]
            loads = (self._load_on(each, served, is_first=bool(make_model)) for each in missing)
            errors = list(filter(None, await asyncio.gather(*loads, return_exceptions=True)))
            if errors and (make_model or not served.loaded):
                raise errors[0]
        except Exception as error:
            if served.stage == "listed" and isinstance(error, SetupError):
                log.error("%s cannot be loaded again: %s", served.name, error.message)
            self._evict(served)
            raise
        finally:
            served.loading = None
            self.release(served)

    async def _load_on(self, engine: EngineProcess, served: Served, is_first: bool) -> None:
        started_ms = now_ms()
        await engine.started()
        try:
            await self._load_once(engine, served, is_first, started_ms)
        except SetupError:
            if is_first or not served.source:
                raise
            # Its files may have been damaged while it was evicted.
            await self.fetch_again(served.name)
            await build_again(served.source)
            await self._load_once(engine, served, is_first, now_ms())

    async def _load_once(self, engine: EngineProcess, served: Served, is_first: bool, started_ms: float) -> None:
        model, state, run, recipe = served.model, served.in_engines, engine.run, None
        assert isinstance(model, Model)
        if engine not in state.opened:
            if not (is_first or await in_thread(lambda: all(map(is_undamaged, served.built.files.values())))):
                raise SetupError(f"the files of {served.name} in the cache are damaged")
            recipe = await in_thread(lambda: pack(model.in_engine))
        if engine.run != run:  # what is known of it is out of date
            raise crashed()
        loading_ms = now_ms()
        signatures = await engine.ask(lambda number: protocol.Load(number, state.number, recipe), list[Signature])
        served.load_ms = now_ms() - loading_ms
        model.note_loaded(signatures)
        state.opened_in[engine] = run
        engine.send(protocol.Allow(state.number, served.pages))
        if engine not in state.warm:
            if on_warming := served.on_warming:
                served.on_warming = None
                on_warming()
            if not served.base:
                await engine.ask(lambda number: protocol.Warm(number, state.number), type(None))
            state.warm_in[engine], served.open_ms = run, now_ms() - started_ms
        state.ready_in[engine] = run

    def _refill(self, engine: EngineProcess) -> None:
        """One at a time, so that a model which ends its engine as it loads takes no other with it."""

        async def refill() -> None:
            for served in sorted(self._budgets[engine].resident, key=lambda each: (bool(each.base), -each.used_ms)):
                if engine in served.engines and served.stage == "listed" and served in self._budgets[engine].resident:
                    with contextlib.suppress(SubstrateError), self.holding(served):
                        await engine.started()
                        if served.loading:  # which began before this engine was missed
                            await asyncio.wait([served.loading])
                        await self.load(served)

        self._tasks.add(task := asyncio.create_task(refill()))
        task.add_done_callback(self._tasks.discard)

    async def _make_room(self, served: Served) -> None:
        if served in (budget := self.budget_of(served)).resident:
            return
        try:
            async with asyncio.timeout(PATIENCE_S):
                while not self._could_fit([served]):
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            message = f"there is no room for model {served.name!r} while the others are busy; try again shortly"
            raise UnavailableError(message, code="overloaded") from None
        for idle in sorted(budget.evictable(), key=lambda each: each.used_ms):
            if budget.fits({*budget.resident, served}, fairly=True):
                break
            self._evict(idle)
        budget.resident.add(served)
        self._share(budget)

    def _could_fit(self, models: Sequence[Served]) -> bool:
        budget = self.budget_of(models[0])
        return budget.fits(budget.resident - budget.evictable() | {*models})

    def _evict_if_unpinned(self, served: Served) -> None:
        if served in self.budget_of(served).evictable():
            self._evict(served)

    def _evict(self, served: Served) -> None:
        if served in (budget := self.budget_of(served)).resident:
            budget.resident.remove(served)
            self._unload(served, forget=False)
            self._share(budget)

    def _free(self, served: Served) -> None:
        (budget := self.budget_of(served)).known.discard(served)
        if all(each.in_engines is not served.in_engines for each in budget.known):
            self._unload(served, forget=True)
        budget.resident.discard(served)
        self._share(budget)
        self.on_freed()

    def _unload(self, served: Served, forget: bool) -> None:
        state, served.pages = served.in_engines, 0
        state.ready_in.clear()
        for engine in state.opened:
            unloading = engine.ask(lambda number: protocol.Unload(number, state.number, forget), type(None))
            self._unloading.add(unloading)
            unloading.add_done_callback(self._unloading.discard)

    def _share(self, budget: MemoryBudget) -> None:
        for served, pages in budget.share(budget.resident).items():
            self.allow(served, pages)
