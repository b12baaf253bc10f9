"""Nodes are killed, frozen and restarted while callers ask."""

import contextlib
import json

import pytest

from tests.support.admin import complete, ok, refusal
from tests.support.families import seeded_family
from tests.support.grids import grid_of
from tests.support.load import load_on
from tests.support.scripted import function
from tests.support.servers import until

LONG = {"model": "tiny", "prompt": "Once", "max_tokens": 1800, "ignore_eos": True, "seed": 3, "frequency_penalty": 0.1}


@pytest.fixture(scope="module")
def whole_grid(tiny):
    with grid_of(front=[], a=[f"tiny={tiny}"], b=[f"tiny={tiny}"]) as grid:
        yield grid


@pytest.fixture
def grid(whole_grid):
    for name in {"front", "a", "b"} - whole_grid.servers.keys():
        whole_grid.restart(name)
    whole_grid.wait_for_health()
    return whole_grid


@contextlib.contextmanager
def killed(grid, name):
    grid.kill(name)
    yield


def frozen(grid, name):
    return grid.frozen(name)


@pytest.mark.parametrize("fault", [frozen, killed])
def test_no_best_effort_request_fails_with_a_node(grid, fault):
    with load_on(grid.servers["front"].url, budgets_ms=(None, None, None, None, 400, 400)) as load:
        load.wait_for(5, "a")
        load.wait_for(5, "b")
        with fault(grid, "a"):
            until(lambda: not grid.nodes("front")["a"]["healthy"])
            known = len(load)
            load.wait_for(30)
            assert "a" not in {each.node for each in load[known + 6 :]}
    assert all(budget_ms and '"budget_' in text for budget_ms, text in load.failures), load.failures


@pytest.mark.full
def test_a_rolling_restart_fails_no_request(grid):
    with load_on(*(server.url for server in grid.servers.values())) as load:
        for name in ("a", "front", "b"):
            load.wait_for(10)
            grid.stop(name)
            grid.restart(name)
        load.wait_for(5, "b")
    assert not load.failures
    ids = {each.response.headers["x-request-id"] for each in load}
    until(lambda: ids <= {trace["id"] for trace in grid.traces("a")})


@pytest.mark.parametrize(("fault", "fields"), [(frozen, {"logprobs": 0}), (frozen, {"n": 2}), (killed, {})])
def test_a_stream_goes_on_from_where_its_node_stopped(grid, fault, fields):
    check_a_stream_through(fault, grid, fields)


@pytest.mark.full
def test_a_hybrid_models_stream_goes_on_though_its_state_is_lost():
    model = f"tiny={seeded_family('qwen3_5')}"
    with grid_of(front=[], a=[model], b=[model]) as grid:
        check_a_stream_through(killed, grid, {})


def check_a_stream_through(fault, grid, fields):
    whole, texts = ok(grid["front"].post("/v1/completions", json=LONG | fields)), ["", ""]
    body = LONG | fields | {"stream": True, "stream_options": {"include_usage": True}}
    with grid["front"].stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        said = [next(lines) for _ in range(20)]
        with fault(grid, first := response.headers["Substrate-Node"]):
            *chunks, last = [json.loads(line[6:]) for line in [*said, *lines] if "{" in line]
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert list(filter(None, texts)) == [choice["text"] for choice in whole["choices"]]
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    trace = grid.servers["front"].trace(response)
    assert ({first, trace["node"]}, trace["output_tokens"]) == ({"a", "b"}, whole["usage"]["completion_tokens"])


def test_a_call_goes_on_under_its_grammar_and_its_id(grid):
    tool = {"type": "function", "function": function("f", word={"type": "string", "pattern": "^[a-z]{1500}$"})}
    body = {"model": "tiny", "messages": [{"role": "user", "content": "x"}], "seed": 1, "tools": [tool]}
    body |= {"tool_choice": "required", "parallel_tool_calls": False}
    (whole,) = ok(grid["front"].post("/v1/chat/completions", json=body))["choices"][0]["message"]["tool_calls"]
    with grid["front"].stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        said = [next(lines) for _ in range(20)]
        with grid.frozen(first := response.headers["Substrate-Node"]):
            deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in [*said, *lines] if "{" in line]
    grid.wait_for_health()
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    assert "".join(piece["function"]["arguments"] for piece in pieces) == whole["function"]["arguments"]
    assert (sum("id" in piece for piece in pieces), grid.servers["front"].trace(response)["node"] != first) == (1, True)


def test_with_all_of_its_nodes_lost_a_model_is_unavailable_and_not_unknown(grid):
    with grid.frozen("a"), grid.frozen("b"):
        until(lambda: sum(row["healthy"] for row in grid.nodes("front").values()) == 1)
        assert refusal(complete(grid["front"], "tiny", budget_ms=500))[:2] == (503, "model_unavailable")
