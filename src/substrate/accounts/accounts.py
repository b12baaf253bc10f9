"""The parts of the accounts, over one file, and the task that keeps that file and memory in step."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from substrate.accounts.audit import Audit, prune_denials
from substrate.accounts.book import Book
from substrate.accounts.contents import Contents
from substrate.accounts.limits import Allowance, Tab
from substrate.accounts.meter import Meter
from substrate.accounts.records import Key
from substrate.accounts.register import Register
from substrate.core.clock import now_ms
from substrate.core.errors import UnavailableError
from substrate.core.faults import log
from substrate.store.database import read_sql
from substrate.store.sharing import SHARING_1
from substrate.store.store import Schema, Store

_SCHEMA = Schema("accounts", [SHARING_1 + read_sql(__package__, "accounts_1")], durable=True)
_FLUSH_S = 0.04  # with the time of a commit, what a killed process can lose of the meter; that is promised to be 0.1 s
_STALE_S = 1.0  # for so long, a change by another server that shares the file may go unseen


class Accounts:
    def __init__(self, register: Register, meter: Meter, audit: Audit, contents: Contents) -> None:
        self.register, self.meter, self.audit, self.contents = register, meter, audit, contents
        self.stores = meter.store, contents.store
        self._allowances: dict[str, Allowance] = defaultdict(Allowance)  # by key
        self.on_use: Callable[[str, int, int], None] | None = None  # hears what a key takes of its rate limits
        self._stirred, self._refreshed = asyncio.Event(), time.monotonic()

    def tab_for(self, key: Key) -> Tab:
        return Tab(now_ms(), key, self._allowances[key.id], self.meter.spent, self.register.prices, self.on_use)

    def note_use_elsewhere(self, id: str, requests: int, tokens: int) -> None:
        if key := self.register.keys.get(id):
            self._allowances[id].add(now_ms(), key, requests, tokens)

    def stir(self) -> None:
        """There may be something to store. The task sleeps until then, so that an idle server does."""
        self._stirred.set()

    def catch_up(self) -> None:
        """Before a key is checked. It reads the file only after a lull, since the task does on a busy server."""
        self.stir()
        if time.monotonic() - self._refreshed > _STALE_S:
            self._refreshed = time.monotonic()
            with contextlib.suppress(UnavailableError):  # what is in memory serves meanwhile
                self.register.book.refresh_now()

    async def flush(self) -> None:
        """What a failing disk does not take goes on waiting."""
        await self.meter.unstored.flush()
        await self.audit.unstored_denials.flush()

    async def keep_in_step(self, closing: asyncio.Event) -> None:
        is_last = False
        while not is_last:
            await self._stirred.wait()
            await asyncio.sleep(_FLUSH_S)
            self._stirred.clear()
            is_last = closing.is_set()
            await self.flush()
            if self.meter.unstored or self.audit.unstored_denials:
                self.stir()
            if time.monotonic() - self._refreshed > _STALE_S / 2:
                self._refreshed = time.monotonic()
                with contextlib.suppress(UnavailableError):
                    await self.register.book.refresh()


@contextlib.asynccontextmanager
async def open_accounts(
    data_dir: Path, admin_key: str, open_book: Callable[[Store], Book] = Book
) -> AsyncIterator[Accounts]:
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(Store(data_dir / "accounts.sqlite", _SCHEMA, prune_denials)))
        register, closing = Register(open_book(store), admin_key), asyncio.Event()
        contents = stack.enter_context(contextlib.closing(Contents(data_dir / "contents.sqlite", register.book)))
        accounts = Accounts(register, Meter(store), Audit(store), contents)
        task = asyncio.create_task(accounts.keep_in_step(closing))
        try:
            yield accounts
        finally:
            closing.set()
            accounts.stir()
            await task
            if accounts.meter.unstored:
                log.error("the usage of %d requests could not be stored", store.arrears[Meter.name].waiting)
            if denials := len(accounts.audit.unstored_denials):
                log.error("%d denials of the audit log could not be stored", denials)
