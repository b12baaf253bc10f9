"""Models that are added at one node, and placed by the Grid."""

import contextlib
import json
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from benchmarks.peers.seeded_policies import DELAY, seeded_request
from substrate import Client
from substrate.grid.models.reconciler import SPARE_MS
from tests.support import graphs
from tests.support.adapters import make_adapter
from tests.support.admin import bearer, complete, new_key, ok, put, refusal, scores
from tests.support.gguf_files import write_gguf
from tests.support.grids import computed_by, grid_of
from tests.support.load import load_on
from tests.support.policies import make_recorded
from tests.support.programs import cache_with_programs, relative_error
from tests.support.servers import KEY, run_command, until


@pytest.fixture(scope="module")
def whole_grid():
    with grid_of(a=[], b=[], c=[]) as grid:
        yield grid


@pytest.fixture
def grid(whole_grid):
    yield whole_grid
    for name in {*"abc"} - whole_grid.servers.keys():
        whole_grid.restart(name)
    for name, _ in sorted(whole_grid.models("a").items(), key=lambda pair: not pair[1]["base"]):
        ok(whole_grid["a"].delete(f"/v1/admin/models/{name}"))


def run(grid, line):
    done = run_command(*line.split(), SUBSTRATE_BASE_URL=grid.servers["a"].url, SUBSTRATE_API_KEY=KEY)
    assert done.returncode == 0, done.stderr
    return done.stdout


def objects_mb(grid):
    return grid.nats.bucket_bytes("default") / 1e6


def test_a_model_its_draft_and_its_adapter_reach_other_nodes_and_are_placed_again_after_a_loss(grid, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    draft = str(shutil.copytree(tiny, tmp_path / "small"))
    row = ok(put(grid["a"], "tiny", base, draft=draft))
    holders = row["nodes"]
    assert (len(holders), row["draft"]) == (2, draft)
    assert ok(put(grid["b"], "night", make_adapter(tmp_path / "night", tiny), base="tiny"))["nodes"] == holders
    shutil.rmtree(tmp_path)
    (other,) = {*"abc"} - {*holders}
    expected = scores(complete(grid[other], "night"))
    assert expected != scores(complete(grid[other], "tiny"))
    for name in holders:
        grid.kill(name)
    assert scores(answer := complete(grid[other], "night")) == expected
    assert computed_by(answer) == other


def test_a_file_that_was_damaged_on_a_nodes_disk_is_fetched_again(grid, tiny):
    ok(put(grid["a"], "tiny", tiny, replicas=3))
    until(lambda: len(list(grid.folder.glob("c/models/*"))) == 1)  # an earlier test's are tidied away
    grid.stop("c")
    (weights,) = grid.folder.glob("c/models/*/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    grid.restart("c")
    until(lambda: "c" in grid.models("a")["tiny"]["nodes"])
    assert weights.read_bytes() == (tiny / weights.name).read_bytes()


def test_a_swap_and_a_removal_hold_at_every_node_when_they_return(grid, tiny, reciter, server):
    """`server` has put both in the cache. A build would wait for the load to end."""
    old = ok(put(grid["a"], "tiny", tiny, replicas=3))
    with load_on(grid.servers["c"].url) as load:
        load.wait_for(5)
        new = ok(put(grid["b"], "tiny", reciter))
        assert (new["nodes"], new["replicas"], new["version"] != old["version"]) == ([*"abc"], 3, True)
        assert {grid.servers[x].trace(complete(grid[x], "tiny"))["version"] for x in "abc"} == {new["version"]}
    assert not load.failures
    assert objects_mb(grid) > 0.5
    ok(grid["c"].delete("/v1/admin/models/tiny"))
    assert {complete(grid[node], "tiny").status_code for node in "abc"} == {404}
    assert objects_mb(grid) < 0.1
    until(lambda: not list(grid.folder.glob("*/models/*")))


def while_stalled(grid, node, change):
    """Its disk takes no commit for 4 s. After 5 s one would fail, and the change be taken into memory."""
    with (
        contextlib.closing(sqlite3.connect(grid.folder / node / "accounts.sqlite")) as disk,
        ThreadPoolExecutor() as pool,
    ):
        disk.execute("BEGIN IMMEDIATE")
        wait([changing := pool.submit(change)], timeout=4)
        disk.rollback()
        return changing.result()


def test_a_change_holds_at_a_node_whose_register_was_behind_when_it_is_answered(grid):
    def use_a_new_key():
        return grid["c"].get("/v1/models", headers=bearer(new_key(grid["a"], "late")))

    assert while_stalled(grid, "c", use_a_new_key).status_code == 200


@pytest.mark.parametrize("slow", ["a", "c"])
def test_a_swap_waits_for_a_node_whose_register_is_behind(grid, tmp_path, slow):
    """At least one of the two has not had the new version on trial."""
    old, new = (graphs.saved(tmp_path, graphs.AFFINE.replace("{1, 2,", f"{{{x}, 2,")) for x in (5, 7))
    ok(put(grid["b"], "affine", old, replicas=3))
    row = ok(while_stalled(grid, slow, lambda: put(grid["b"], "affine", new)))
    assert (row["nodes"], row["error"]) == ([*"abc"], None)
    for node in "abc":
        answer = graphs.infer(grid[node], "affine", x=np.ones((1, 3), np.float32))
        assert grid.servers[node].trace(answer)["version"] == row["version"]


@pytest.mark.full
def test_a_swap_goes_past_a_node_that_cannot_store_its_files_and_that_node_catches_up(grid, tiny, reciter):
    (holder,) = ok(put(grid["a"], "tiny", tiny, replicas=1))["nodes"]
    shutil.rmtree(folder := grid.folder / holder / "models")
    folder.touch()
    try:
        new = ok(put(grid["a"], "tiny", reciter, replicas=3))
        assert f"{holder}: cannot write to" in new["error"]
        until(lambda: len(grid.models("a")["tiny"]["nodes"]) == 3)  # on a busy machine, one may seem lost for a moment
        through_a_retry = time.monotonic() + 4
        while time.monotonic() < through_a_retry:
            assert computed_by(complete(grid[holder], "tiny")) != holder
    finally:
        folder.unlink()  # other tests share the Grid
    assert grid.servers[holder].trace(until(lambda: served_at(grid, holder)))["version"] == new["version"]


@pytest.mark.parametrize(("full", "code"), [("substrate", "storage_failed"), ("models", "model_unavailable")])
@pytest.mark.full
def test_a_node_whose_cache_or_data_is_full_leaves_a_swap_to_another_and_drops_its_old_version(
    tiny, reciter, full, code
):
    with grid_of() as grid:
        grid.start("a", XDG_CACHE_HOME=cache_with_programs(folder := grid.folder / "a"))
        ok(put(grid["a"], "tiny", tiny, replicas=1))
        shutil.rmtree(folder / full)
        (folder / full).touch()
        assert refusal(put(grid["a"], "tiny", reciter))[1] == code
        grid.start("b")
        grid.wait_for_health()
        assert "b" in ok(put(grid["a"], "tiny", reciter))["nodes"]
        until(lambda: grid.models("a")["tiny"]["nodes"] == ["b"])


def served_at(grid, node):
    return computed_by(response := complete(grid[node], "tiny")) == node and response


def test_a_model_that_cannot_be_loaded_changes_nothing(grid, tiny, bert, tmp_path):
    before = ok(put(grid["a"], "tiny", tiny))
    (broken := tmp_path / "broken.onnx").write_text("no graph")
    for name, source, reason in (
        ("tiny", bert, "remove tiny first"),
        ("x", tmp_path / "no", "no"),
        ("x", broken, str(broken)),
    ):
        status, _, message = refusal(put(grid["b"], name, source))
        assert (status, reason in message) == (400, True), message
    assert grid.models("c") == {"tiny": before}


def test_an_onnx_file_and_an_upstream_are_served_at_every_node(grid, server, tmp_path):
    ok(put(grid["a"], "echo", graphs.saved(tmp_path, graphs.AFFINE), replicas=3))
    assert all(grid[node].get("/v2/models/echo/ready").is_success for node in "abc")
    assert len(ok(put(grid["a"], "far", f"{server.url}/v1", upstream_model="tiny", upstream_key=KEY))["nodes"]) == 1
    assert len({computed_by(complete(grid[node], "far", logprobs=None)) for node in "abc"}) == 1


def test_a_policy_reaches_other_nodes_whole_and_continues_a_chunk_that_is_forwarded_and_retained(grid, tmp_path):
    """As LeRobot 0.7 saved it, but with its backbone elsewhere."""
    folder = make_recorded(tmp_path / "policy", "smolvla")
    config, expected = json.loads((folder / "config.json").read_text()), dict(np.load(folder / "answers.npz"))
    config["vlm_model_name"] = str((folder / "backbone").rename(tmp_path / "backbone"))
    (folder / "config.json").write_text(json.dumps(config))
    (holder,) = ok(put(grid["a"], "arm", folder, weights="int8", replicas=1))["nodes"]
    shutil.rmtree(tmp_path)
    entry, key = min({*"abc"} - {holder}), ok(new_key(grid["a"], "robots", role="owner"))["key"]
    ok(grid[entry].put("/v1/retention", json={"keep_for": "1h"}, headers=bearer(key)))
    previous = expected["actions"][config["chunk_size"] // 2 :].tolist()
    with Client(api_key=key, base_url=grid.servers[entry].url) as client:
        chunk = client.act("arm", **seeded_request(config, 1), previous=previous, delay=DELAY)
    assert relative_error(chunk, expected["guided"]) < 0.03
    assert (chunk.real_time_chunking, chunk.n_action_steps) == (True, config["n_action_steps"])
    kept = json.loads(until(lambda: grid[entry].get("/v1/contents", headers=bearer(key)).text))
    assert (kept["request"]["previous"], kept["request"]["delay"], kept["answer"]) == (previous, DELAY, [chunk])


def test_a_split_gguf_file_reaches_every_node_as_a_model_and_as_a_draft(grid, tiny, tmp_path):
    write_gguf(tmp_path / "m.gguf", tiny, "Q8_0", per_part=12)
    last = max(tmp_path.iterdir())
    ok(put(grid["a"], "tiny", last, draft=str(last), replicas=3))
    until(lambda: len(grid.models("a")["tiny"]["nodes"]) == 3)
    assert len({str(scores(complete(grid[node], "tiny"))) for node in "abc"}) == 1


def test_draining_a_node_moves_its_models_and_loses_nothing(grid, tiny):
    (first,) = json.loads(run(grid, f"models add tiny {tiny} --replicas 1 --json"))["nodes"]
    with load_on(grid.servers[min({*"abc"} - {first})].url) as load:
        load.wait_for(5, first)
        assert run(grid, f"nodes drain {first}") == f"{first} is drained\n"
        assert grid[first].get("/readyz").status_code == 503
        assert computed_by(complete(grid[first], "tiny")) != first
        grid.kill(first)
        load.wait_for(10)
    assert not load.failures
    grid.restart(first)
    assert grid.nodes("a")[first]["drained"]
    run(grid, f"nodes resume {first}")
    ok(grid[first].get("/readyz"))
    assert [line.split()[:3] for line in run(grid, "nodes").splitlines()[1:]] == [
        [x, "default", "ready"] for x in "abc"
    ]


def test_a_dedicated_node_computes_for_its_tenant_alone(grid, tiny, reciter):
    own, other = (bearer(new_key(grid["a"], name)) for name in ("acme", "other"))
    run(grid, "nodes dedicate c acme")
    assert "c" in ok(put(grid["a"], "tiny", tiny))["nodes"]
    assert ok(put(grid["a"], "secret", reciter, tenant="acme"))["nodes"] == ["c"]
    assert "c" not in {computed_by(complete(grid[node], "tiny", other)) for node in "abc" * 3}
    assert {computed_by(complete(grid[node], "secret", own)) for node in "abc"} == {"c"}
    assert complete(grid["c"], "secret", other).status_code == 404
    ok(grid["a"].patch("/v1/admin/nodes/b", json={"drained": True}))
    assert "but for tiny" in run(grid, "nodes drain a")
    time.sleep(SPARE_MS / 1000 + 1)  # after which a replica that was taken for spare would be gone
    assert computed_by(complete(grid["c"], "tiny", other, budget_ms=60_000)) != "c"
    for node in "abc":
        ok(grid["b"].patch(f"/v1/admin/nodes/{node}", json={"tenant": None, "drained": False}))


def test_two_adds_at_once_settle_on_one_and_leave_no_files_of_the_other(grid, tiny, reciter):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node, source: ok(put(grid[node], "m", source)), "ab", (tiny, reciter)))
    until(lambda: len({grid.servers[x].trace(complete(grid[x], "m"))["version"] for x in "abc"}) == 1)
    ok(grid["c"].delete("/v1/admin/models/m"))
    assert objects_mb(grid) < 0.1


def test_a_mistaken_change_of_a_node_says_why(grid, http):
    assert refusal(grid["a"].delete("/v1/admin/nodes/b")) == (409, "conflict", "the node b is running; stop it first")
    assert refusal(grid["a"].patch("/v1/admin/nodes/z", json={}))[2] == "there is no node 'z'; there are: a, b, c"
    assert refusal(grid["a"].patch("/v1/admin/nodes/b", json={"drain": True}))[0] == 400
    assert "--grid" in refusal(http.patch("/v1/admin/nodes/test-node", json={"drained": True}))[2]
    assert [(row["name"], row["healthy"]) for row in ok(http.get("/v1/admin/nodes"))["data"]] == [("test-node", True)]
