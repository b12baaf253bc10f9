"""Keys, limits, traces, usage and retained content are the Grid's, whichever node is asked."""

import json
import time

import pytest

from tests.support.admin import bearer, complete, new_key, ok, put, refusal
from tests.support.grids import computed_by, grid_of
from tests.support.servers import serving, until


@pytest.fixture(scope="module")
def grid(tiny):
    with grid_of(a=[f"tiny={tiny}"], b=[f"tiny={tiny}"]) as grid:
        yield grid


def usage_of(http, tenant):
    rows = ok(http.get("/v1/usage", params={"tenant": tenant}))["data"]
    return [(row["requests"], row["input_tokens"], row["output_tokens"], row["cost"]) for row in rows]


def test_a_key_works_everywhere_once_made_and_nowhere_once_revoked(grid):
    for here, there in ("ab", "ba") * 5:
        made = new_key(grid[here], "acme")
        ok(complete(grid[there], "tiny", bearer(made)))
        ok(grid[here].delete(f"/v1/admin/keys/{ok(made)['id']}"))
        assert complete(grid[there], "tiny", bearer(made)).status_code == 401
    until(lambda: ok(grid["a"].get("/v1/admin/audit")) == ok(grid["b"].get("/v1/admin/audit")))


def test_each_request_is_traced_and_metered_once_at_every_node(grid):
    key = bearer(new_key(grid["a"], "counted"))
    ok(grid["b"].put("/v1/admin/prices/tiny", json={"input": 1, "output": 10}))
    for node in "ab" * 5:
        ok(complete(grid[node], "tiny", key | {"x-request-id": "same"}))
    until(lambda: usage_of(grid["a"], "counted") == usage_of(grid["b"], "counted") == [(10, 410, 60, 1010)])
    until(lambda: [len(grid.traces(node, tenant="counted")) for node in "ab"] == [10, 10])
    traces = grid.traces("a", tenant="counted")
    assert (traces, len({trace["id"] for trace in traces})) == (grid.traces("b", tenant="counted"), 10)
    assert traces[-1]["id"] == "same"


def test_a_fallback_reported_at_one_node_joins_its_request_at_another(grid):
    key = bearer(new_key(grid["a"], "fallen"))
    report = {"id": "late", "time": time.time(), "model": "tiny", "budget_ms": 5, "reason": "timeout"}
    ok(grid["b"].post("/v1/traces/fallbacks", json={"data": [report]}, headers=key))
    ok(complete(grid["a"], "tiny", key | {"x-request-id": "late"}))

    def seen(node):
        return [(x["id"], x["outcome"], x["fell_back"]) for x in grid.traces(node, tenant="fallen")]

    until(lambda: seen("a") == seen("b") == [("late", "answered", True)])


def test_a_rate_limit_and_a_cap_used_up_at_one_node_hold_at_the_other(grid):
    ok(grid["b"].put("/v1/admin/prices/tiny", json={"input": 1, "output": 10}))
    paced, capped = (new_key(grid["a"], "small", **x) for x in ({"requests_per_minute": 2}, {"spend_cap": 250}))
    for key in (paced, capped) * 2:
        ok(complete(grid["a"], "tiny", bearer(key)))
    until(lambda: usage_of(grid["b"], "small") == [(4, 164, 24, 404)])
    time.sleep(1)  # for a heartbeat, which nothing shows
    assert refusal(complete(grid["b"], "tiny", bearer(paced)))[:2] == (429, "rate_limit_exceeded")
    assert refusal(complete(grid["b"], "tiny", bearer(capped)))[:2] == (429, "insufficient_quota")


def test_retained_content_is_exported_and_deleted_at_any_node_even_while_one_is_away(grid):
    def prompts(node):
        lines = grid[node].get("/v1/contents", headers=key).raise_for_status().text.splitlines()
        return sorted(json.loads(line)["request"]["prompts"][0] for line in lines)

    key = bearer(new_key(grid["a"], "keeper", role="owner"))
    ok(grid["a"].put("/v1/retention", json={"keep_for": "1h"}, headers=key))
    for node in "ab":
        ok(complete(grid[node], "tiny", key | {"x-request-id": node}, prompt=f"at {node}"))
    until(lambda: prompts("a") == prompts("b") == ["at a", "at b"])
    grid.stop("b")
    assert refusal(grid["a"].get("/v1/contents", headers=key))[:2] == (503, "node_lost")
    assert ok(grid["a"].delete("/v1/contents/b", headers=key)) == {"deleted": 0, "pending": ["b"]}
    grid.restart("b")
    until(lambda: grid["a"].delete("/v1/contents/none", headers=key).status_code == 404)
    assert prompts("a") == ["at a"]


def test_a_server_that_stood_alone_brings_its_data_when_it_joins(grid, reciter):
    with serving("--data-dir", grid.folder / "old") as server, server.http() as http:
        ok(put(http, "poet", reciter, tenant="early"))
        ok(put(http, "tiny", reciter))
        key, revoked = new_key(http, "early"), new_key(http, "early")
        ok(http.delete(f"/v1/admin/keys/{ok(revoked)['id']}"))
        first = complete(http, "poet", bearer(key))
        server.stop()
    before = grid.models("a")["tiny"]
    grid.start("old")
    assert grid.models("old")["tiny"] == before
    assert grid.servers["a"].trace(first)["tenant"] == "early"
    until(lambda: usage_of(grid["b"], "early") == [(1, 41, 6, 0)])
    grid.stop("old")
    assert computed_by(complete(grid["a"], "poet", bearer(key))) in "ab"
    assert complete(grid["a"], "poet", bearer(revoked)).status_code == 401
    assert complete(grid["a"], "poet", bearer(new_key(grid["a"], "other"))).status_code == 404
    ok(grid["a"].delete("/v1/admin/nodes/old"))
    assert grid.nodes("b").keys() == {"a", "b"}
