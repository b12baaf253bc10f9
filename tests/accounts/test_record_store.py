"""Stored records that this release did not write: a later one's, and damaged ones."""

import asyncio
import contextlib
import sqlite3

import msgspec
import pytest

from substrate.accounts.accounts import open_accounts
from substrate.accounts.records import KeyTerms, Price
from substrate.accounts.register import ADMIN, Peer
from substrate.bridge.bridge import Bridge
from substrate.bridge.routes import RouteTerms
from substrate.core.errors import SetupError, UnavailableError


@contextlib.asynccontextmanager
async def opened(folder):
    async with open_accounts(folder, "sk") as accounts:
        bridge = Bridge(folder, accounts.register.record_store)
        yield accounts.register, bridge
        await bridge.close()


async def one_of_each(register, bridge):
    await register.set_price("m", Price(input=2))
    await bridge.put("r", RouteTerms(tenant=None, url="http://host.invalid"))  # which no result is made for
    return await register.add_key("t", KeyTerms(spend_cap=5))


def rewrite(folder, body, kind="%"):
    with contextlib.closing(sqlite3.connect(folder / "accounts.sqlite")) as database, database:
        database.execute(f"UPDATE register SET body = {body}, serial = serial + 100 WHERE kind LIKE ?", (kind,))


async def test_a_field_that_a_later_release_has_added_is_ignored(tmp_path):
    async with opened(tmp_path) as (register, bridge):
        key, secret = await one_of_each(register, bridge)
        before = register.tenants, register.prices, bridge.routes
    rewrite(tmp_path, "json_set(body, '$.later', 1)")
    async with opened(tmp_path) as (register, bridge):
        assert (register.tenants, register.prices, bridge.routes) == before
        assert register.find(secret) == key
        register.check(key, Peer())


@pytest.mark.parametrize(("kind", "field"), [("key", "role"), ("tenant", "weight")])
async def test_a_key_whose_terms_cannot_be_read_is_refused_until_they_can_and_others_work(tmp_path, kind, field):
    async with opened(tmp_path) as (register, bridge):
        key, _ = await one_of_each(register, bridge)
        name = key.id if kind == "key" else key.tenant
        record = register.keys[name] if kind == "key" else register.tenants[name]
        await register.record_store.change(lambda: {(kind, name): msgspec.structs.replace(record, **{field: "later"})})
        other, _ = await register.add_key("other", KeyTerms())
        with pytest.raises(UnavailableError, match="a newer Substrate"):
            register.check(key, Peer())
        register.check(other, Peer())
        register.check(ADMIN, Peer())
        await register.record_store.change(lambda: {(kind, name): record})
        register.check(key, Peer())


async def test_a_change_whose_caller_hangs_up_holds_in_memory_as_it_does_in_the_file(tmp_path):
    async with opened(tmp_path) as (register, bridge):
        key, _ = await one_of_each(register, bridge)
        revoking = asyncio.create_task(register.change_key(key.id, revoked=1.0))
        await asyncio.sleep(0)
        revoking.cancel()
        await register.set_price("m", None)
        assert register.keys[key.id].revoked == register.record_store.stored("key", "revoked")[key.id] == 1


@pytest.mark.parametrize("kind", ["key", "route"])
async def test_a_record_that_is_no_json_stops_the_start(tmp_path, kind):
    async with opened(tmp_path) as parts:
        await one_of_each(*parts)
    rewrite(tmp_path, "substr(body, 1, 9)", kind)
    before = (tmp_path / "accounts.sqlite").read_bytes()
    with pytest.raises(SetupError, match=rf"accounts\.sqlite is damaged \(the {kind} "):
        async with opened(tmp_path):
            pass
    assert (tmp_path / "accounts.sqlite").read_bytes() == before
