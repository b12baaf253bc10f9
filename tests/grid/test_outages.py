"""NATS loses its leader, all of its servers, and its files."""

import shutil

import pytest

from substrate.grid.secret import Key
from substrate.grid.shared.stream import stream_name
from tests.support.admin import bearer, complete, new_key, ok, put, refusal, rows
from tests.support.grids import computed_by, grid_of
from tests.support.load import load_on
from tests.support.servers import KEY, until


@pytest.fixture(scope="module")
def grid(tiny):
    with grid_of(nats_servers=3, front=[], back=[f"tiny={tiny}"]) as grid:
        yield grid


def metered(http):
    usage = ok(http.get("/v1/usage", params={"tenant": "admin"}))["data"]
    return {name: sum(row[name] for row in usage) for name in ("requests", "input_tokens", "output_tokens")}


@pytest.mark.full
def test_traces_and_usage_match_the_callers_count_after_the_leader_and_then_all_are_killed(grid, tiny):
    with load_on(*(server.url for server in grid.servers.values())) as load:
        load.wait_for(30)
        grid.nats.kill(grid.nats.leader_of(stream_name(Key(KEY), "traces")))
        load.wait_for(30)
        grid.servers["back"].trace(complete(grid["front"], "tiny", bearer(until(lambda: key_if_possible(grid)))))
        grid.nats.kill()
        load.wait_for(30)
        for change in (new_key(grid["front"], "t"), put(grid["back"], "more", tiny)):
            status, code, message = refusal(change)
            assert (status, code, "NATS" in message, "nothing was changed" in message) == (
                503,
                "grid_unavailable",
                1,
                1,
            )
        load.wait_for(100)
        assert all(row["healthy"] for row in grid.nodes("front").values())
        grid.nats.start()
        load.wait_for(30)
    assert not load.failures
    ids = sorted(each.response.headers["x-request-id"] for each in load)
    for node in grid.servers:
        until(lambda node=node: metered(grid[node]) == load.usage)
        until(lambda node=node: sorted(trace["id"] for trace in grid.traces(node, tenant="admin")) == ids)


def key_if_possible(grid):
    return (made := new_key(grid["front"], "t")).is_success and made


@pytest.mark.full
def test_a_node_starts_without_nats_and_refills_one_that_has_lost_its_files(grid):
    key = bearer(until(lambda: key_if_possible(grid)))
    grid.stop("front")
    ok(grid["back"].patch("/v1/admin/tenants/t", json={"weight": 3}))
    grid.nats.kill()
    shutil.rmtree(grid.nats.folder)
    grid.restart("front")
    assert computed_by(answer := complete(grid["front"], "tiny", key)) == "back"
    with grid.frozen("back"):  # so the node that missed a change is the first to give its copy
        grid.nats.start()
        until(lambda: key_if_possible(grid))
        grid.start("new")
    grid.wait_for_health()
    until(lambda: all(rows(grid[node].get("/v1/admin/tenants"))["t"]["weight"] == 3 for node in grid.servers))
    assert computed_by(complete(grid["new"], "tiny", key)) == "back"
    assert grid.servers["new"].trace(answer)["node"] == "back"
    until(lambda: metered(grid["new"]) == metered(grid["back"]))
