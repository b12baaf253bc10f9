"""Keeps the disk from filling: it deletes the copies that no model needs, and holds the cache to its limit."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from pathlib import Path

from substrate.core.faults import log
from substrate.core.locks import alone_in, working_in
from substrate.core.threads import in_thread
from substrate.registry.places import delete_copies
from substrate.registry.served import Served
from substrate.store import pruning
from substrate.store.backup import COPIES

_RETRY_S = 5.0  # while a load, or a backup, is under way


class Storage:
    def __init__(
        self,
        data_dir: Path,
        cache_bytes: int,
        versions: Callable[[], Collection[Served]],
        stored_places: Callable[[], Iterable[str]],
    ) -> None:
        """`versions` gives all that are served or still have requests. A stored model may have failed to load."""
        self.copies, self._cache_bytes = data_dir.absolute() / COPIES, cache_bytes
        self._versions, self._stored_places = versions, stored_places
        self._claim, self._one_at_a_time = pruning.Claim(data_dir.absolute()), asyncio.Lock()
        self._later: asyncio.Task[None] | None = None
        self.has_started = False  # until then, not all that is needed is known

    @contextlib.asynccontextmanager
    async def loading(self) -> AsyncIterator[None]:
        """Meanwhile no process deletes anything. What it has listed is claimed before that ends."""
        with contextlib.ExitStack() as stack:
            await in_thread(lambda: [stack.enter_context(x) for x in (pruning.building(), working_in(self.copies))])
            try:
                yield
            except BaseException:
                self.tidy_soon()
                raise
            async with self._one_at_a_time:
                await self._renew_claim()
        await self.tidy()

    async def tidy(self) -> None:
        async with self._one_at_a_time:
            if not self.has_started:
                return
            try:
                is_done = await self._delete_copies()
                await self._renew_claim()
                is_done &= await in_thread(lambda: pruning.trim(self._cache_bytes))
            except OSError as error:
                log.warning("files that no model needs could not be deleted: %s", error)
                return
        if not is_done:
            self.tidy_soon(_RETRY_S)

    def tidy_soon(self, delay_s: float = 0.1) -> None:
        async def later() -> None:
            await asyncio.sleep(delay_s)
            self._later = None
            await self.tidy()

        if self.has_started:
            self._later = self._later or asyncio.create_task(later())

    def close(self) -> None:
        self.has_started = False
        if self._later:
            self._later.cancel()
        self._claim.close()

    async def _delete_copies(self) -> bool:
        with alone_in(self.copies) as is_alone:
            if is_alone:
                needed = {*self._stored_places(), *(x for each in self._versions() for x in each.places if x)}
                await in_thread(lambda: delete_copies(self.copies, needed))
            return is_alone

    async def _renew_claim(self) -> None:
        entries = defaultdict[str, set[str]](set)
        for each in self._versions():
            entries[each.name] |= each.cache_entries
        if self.has_started:
            await in_thread(lambda: self._claim.write(entries))
