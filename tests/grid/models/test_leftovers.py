"""An add that is cut short leaves nothing behind, or says what. The node runs inside the test, which so can cut it."""

import asyncio
import itertools
from unittest import mock

import msgspec
import pytest

from substrate.core.errors import UnavailableError
from substrate.grid.models import artifacts
from substrate.grid.models.bucket import CHUNK_BYTES, Bucket
from substrate.grid.peers.messages import Trial, Tried
from substrate.registry.listing import Listing
from tests.support import graphs
from tests.support.grids import grid_of, joined
from tests.support.rot import reported, rot
from tests.support.servers import eventually


async def test_a_swap_that_cannot_be_listed_gives_way_to_the_model_that_the_node_was_started_with(tiny, reciter):
    with grid_of() as grid:
        async with joined(grid, f"m={tiny}") as site:
            record_store, served, versions = site.gate.accounts.register.record_store, site.node.catalog.served, []

            async def change(decide):
                versions.append(served["m"].model.version)
                if decide():
                    raise UnavailableError("NATS is lost")

            record_store.change = change
            with pytest.raises(UnavailableError, match="NATS is lost"):
                await site.model_admin.put("m", Listing(str(reciter)), None)
            assert (served["m"].model.version, served["m"].listing.pinned) == (versions[0], True)
            assert versions[0] != versions[-1]


async def test_the_files_of_a_model_that_a_later_release_has_listed_are_not_taken_for_abandoned(tiny, monkeypatch):
    monkeypatch.setattr(artifacts, "ABANDONED_S", 0)
    with grid_of() as grid:
        async with joined(grid) as site:
            await site.model_admin.put("m", Listing(str(tiny)), None)
            later = msgspec.structs.replace(site.grid._records.models["m"], weights="int3")
            await site.gate.accounts.register.record_store.change(lambda: {("model", "m"): later})
        async with joined(grid) as site:
            bucket = await Bucket.open(site.grid.bus, site.grid.bus.keyring.current, "default")
            before = len(await bucket.files())
            await asyncio.sleep(2)  # in which it tidies
            assert not site.model_admin.rows()
            assert len(await bucket.files()) == before > 0
            assert list(grid.folder.glob("inside/models/*"))


async def test_files_that_no_model_names_leave_the_object_store(tiny, monkeypatch):
    with grid_of() as grid:
        async with joined(grid) as site:
            await site.model_admin.put("m", Listing(str(tiny)), None)
            bucket = await Bucket.open(site.grid.bus, site.grid.bus.keyring.current, "default")
            needed = set(await bucket.files())
            await bucket.put("left", iter([b"weights"]))
            for age_s, left in ((0.1, {"left"}), (0, set())):
                monkeypatch.setattr(artifacts, "ABANDONED_S", age_s)
                own = artifacts.Artifacts(site.grid.bus, grid.folder, "default")
                await asyncio.sleep(age_s)
                monkeypatch.setattr(artifacts, "ABANDONED_S", age_s * 9999)
                await own.sweep(needed)
                assert (await bucket.files()).keys() == needed | left


async def test_the_chunks_of_an_upload_that_was_cut_short_are_deleted_once_they_stop_coming(tiny, monkeypatch):
    def chunks():
        yield from [bytes(CHUNK_BYTES)] * 3
        loop.call_soon_threadsafe(upload.cancel)
        yield from itertools.repeat(bytes(CHUNK_BYTES))

    with grid_of() as grid:
        async with joined(grid) as site:
            bucket, loop = (
                await Bucket.open(site.grid.bus, site.grid.bus.keyring.current, "default"),
                asyncio.get_running_loop(),
            )
            await bucket.put("whole", iter([b"weights"]))
            await asyncio.wait([upload := asyncio.create_task(bucket.put("cut", chunks()))])
            monkeypatch.setattr(artifacts, "ABANDONED_S", 0)
            own = artifacts.Artifacts(site.grid.bus, grid.folder, "default")
            for is_left in True, False:
                await own.sweep({"whole"})
                assert (grid.nats.bucket_bytes("default") > CHUNK_BYTES) == is_left
            async with bucket.get("whole") as kept:
                assert await asyncio.to_thread(list, kept) == [b"weights"]


async def test_a_node_refuses_a_trial_of_weights_that_may_not_be_in_its_region(tiny):
    with grid_of() as grid:
        async with joined(grid) as site:
            await site.model_admin.put("m", Listing(str(tiny)), None)
            listing, record = Listing(str(tiny), tenant="vendor"), site.grid._records.models["m"]
            foreign = msgspec.structs.replace(record, name="own", listing=listing, region="elsewhere")
            with pytest.raises(UnavailableError, match="may not hold own"):
                await site.grid.members.me.ask(Trial(msgspec.json.encode(foreign)))


async def test_a_fetched_file_that_is_damaged_during_an_eviction_is_fetched_again(tmp_path, caplog):
    source = graphs.saved(tmp_path, graphs.LOOKUP)
    with grid_of() as grid:
        async with joined(grid) as site:
            await site.model_admin.put("o", Listing(str(source), idle=0.05), None)
            served = site.node.catalog.served["o"]
            await eventually(lambda: not served.loaded)
            rot(fetched := served.built.files["model"])
            rot(served.model._files.path)  # the copy that it runs from
            with (residency := site.node.residency).holding(served):
                await residency.load(served)
                assert (fetched.read_bytes(), reported(caplog)) == (source.read_bytes(), [str(fetched)])


async def test_a_swap_names_a_node_that_it_did_not_reach(tiny, reciter, monkeypatch):
    with grid_of() as grid:
        async with joined(grid, f"m={tiny}") as site:
            admin, reconciler = site.grid.model_admin, site.grid._reconciler
            assert (await admin.put("m", Listing(str(tiny)), None)).error is None
            monkeypatch.setattr(reconciler, "try_out", mock.AsyncMock(return_value=Tried(None, 1)))
            monkeypatch.setattr(reconciler, "_reconcile", lambda: False)
            row = await admin.put("m", Listing(str(reciter)), None)
            assert row.error == f"{site.node.name}: it does not have this version yet"
