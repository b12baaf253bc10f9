"""Models that are added, swapped and removed while the server runs."""

import asyncio
import contextlib
import shutil
import sqlite3
import stat
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest

from substrate.registry.catalog import Catalog
from substrate.registry.listing import Listing
from substrate.registry.model_list import ModelList
from substrate.registry.places import Places
from substrate.server.config import Options
from substrate.server.settings import settle
from tests.support import graphs
from tests.support.adapters import make_adapter
from tests.support.admin import cached_tokens, complete, ok, put, refusal, rows, scores
from tests.support.checkpoints import make_checkpoint
from tests.support.cycles import leaving_no_cycles
from tests.support.servers import eventually, serving, serving_here


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("newer"), seed=5)


async def test_a_running_request_finishes_on_the_old_version_which_is_then_freed(tiny, newer):
    async with serving_here(tiny=tiny, newer=newer) as inside:
        http, long = inside.http, {"max_tokens": 1500, "n": 16, "logprobs": 20, "stream": True}  # too much to buffer
        old, new = [scores(await complete(http, name)) for name in ("tiny", "newer")]
        versions = [row["version"] for row in rows(await http.get("/v1/admin/models")).values()]
        program = weakref.ref(inside.model("tiny").runners[0].program)
        body = {"model": "tiny", "prompt": "x" * 40, "temperature": 0, "ignore_eos": True} | long
        async with http.stream("POST", "/v1/completions", json=body) as running:
            assert ok(await put(http, "tiny", newer))["version"] == versions[0]
            after = await complete(http, "tiny")
            assert (scores(after), cached_tokens(after), inside.job_count) == (new, 0, 16)
            assert new != old
            assert (await running.aread()).count(b'"finish_reason":"length"') == 16
        assert [(await inside.trace(x.headers["x-request-id"]))["version"] for x in (after, running)] == versions
        await eventually(lambda: program() is None)


@pytest.mark.parametrize("kind", ["tiny", "bert", "whisper", "idefics", "policy"])
async def test_an_old_version_is_freed_without_the_cycle_collector(kind, request):
    """The server freezes what it has loaded at its start, so a cycle in that would stay for good."""
    async with serving_here(m=(source := request.getfixturevalue(kind))) as inside:
        if kind == "tiny":
            ok(await complete(inside.http, "m"))
        with leaving_no_cycles():
            ok(await put(inside.http, "m", source))


async def test_a_call_that_has_ended_does_not_keep_its_version(tiny, newer, monkeypatch):
    async with serving_here(m=tiny) as inside:
        calls, attend = [], inside.node.attend
        monkeypatch.setattr(inside.node, "attend", lambda call: calls.append(call) or attend(call))
        program = weakref.ref(inside.model("m").runners[0].program)
        ok(await complete(inside.http, "m"))
        ok(await put(inside.http, "m", newer))
        await eventually(lambda: program() is None)
    assert calls


async def test_no_request_fails_during_swaps_and_each_gets_one_version_whole(tiny, newer):
    async def keep_asking():
        while swapping:
            answers.append(scores(await complete(inside.http, "m")))

    async with serving_here(m=tiny, newer=newer) as inside:
        expected, answers, swapping = [scores(await complete(inside.http, name)) for name in ("m", "newer")], [], True
        askers = asyncio.gather(*(keep_asking() for _ in range(4)))
        for source in [newer, tiny] * 3:
            ok(await put(inside.http, "m", source))
        swapping = False
        await askers
    assert set(map(str, answers)) == set(map(str, expected))


async def test_new_weights_in_the_same_folder_are_a_new_version(tmp_path):
    async with serving_here(m=make_checkpoint(tmp_path)) as inside:
        before = await complete(inside.http, "m")
        ok(await put(inside.http, "m", make_checkpoint(tmp_path, seed=5)))
        after = await complete(inside.http, "m")
        assert (cached_tokens(after), scores(after) != scores(before)) == (0, True)


async def test_other_settings_for_the_same_weights_are_a_new_version(tiny, tmp_path):
    (shutil.copytree(tiny, tmp_path / "m") / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    async with serving_here(m=tiny) as inside:
        versions = [ok(await put(inside.http, "m", source))["version"] for source in (tiny, tmp_path / "m", tiny)]
    assert versions[0] == versions[2] != versions[1]


async def test_a_failed_load_leaves_the_old_version_serving(tiny, bert, tmp_path):
    damaged = shutil.copytree(tiny, tmp_path / "damaged")
    (damaged / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    async with serving_here(m=tiny) as inside:
        before, listed = scores(await complete(inside.http, "m")), rows(await inside.http.get("/v1/admin/models"))
        for source, fields, code, words in [
            (damaged, {}, "load_failed", "model.safetensors is damaged"),
            (tmp_path / "nowhere", {}, "load_failed", "nowhere"),
            ("~nobody-here/m", {}, "load_failed", "nobody-here"),
            ("x" * 300, {}, "load_failed", "neither a folder nor a model id"),
            (damaged / "config.json", {}, "load_failed", "no whole bundle"),
            (bert, {}, "load_failed", "remove m first"),
            (" ", {}, "invalid_request", "source must be"),
            (tiny, {"idle": "soon"}, "invalid_request", "idle"),
            (tiny, {"idle": 5, "pinned": True}, "invalid_request", "a pinned model never leaves"),
            (tiny, {"pined": True}, "invalid_request", "pined"),
            (tiny, {"replicas": 2}, "unsupported_parameter", "replicas"),
        ]:
            status, found, message = refusal(await put(inside.http, "m", source, **fields))
            assert (status, found, words in message) == (400, code, True), message
        assert scores(await complete(inside.http, "m")) == before
        assert rows(await inside.http.get("/v1/admin/models")) == listed


async def test_a_load_shows_its_progress_outlives_its_caller_and_ends_with_a_removal(tiny, tmp_path, monkeypatch):
    async def listed():
        return rows(await inside.http.get("/v1/admin/models"))

    (stuck := tmp_path / "cc").write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid\nexec sleep 100\n")
    stuck.chmod(0o755)
    async with serving_here(tiny=tiny) as inside:
        monkeypatch.setenv("CC", str(stuck))
        first = asyncio.create_task(put(inside.http, "acme/new", tiny))
        await eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        compiler = psutil.Process(int((tmp_path / "pid").read_text()))
        second = asyncio.create_task(put(inside.http, "acme/new", tiny))
        await eventually(lambda: len(inside.node.catalog.changes) == 2)
        first.cancel()
        assert refusal(await complete(inside.http, "acme/new"))[:2] == (503, "model_loading")
        assert (await listed())["acme/new"]["progress"]["activity"] == "compiling"
        assert (compiler.nice(), (await inside.http.get("/readyz")).status_code) == (19, 200)

        ok(await inside.http.delete("/v1/admin/models/acme/new"))
        assert refusal(await second)[:2] == (409, "conflict")
        assert list(await listed()) == ["tiny"]
        await eventually(lambda: not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE)
        assert (await inside.http.delete("/v1/admin/models/acme/new")).status_code == 404


async def test_an_onnx_file_is_swapped_and_its_old_process_ends(tmp_path):
    async with serving_here(lookup=graphs.saved(tmp_path, graphs.LOOKUP)) as inside:
        old = inside.model("lookup").runners[0].program._keeper.state[0].process
        assert old.returncode is None
        ok(await put(inside.http, "lookup", graphs.saved(tmp_path, graphs.LOOKUP.replace("20", "21"))))
        assert graphs.values(await graphs.infer(inside.http, "lookup", index=np.array([1]))) == [21]
        await eventually(lambda: old.returncode is not None)


@pytest.mark.full
def test_the_list_survives_a_restart(tiny, newer, reciter, tmp_path):
    @contextlib.contextmanager
    def started(source):
        with serving(f"m={source}", "--data-dir", tmp_path / "data") as server, server.http() as http:
            yield http

    ((doomed := shutil.copytree(tiny, tmp_path / "doomed")) / "special_tokens_map.json").write_text("{}")
    with started(tiny) as http:
        for name, source in {"m": newer, "doomed": doomed, "gone": tiny}.items():
            ok(put(http, name, source, weights="bf16" if name == "m" else None))
        ok(put(http, "a", make_adapter(tmp_path / "adapter", tiny), base="m", idle="1h"))
        ok(http.delete("/v1/admin/models/gone"))
        before, answer = rows(http.get("/v1/admin/models")), scores(complete(http, "a"))
    assert stat.S_IMODE((tmp_path / "data/models.sqlite").stat().st_mode) == 0o600
    shutil.rmtree(next(tmp_path.glob("data/sources/*/special_tokens_map.json")).parent)
    with started(tiny) as http:
        after = rows(http.get("/v1/admin/models"))
        assert ([after[name] for name in "am"], scores(complete(http, "a"))) == ([before[x] for x in "am"], answer)
        assert (list(after), "doomed" in after["doomed"]["error"]) == (["a", "doomed", "m"], True)
        assert refusal(complete(http, "doomed"))[:2] == (503, "model_unavailable")
        ok(http.delete("/v1/admin/models/doomed"))
    with started(reciter) as http:  # an edited start wins over the swap
        assert {name: row["source"] for name, row in rows(http.get("/v1/admin/models")).items() if name != "a"} == {
            "m": str(reciter)
        }


def test_a_swap_outlasts_another_working_folder_a_deleted_original_and_a_slip(tmp_path, monkeypatch):
    def model_list(config):
        return ModelList(tmp_path, settle([], Options(), Path(config)).models, {})

    for name in ("v1", "sub"):
        (tmp_path / name).mkdir()
    (tmp_path / "site.toml").write_text('models.m = "v1"')
    (tmp_path / "slip.toml").write_text('models.m = "vl"')
    monkeypatch.chdir(tmp_path)
    model_list("site.toml").put("m", swapped := Listing("acme/v2"), Places("acme/v2", None))
    monkeypatch.chdir("sub")
    assert model_list("../site.toml").stored() == {"m": swapped}
    edited = model_list("../slip.toml")
    assert edited.stored() == {}
    (tmp_path / "v1").rmdir()
    assert model_list("../site.toml").stored() == {"m": swapped}
    edited.note_start({})
    assert model_list("../site.toml").stored() == {}


def test_a_private_model_stays_private_until_its_declaration_says_otherwise(tmp_path):
    def tenant_at_start(declaration, *arguments):
        (tmp_path / "site.toml").write_text(f"models.m = {{ {declaration} }}")
        model_list = ModelList(tmp_path, settle(arguments, Options(), tmp_path / "site.toml").models, {})
        expected = Catalog(model_list, None, None, None).expected
        model_list.note_start({})
        return expected["m"].source, expected["m"].tenant

    assert tenant_at_start('source = "a/v1", tenant = "acme"', "m=a/v2") == ("a/v2", "acme")
    ModelList(tmp_path, {"m": Listing("a/v1")}, {}).put("m", Listing("a/v1", tenant="acme"), Places("a/v1", None))
    assert [tenant_at_start('source = "a/v3"') for _ in range(2)] == [("a/v3", "acme")] * 2
    assert tenant_at_start('source = "a/v3", tenant = ""') == ("a/v3", "")


def test_a_declared_adapter_of_a_broken_swap_does_not_stop_the_start(tiny, tmp_path):
    make_adapter(tmp_path / "adapter", tiny)
    (config := tmp_path / "site.toml").write_text(f'models.m = "{tiny}"\nmodels.a = {{source = "adapter", base = "m"}}')
    ModelList(tmp_path, settle([], Options(), config).models, {}).put(
        "m", gone := Listing(str(tmp_path / "gone")), Places.of(gone)
    )
    with serving("--config", config, "--data-dir", tmp_path) as server, server.http() as http:
        assert [refusal(complete(http, name))[1] for name in "ma"] == ["model_unavailable"] * 2
        ok(put(http, "m", tiny))


def test_a_list_of_format_1_opens(tiny, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "models.sqlite")) as database, database:
        database.execute("CREATE TABLE models (name TEXT PRIMARY KEY, listing TEXT NOT NULL, replaces TEXT)")
        database.execute("INSERT INTO models VALUES ('m', ?, NULL)", [f'{{"source": "{tiny}", "idle": "15m"}}'])
        database.execute("PRAGMA user_version = 1")
    with serving("--data-dir", tmp_path) as server, server.http() as http:
        assert rows(http.get("/v1/admin/models"))["m"]["idle"] == 900
