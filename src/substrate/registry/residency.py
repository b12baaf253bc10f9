"""Which models are in memory. A pinned one stays. Another leaves when it is the least recently used and its room is
needed, or after its idle time, and comes back with its next request."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from substrate.backends.contract import Loadable
from substrate.backends.cpu.memory import trim_heap
from substrate.core.clock import now_ms
from substrate.core.errors import SetupError, UnavailableError
from substrate.core.faults import log
from substrate.engine.loop import Worker
from substrate.frontend import promises
from substrate.frontend.call import Call
from substrate.registry.blueprints.builder import build_again
from substrate.registry.memory import MemoryBudget
from substrate.registry.served import Served
from substrate.registry.threads import in_thread
from substrate.tasks.contract import Model

PATIENCE_S = 60.0  # for busy models to make room
_CAUTION = 1.5  # times its last load, since the request must also run, and the disk may be slower this time


class Residency:
    def __init__(self, worker: Worker, memory: int) -> None:
        self.room, self._worker = MemoryBudget(memory), worker
        self._resident: set[Served] = set()  # or being loaded
        self._unloading: set[asyncio.Future[None]] = set()
        self._changed = asyncio.Event()
        # A Grid sets this, to replace the damaged files of a model's source.
        self.fetch_again: Callable[[str], Awaitable[None]] = lambda _: asyncio.sleep(0)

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
            old.stage = "outgoing"
            if successor and successor.base and old.loaded and successor.parts == old.parts:
                self._resident = self._resident - {old} | {successor}
                successor.loaded = True
            self._share()

    def is_squeezed(self, served: Served) -> bool:
        """Whether its context is short, and a swap that holds two versions in memory has a part in that."""
        base = served.with_base[0]
        return base.model.context < base.context and any(each.stage != "listed" for each in self._resident)

    async def load(self, served: Served, make_model: Callable[[], Model] | None = None) -> None:
        """For a holder. The load goes on if that gives up."""
        for load in self._begin(served, make_model):
            await asyncio.shield(load)

    async def bring_back(self, served: Served, answer: Call[Any]) -> None:
        """A request whose budget cannot cover the load is refused, and starts it all the same."""
        missing = [each for each in served.with_base if not each.loaded]
        wait_ms = _CAUTION * sum(each.load_ms for each in missing)
        wait_ms = wait_ms if self._could_fit(missing) else max(wait_ms, PATIENCE_S * 1000)
        self._begin(served)
        if (due_ms := promises.last_moment_ms(answer)) and now_ms() + wait_ms > due_ms:
            raise promises.not_resident(served.name, wait_ms, answer)
        try:
            async with promises.in_time(answer, f"loading {served.name!r}"):
                await self.load(served)
        except SetupError:
            message = f"model {served.name!r} could not be loaded again; the server's log says why"
            raise UnavailableError(message, code="model_unavailable") from None

    def _begin(self, served: Served, make_model: Callable[[], Model] | None = None) -> list[asyncio.Task[None]]:
        for each in served.with_base:
            if not (each.loaded or each.loading):
                self.hold(each)
                each.loading = asyncio.create_task(self._load(each, make_model if each is served else None))
                each.loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody may wait
        return [each.loading for each in served.with_base if each.loading]

    async def _load(self, served: Served, make_model: Callable[[], Model] | None) -> None:
        def load() -> float:
            started_ms = now_ms()
            if make_model:
                served.model = make_model()
            for part in served.parts:
                part.load()
            return now_ms() - started_ms

        try:
            await self._make_room(served)
            await asyncio.gather(*self._unloading)
            try:
                served.load_ms = await in_thread(load)
            except SetupError:
                if make_model or not served.source:
                    raise
                # Its files may have been damaged while it was evicted.
                await self.fetch_again(served.name)
                await build_again(served.source)
                served.load_ms = await in_thread(load)
            served.loaded = True
            self._share()
        except Exception as error:
            if served.stage == "listed" and isinstance(error, SetupError):
                log.error("%s cannot be loaded again: %s", served.name, error.message)
            self._evict(served)
            raise
        finally:
            served.loading = None
            self.release(served)

    async def _make_room(self, served: Served) -> None:
        try:
            async with asyncio.timeout(PATIENCE_S):
                while not self._could_fit([served]):
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            message = f"there is no room for model {served.name!r} while the others are busy; try again shortly"
            raise UnavailableError(message, code="overloaded") from None
        for idle in sorted(self._evictable(), key=lambda each: each.used_ms):
            if self.room.fits({*self._resident, served}, fairly=True):
                break
            self._evict(idle)
        self._resident.add(served)
        self._share()

    def _could_fit(self, models: Sequence[Served]) -> bool:
        return self.room.fits(self._resident - self._evictable() | {*models})

    def _evictable(self) -> set[Served]:
        return {each for each in self._resident if not each.holders} - self.room.pinned()

    def _evict_if_unpinned(self, served: Served) -> None:
        if served in self._evictable():
            self._evict(served)

    def _evict(self, served: Served) -> None:
        if served not in self._resident:
            return
        self._resident.remove(served)
        served.loaded = False
        self._worker.stop_probing()
        for runner in served.runners:
            runner.allow(0)
        self._unload(served.parts)
        self._share()

    def _free(self, served: Served) -> None:
        self._evict(served)
        self.room.known.discard(served)
        for runner in served.runners:
            self._worker.remove(runner)
        self._share()

    def _unload(self, parts: Sequence[Loadable]) -> None:
        def unload() -> None:
            for part in parts:
                part.unload()
            trim_heap()

        self._unloading.add(unloading := in_thread(unload))
        unloading.add_done_callback(self._unloading.discard)

    def _share(self) -> None:
        for served, pages in self.room.share(self._resident).items():
            if served.loaded:
                served.runners[0].allow(pages)
