"""Copies of added models, the cache's limit, and backups."""

import asyncio
import concurrent.futures
import itertools
import json
import shutil
import threading
import zipfile
from pathlib import Path

import httpx
import pytest

from substrate.core.errors import SetupError
from substrate.core.locks import working_in
from substrate.core.progress import silent
from substrate.registry import places
from substrate.registry.blueprints.sources import Source
from substrate.registry.places import keep
from substrate.store import pruning
from substrate.store.backup import back_up, restore
from substrate.store.cache import identity_of
from tests.support import graphs
from tests.support.adapters import make_adapter
from tests.support.admin import bearer, complete, new_key, ok, put, refusal, rows, scores
from tests.support.checkpoints import make_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.programs import cache_with_programs
from tests.support.servers import eventually, run_command, serving, serving_here, until


@pytest.fixture
def cache(tiny, tmp_path, monkeypatch):
    Source(str(tiny)).read().build()
    monkeypatch.setenv("XDG_CACHE_HOME", cache_with_programs(tmp_path / "cache"))
    return tmp_path / "cache/substrate"


def copies(data):
    return list((data / "sources").iterdir())


@pytest.mark.full
async def test_an_added_model_is_served_whatever_becomes_of_its_path(tiny, tmp_path):
    folder, data, names = make_checkpoint(tmp_path / "model", seed=3), tmp_path / "data", ["m", "a", "g"]
    adapter = make_adapter(tmp_path / "adapter", folder, base_model_name_or_path=str(folder))
    split, onnx = write_gguf(tmp_path / "g.gguf", tiny, per_part=12), graphs.saved(tmp_path, graphs.AFFINE)
    async with serving_here(data_dir=data) as inside:
        ok(await put(inside.http, "m", folder))
        ok(await put(inside.http, "a", adapter, base="m"))
        assert ok(await put(inside.http, "g", split, draft=str(folder)))["weights"] == "int5"
        ok(await put(inside.http, "o", onnx))
        listed = rows(await inside.http.get("/v1/admin/models"))
        answers = [scores(await complete(inside.http, name)) for name in names]
        assert (listed["m"]["source"], len(copies(data))) == (str(folder), 4)
    make_checkpoint(folder, seed=4)
    shutil.rmtree(adapter)
    for path in (onnx, split):
        path.unlink()
    async with serving_here(data_dir=(data := data.rename(tmp_path / "moved"))) as inside:
        assert rows(await inside.http.get("/v1/admin/models")) == listed
        assert [scores(await complete(inside.http, name)) for name in names] == answers
        for name, left in {"a": 3, "m": 3, "o": 2, "g": 0}.items():
            ok(await inside.http.delete(f"/v1/admin/models/{name}"))
            assert len(copies(data)) == left


@pytest.mark.full
async def test_a_damaged_file_leaves_the_old_version_and_no_copy_and_a_damaged_copy_is_not_served(tiny, tmp_path):
    data, path = tmp_path / "data", write_gguf(tmp_path / "m.gguf", tiny)
    async with serving_here(data_dir=data) as inside:
        ok(await put(inside.http, "m", path))
        before, whole = scores(await complete(inside.http, "m")), path.read_bytes()
        for content, words in {whole[:-999]: "is cut short", whole[:-999] + b"\xff" * 999: "is damaged"}.items():
            path.write_bytes(content)
            status, code, message = refusal(await put(inside.http, "m", path))
            assert (status, code) == (400, "load_failed") and words in message and message.startswith(f"{path}: ")
        assert scores(await complete(inside.http, "m")) == before
        await eventually(lambda: len(copies(data)) == 1)
    (copies(data)[0] / "m.gguf").write_bytes(whole[:-40] + bytes(40))
    async with serving_here(data_dir=data) as inside:
        assert "its copy in the data folder is damaged" in rows(await inside.http.get("/v1/admin/models"))["m"]["error"]
        path.write_bytes(whole)
        ok(await put(inside.http, "m", path))
        assert scores(await complete(inside.http, "m")) == before


async def test_no_start_deletes_an_owners_folder_nor_the_copies_of_a_list_that_was_moved_away(tiny, tmp_path):
    (own := tmp_path / "sources/.settings").mkdir(parents=True)
    async with serving_here(data_dir=tmp_path) as inside:
        ok(await put(inside.http, "m", tiny))
    (tmp_path / "models.sqlite").unlink()
    async with serving_here(data_dir=tmp_path) as inside:
        assert copies(tmp_path) == [own]
        ok(await put(inside.http, "m", *(tmp_path / "unlisted-sources").iterdir()))


def test_a_source_that_changes_while_it_is_copied_is_refused(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    with pytest.raises(SetupError, match="changed while it was being read"):
        keep(str(folder), tmp_path / "sources", lambda *_: make_checkpoint(folder, seed=1))


@pytest.mark.full
async def test_a_large_source_is_copied_by_a_child_and_a_running_request_keeps_its_copy(tiny, tmp_path):
    data, folder = tmp_path / "data", make_checkpoint(tmp_path / "model")
    with (folder / "spare.safetensors").open("wb") as file:
        file.truncate(2**25)
    async with serving_here(data_dir=data) as inside:
        ok(await put(inside.http, "m", folder))
        inside.device.gate.clear()
        running = asyncio.ensure_future(complete(inside.http, "m"))
        await eventually(lambda: inside.job_count)
        ok(await inside.http.delete("/v1/admin/models/m"))
        assert (copies(data)[0] / "spare.safetensors").stat().st_size == 2**25
        inside.device.gate.set()
        ok(await running)
        await eventually(lambda: not copies(data))


@pytest.mark.parametrize("swaps", [4, pytest.param(50, marks=pytest.mark.full)])
async def test_after_many_swaps_the_cache_is_within_its_limit_and_there_is_one_copy(tiny, cache, tmp_path, swaps):
    data, limit = tmp_path / "data", 2**20
    async with serving_here(data_dir=data, cache_size=limit, first=tiny) as inside:
        first = inside.node.catalog.served["first"].built.files.values()
        for seed in range(1, swaps + 1):
            ok(await put(inside.http, "m", make_checkpoint(tmp_path / "model", seed)))
        needed = *first, *inside.node.catalog.served["m"].built.files.values()
        assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) <= limit
        assert all(path.exists() for path in needed) and len(copies(data)) == 1
        assert len(list(cache.glob("weights/*.sums"))) <= swaps


async def test_pruning_keeps_what_any_listed_model_needs_even_of_a_stopped_server(tiny, cache, tmp_path):
    def command(*arguments):
        return json.loads(run_command("cache", *arguments, "--json").stdout)

    async with serving_here(data_dir=tmp_path / "data", m=tiny) as inside:
        needed = inside.node.catalog.served["m"].built.files.values()
    spare = Source(str(make_checkpoint(tmp_path / "other", seed=1))).read().build().files["weights-0"]
    listed = command("list")
    assert [(row["model"], row["data_dir"]) for row in listed["data"]] == [("m", str(tmp_path / "data"))]
    assert listed["bytes"] == listed["data"][0]["bytes"] + listed["unneeded_bytes"]
    with pruning.building():
        assert pruning.prune(0) is None
    assert pruning.prune(listed["bytes"] - 1) and spare.exists()  # it was the last to be used
    assert command("prune")["freed_bytes"] and not spare.exists() and all(path.exists() for path in needed)
    shutil.rmtree(tmp_path / "data")
    assert pruning.prune(0) and not pruning.list_entries()


async def test_no_copy_is_deleted_during_a_backup(tiny, tmp_path):
    async with serving_here(data_dir=tmp_path) as inside:
        ok(await put(inside.http, "m", tiny))
        with working_in(tmp_path / "sources"):
            ok(await inside.http.delete("/v1/admin/models/m"))
            assert copies(tmp_path)
        await inside.node.catalog.storage.tidy()
        assert not copies(tmp_path)


def test_a_backup_under_load_restores_on_an_empty_machine(tmp_path):
    def metered(http):
        return sum(row["requests"] for row in ok(http.get("/v1/usage"))["data"])

    def call_until_stopped():
        with server.http() as http:
            while not stopped.is_set():
                answered.append(ok(complete(http, "a", key)))

    folder, backup = make_checkpoint(tmp_path / "gone/model"), tmp_path / "site.backup"
    answered, stopped = [], threading.Event()
    with serving("--data-dir", tmp_path / "gone/data", SUBSTRATE_ADMIN_KEY="") as server:
        admin = bearer(server.wait_for(r"Admin key: (\S+)")[1])
        with httpx.Client(base_url=server.url, headers=admin, timeout=120) as http:
            ok(put(http, "m", folder))
            ok(put(http, "a", make_adapter(tmp_path / "gone/adapter", folder), base="m"))
            key = bearer(new_key(http, "acme"))
            expected = scores(complete(http, "a")), rows(http.get("/v1/admin/models"))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            load = pool.submit(call_until_stopped)
            until(lambda: len(answered) >= 20)
            before, done = len(answered), run_command("backup", backup, "--base-url", server.url)
            stopped.set()
            load.result()
        assert (done.returncode, backup.stat().st_mode & 0o777) == (0, 0o600), done.stderr
        assert "another server is using" in run_command("restore", backup, "--data-dir", tmp_path / "gone/data").stderr
    shutil.rmtree(tmp_path / "gone")
    data = tmp_path / "data"
    assert not run_command("restore", backup, "--data-dir", data).returncode
    assert not any(path.stat().st_mode & 0o077 for path in (data, *data.iterdir()))
    empty = {"SUBSTRATE_ADMIN_KEY": "", "XDG_CACHE_HOME": cache_with_programs(tmp_path / "cache")}
    with serving("--data-dir", data, **empty) as server, httpx.Client(base_url=server.url, headers=admin) as http:
        assert before < metered(http) <= len(answered) + 1
        assert (scores(complete(http, "a", key)), rows(http.get("/v1/admin/models"))) == expected


async def test_a_bad_backup_or_place_is_refused_and_nothing_is_lost(tiny, tmp_path):
    data, backup, empty = tmp_path / "data", tmp_path / "backup", tmp_path / "empty"
    async with serving_here(data_dir=data) as inside:
        ok(await put(inside.http, "m", tiny))
    for _ in range(2):
        back_up(data, backup, silent)
    for folder, out, words in [
        (tmp_path, backup, "no server's data folder"),
        (data, data / "models.sqlite", "no backup"),
    ]:
        with pytest.raises(SetupError, match=words):
            back_up(folder, out, silent)
    with pytest.raises(SetupError, match="is not empty"):
        restore(backup, data, silent)

    def with_manifest(**manifest):
        with zipfile.ZipFile(path := tmp_path / "made", "w") as archive:
            archive.writestr("backup.json", json.dumps(manifest))
            archive.writestr("../escaped", "")
        return path.read_bytes()

    whole = backup.read_bytes()
    flipped = whole[:-9000] + bytes([whole[-9000] ^ 1]) + whole[-8999:]
    bad = dict.fromkeys(
        [whole[:-100], flipped, b"", with_manifest(format=1, files=["../escaped"])], "nothing was restored"
    )
    for content, words in (bad | {with_manifest(format=2): "from a newer Substrate"}).items():
        backup.write_bytes(content)
        with pytest.raises(SetupError, match=words):
            restore(backup, empty, silent)
        assert [path.name for path in empty.iterdir()] == ["node.lock"]


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("look", [1, 2])
def test_an_add_does_not_delete_the_copy_that_another_has_made_since_it_looked(
    tiny, tmp_path, monkeypatch, look, is_damaged
):
    def add():
        return sorted(map(identity_of, Path(keep(str(tiny), tmp_path / "sources", silent)).iterdir()))

    def look_and_be_overtaken(folder):
        found = is_whole(folder)
        if next(looks) == look:
            theirs.append(pool.submit(add))
            concurrent.futures.wait(theirs, timeout=1)  # it may have to wait for this one
        return found

    if is_damaged:
        Path(keep(str(tiny), tmp_path / "sources", silent), "config.json").write_text("damaged")
    is_whole, looks, theirs = places._is_whole, itertools.count(1), []
    monkeypatch.setattr(places, "_is_whole", look_and_be_overtaken)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert add() == theirs[0].result()
