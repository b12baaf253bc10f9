"""Whatever is damaged in the cache, before a start or during an eviction, a model answers as it did."""

import base64

import pytest

from substrate.core.progress import silent
from substrate.registry.bundles.writing import write_bundle
from substrate.registry.listing import Listing
from tests.support.adapters import make_adapter
from tests.support.admin import complete, ok, refusal, scores
from tests.support.checkpoints import make_checkpoint
from tests.support.media import saved
from tests.support.programs import cache_with_programs
from tests.support.rot import cut_short, reported, rot
from tests.support.servers import eventually, serving_here
from tests.support.vision import DETR, photograph


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", cache_with_programs(tmp_path))


async def evicted(inside):
    served = inside.node.catalog.served
    await eventually(lambda: not any(each.loaded for each in served.values()))
    return {name: each.built.files for name, each in served.items()}


async def test_damage_during_an_eviction_is_mended(tiny, tmp_path, caplog):
    write_bundle(str(tiny), "int8", "portable", bundle := tmp_path / "bundle", silent)
    adapter = Listing(str(make_adapter(tmp_path / "a", tiny)), base="m", idle=0.05)
    async with serving_here(m=Listing(str(tiny), idle=0.05), a=adapter, b=Listing(str(bundle), idle=0.05)) as inside:
        before = {name: scores(await complete(inside.http, name)) for name in "mab"}
        files = await evicted(inside)
        for name, path, harm in [
            ("m", files["m"]["weights-0"], rot),
            ("a", *files["a"].values(), cut_short),
            ("b", files["b"]["weights-0"], rot),
        ]:
            harm(path)
            assert (scores(await complete(inside.http, name)), len(reported(caplog))) == (before[name], 1)
            await evicted(inside)
        for path in (files["m"]["program-0"], files["m"]["pool"], files["b"]["program-0"]):
            path.write_bytes(bytes(path.stat().st_size))
        assert {name: scores(await complete(inside.http, name)) for name in "mab"} == before


@pytest.mark.full
async def test_damage_before_a_start_is_mended(tiny, tmp_path, capfd, caplog):
    sources = {"m": tiny, "a": Listing(str(make_adapter(tmp_path / "a", tiny)), base="m")}
    async with serving_here(**sources) as inside:
        before = [scores(await complete(inside.http, name)) for name in sources]
        files = [path for each in inside.node.catalog.served.values() for path in each.built.files.values()]
    for path in files:
        rot(path)
    async with serving_here(**sources) as inside:
        assert [scores(await complete(inside.http, name)) for name in sources] == before
    log = caplog.text + capfd.readouterr().err  # the builder's process finds some
    assert [log.count(f"{path} is damaged") for path in files] == [1, 1, 1, 1]


@pytest.mark.full
async def test_weights_whose_checkpoint_has_changed_since_are_not_replaced_by_others(tmp_path):
    folder = make_checkpoint(tmp_path / "m", seed=1)
    async with serving_here(m=Listing(str(folder), idle=0.05)) as inside:
        rot((await evicted(inside))["m"]["weights-0"])
        make_checkpoint(folder, seed=2)
        assert refusal(await complete(inside.http, "m"))[:2] == (503, "model_unavailable")


@pytest.mark.full
async def test_a_conversion_that_is_damaged_during_an_eviction_is_made_again(caplog):
    body = {"model": "d", "image": base64.b64encode(saved(photograph("astronaut.png"))).decode()}
    async with serving_here(d=Listing(DETR, idle=0.05)) as inside:
        before = ok(await inside.http.post("/v1/vision/detect", json=body))["objects"]
        rot(path := (await evicted(inside))["d"]["detector"])
        assert ok(await inside.http.post("/v1/vision/detect", json=body, timeout=None))["objects"] == before != []
        assert reported(caplog) == [str(path)]
