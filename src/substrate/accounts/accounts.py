"""The parts of the accounts, over one file, and the task that stores usage and denials in it."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from substrate.accounts.audit import Audit, Entry, prune_denials
from substrate.accounts.contents import Contents
from substrate.accounts.limits import Allowance
from substrate.accounts.meter import Meter
from substrate.accounts.record_store import RecordStore
from substrate.accounts.register import Register
from substrate.accounts.usage_store import UsageStore
from substrate.core.clock import now_ms
from substrate.core.faults import log
from substrate.store.database import read_sql
from substrate.store.sharing import SHARING_1
from substrate.store.shipping import Shipper
from substrate.store.store import Schema, Store

_SCHEMA = Schema("accounts", [SHARING_1 + read_sql(__package__, "accounts_1")], durable=True)
_FLUSH_S = 0.04  # with the time of a commit, what a killed process can lose of the meter; that is promised to be 0.1 s


class Accounts:
    def __init__(self, register: Register, meter: Meter, audit: Audit, contents: Contents) -> None:
        self.register, self.meter, self.audit, self.contents = register, meter, audit, contents
        self.usage: Meter | UsageStore = meter  # which answers questions about it
        self.stores = meter.store, contents.store
        self.on_use: Callable[[str, int, int], None] = lambda *_: None  # hears what a key takes of its rate limits
        self.allowances = defaultdict[str, Allowance](lambda: Allowance(meter.spent, self._note_use))  # by key
        self._has_news = asyncio.Event()

    def ship_usage(self, shipper: Shipper) -> None:
        self.usage = UsageStore(shipper.clickhouse, self.meter)
        shipper.tables.insert(0, self.usage)  # a backlog of traces must not hold up the caps

    def note_use_elsewhere(self, id: str, requests: int, tokens: int) -> None:
        if key := self.register.keys.get(id):
            self.allowances[id].add(now_ms(), key, requests, tokens)

    def _note_use(self, id: str, requests: int, tokens: int) -> None:
        self.on_use(id, requests, tokens)

    def note_denial(self, entry: Entry) -> None:
        self.audit.add_denial(entry)
        self.store_soon()

    def store_soon(self) -> None:
        """There may be something to store. The task sleeps until then, so that an idle server does."""
        self._has_news.set()

    async def flush(self) -> None:
        """What a failing disk does not take goes on waiting."""
        await self.meter.unstored.flush()
        await self.audit.unstored_denials.flush()

    async def keep_storing(self, closing: asyncio.Event) -> None:
        is_last = False
        while not is_last:
            await self._has_news.wait()
            await asyncio.sleep(_FLUSH_S)
            self._has_news.clear()
            is_last = closing.is_set()
            await self.flush()
            if self.meter.unstored or self.audit.unstored_denials:
                self.store_soon()


@contextlib.asynccontextmanager
async def open_accounts(
    data_dir: Path, admin_key: str, open_records: Callable[[Store], RecordStore] = RecordStore
) -> AsyncIterator[Accounts]:
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(Store(data_dir / "accounts.sqlite", _SCHEMA, prune_denials)))
        register, closing = Register(open_records(store), admin_key), asyncio.Event()
        contents = stack.enter_context(
            contextlib.closing(Contents(data_dir / "contents.sqlite", register.record_store))
        )
        accounts = Accounts(register, Meter(store), Audit(store), contents)
        task = asyncio.create_task(accounts.keep_storing(closing))
        try:
            yield accounts
        finally:
            closing.set()
            accounts.store_soon()
            await task
            if accounts.meter.unstored:
                log.error("the usage of %d requests could not be stored", store.pending[Meter.name].waiting)
            if denials := len(accounts.audit.unstored_denials):
                log.error("%d denials of the audit log could not be stored", denials)
