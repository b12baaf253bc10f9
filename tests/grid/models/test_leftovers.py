"""An add that is cut short leaves nothing behind. The node runs inside the test, which so can cut it."""

import asyncio
import contextlib

import msgspec
import pytest

from substrate.core.errors import UnavailableError
from substrate.core.progress import silent
from substrate.grid.models import artifacts
from substrate.registry.listing import Listing
from substrate.server.config import Options
from substrate.server.settings import settle
from substrate.server.wiring import assemble
from tests.support import graphs
from tests.support.grids import grid_of
from tests.support.rot import reported, rot
from tests.support.servers import KEY, EnginesHere, eventually


@contextlib.asynccontextmanager
async def joined(grid, *models):
    settings = settle(models, Options(data_dir=str(grid.folder / "a"), grid=grid.nats.url), None)
    async with assemble(settings, KEY, launch=EnginesHere()) as site, contextlib.aclosing(site.node):
        await site.grid.join()
        async with site.grid.loading():
            await site.node.catalog.start(lambda _: silent)
        yield site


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
            bucket = await site.grid.bus.jetstream.object_store("substrate_models_default")
            before = len(await bucket.list(ignore_deletes=True))
            await asyncio.sleep(2)  # in which it tidies
            assert not site.model_admin.rows()
            assert len(await bucket.list(ignore_deletes=True)) == before > 0
            assert list(grid.folder.glob("a/models/*"))


async def test_files_that_no_model_names_leave_the_object_store(tiny, monkeypatch):
    with grid_of() as grid:
        async with joined(grid) as site:
            await site.model_admin.put("m", Listing(str(tiny)), None)
            bucket = await site.grid.bus.jetstream.object_store("substrate_models_default")
            needed = {each.name for each in await bucket.list()}
            await bucket.put("left", b"weights")
            for age_s, left in ((0.1, {"left"}), (0, set())):
                monkeypatch.setattr(artifacts, "ABANDONED_S", age_s)
                own = artifacts.Artifacts(site.grid.bus, grid.folder, "default")
                await asyncio.sleep(age_s)
                monkeypatch.setattr(artifacts, "ABANDONED_S", age_s * 9999)
                await own.sweep(needed)
                assert {each.name for each in await bucket.list(ignore_deletes=True)} == needed | left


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
