"""A node that holds no model answers as the one that holds them all."""

import asyncio
import json

import aiohttp
import httpx
import msgpack
import pytest

from substrate.grid.peers.link import KEY_ID, ROUTE
from tests.api import test_secrecy as secrecy
from tests.support import kinds
from tests.support.admin import bearer, complete, new_key, ok, refusal
from tests.support.grids import computed_by, grid_of
from tests.support.rpc import connected
from tests.support.servers import AUTHORIZED, eventually, named, until

VARYING = {"id", "created", "created_at", "prompt_tokens_details", "cached_tokens"}


@pytest.fixture(scope="module")
def grid(every_kind):
    with grid_of(front=["--device", "none"], back=named(every_kind)) as grid:
        yield grid


def steady(response):
    if response.headers["content-type"].startswith("audio/"):
        return response.content
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if "{" in line]
    return [json.loads(x, object_hook=lambda x: {key: x[key] for key in x.keys() - VARYING}) for x in lines]


@pytest.mark.parametrize("name", kinds.with_tiny_models(kinds.over_http("")))
def test_each_kind_gives_the_same_answer_over_a_hop(grid, name):
    path, options = kinds.over_http("a river")[name]
    if name in ("chat", "stream", "complete", "respond", "see", "act"):
        options = {"json": options["json"] | {"seed": 7}}
    far, near = (grid[node].post(path, **options) for node in ("front", "back"))
    assert (computed_by(far), steady(far)) == ("back", steady(near))
    traces = [grid.servers["back"].trace(each) for each in (far, near)]
    same = "node", "model", "version", "kind", "input_tokens", "output_tokens", "outcome"
    assert [traces[0][field] for field in same] == [traces[1][field] for field in same]


def test_a_tokenizer_and_a_constraint_answer_over_a_hop(grid):
    chat = {"model": "chat", "messages": [{"role": "user", "content": "hello"}], "seed": 1, "max_tokens": 9}
    for path, body in [
        ("/tokenize", chat | {"return_token_strs": True}),
        ("/detokenize", {"model": "embed", "tokens": [5, 6]}),
        ("/v1/messages/count_tokens", chat),
        ("/v1/messages", chat | {"logit_bias": {97: 100}, "stop_sequences": ["aa"], "min_tokens": 3}),
        ("/v1/chat/completions", chat | {"guided_choice": ["yes", "no"], "stop_token_ids": [1]}),
    ]:
        far, near = (grid[node].post(path, json=body) for node in ("front", "back"))
        assert (computed_by(far), steady(far)) == ("back", steady(near))
    assert ok(grid["front"].get("/tokenizer_info?model=chat")) == ok(grid["back"].get("/tokenizer_info?model=chat"))


def test_grpc_and_a_robots_socket_reach_the_other_node(grid):
    async def act():
        async with aiohttp.ClientSession(grid.servers["front"].url, headers=AUTHORIZED) as session:
            socket = await session.ws_connect("/v1/openpi/arm")
            await socket.receive_bytes()
            await socket.send_bytes(msgpack.packb(kinds.observation("lift")))
            return msgpack.unpackb(await socket.receive_bytes())

    assert "actions" in asyncio.run(act())
    with connected(grid.servers["front"]) as far, connected(grid.servers["back"]) as near:
        for name, (service, fields) in kinds.with_tiny_models(kinds.over_grpc("a river")).items():
            replies = [str(channel.call(service, name, **fields)) for channel in (far, near)]
            assert replies[0]
            assert replies[0] == replies[1] or name not in (
                "Embed",
                "Rerank",
                "Classify",
                "Depth",
                "Transcribe",
                "ModelInfer",
            )


@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/arm", "/v2/models/words", "/v1/admin/models"])
def test_both_describe_the_models_alike(grid, path):
    assert ok(grid["front"].get(path)) == ok(grid["back"].get(path))


@pytest.mark.parametrize(
    "fields", [{"model": "absent"}, {"model": "embed"}, {"prompt": "x" * 3000}, {"prompt": [9999]}, {"seed": 2**70}]
)
def test_a_mistake_gets_the_same_reply(grid, fields):
    far, near = (complete(grid[node], **{"model": "chat"} | fields) for node in ("front", "back"))
    assert (far.status_code, far.json().get("error")) == (near.status_code, near.json().get("error"))


def test_a_request_of_megabytes_travels_in_pieces(grid):
    words = {"name": "words", "datatype": "BYTES", "shape": [2], "data": ["漢" * 900_000, "b"]}
    assert (
        ok(grid["front"].post("/v2/models/words/infer", json={"inputs": [words]}))["outputs"][0]["data"]
        == words["data"]
    )


def test_a_budget_is_kept_or_refused_over_a_hop(grid):
    kept = grid.servers["front"].trace(complete(grid["front"], "chat", budget_ms=60_000))
    assert (kept["on_time"], kept["budget_ms"], kept["predicted_ms"] > 0) == (True, 60_000, True)
    for budget_ms in (0.01, 30):  # too short for the way there, and for the work
        refused = complete(grid["front"], "chat", budget_ms=budget_ms, max_tokens=2000, n=8)
        assert refusal(refused)[:2] == (503, "budget_unmeetable")
        named_ms = refused.json()["error"].get("predicted_ms")
        assert named_ms > budget_ms if "needs a budget" in refusal(refused)[2] else named_ms is None
        assert f"{budget_ms} ms" in refusal(refused)[2]
        assert grid.servers["front"].trace(refused)["outcome"] == "refused"
    assert 'substrate_overloads_total{model="chat"} 2.0' in grid["front"].get("/metrics").text


def test_hanging_up_stops_the_other_nodes_work(grid):
    body = {"model": "chat", "prompt": "x", "max_tokens": 2000, "n": 16, "ignore_eos": True, "stream": True}
    with grid["front"].stream("POST", "/v1/completions", json=body) as response:
        next(response.iter_lines())
    trace = grid.servers["front"].trace(response)
    assert (trace["outcome"], trace["node"]) == ("cancelled", "back")
    until(lambda: "substrate_jobs 0.0" in grid["back"].get("/metrics").text)


def test_a_keys_limits_hold_for_work_done_elsewhere(grid):
    key = bearer(new_key(grid["front"], "small", tokens_per_minute=100))
    assert refusal(complete(grid["front"], "chat", key, max_tokens=500))[:2] == (429, "rate_limit_exceeded")
    assert computed_by(complete(grid["front"], "chat", key)) == "back"


async def test_a_caller_that_leaves_has_used_what_the_other_node_computed(grid):
    def pages_held():
        return float(grid["back"].get("/metrics").text.split("\nsubstrate_cache_pages_held ")[1].split()[0])

    async with httpx.AsyncClient(base_url=grid.servers["front"].url, headers=AUTHORIZED, timeout=60) as http:
        call = asyncio.create_task(complete(http, "chat", {"x-request-id": "left"}, max_tokens=1900, n=64))
        await eventually(lambda: pages_held() > 64 * 6)  # twice what the prompts need
        call.cancel()
        await asyncio.wait([call])
    trace = until(lambda: (found := grid["front"].get("/v1/traces/left")).is_success and found.json())
    assert (trace["outcome"], trace["cost"]) == ("cancelled", None)
    assert trace["output_tokens"] > 64


async def test_the_link_takes_no_key_in_place_of_a_nodes_proof(grid):
    async with aiohttp.ClientSession(grid.servers["back"].url) as session:
        for headers in ({}, AUTHORIZED, {KEY_ID: "0" * 12}):
            with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
                await session.ws_connect(ROUTE, headers=headers)
    until(lambda: ROUTE in grid["front"].get("/v1/admin/audit").text)


def test_no_content_reaches_nats_or_any_nodes_files(grid):
    with httpx.Client(
        base_url=grid.servers["front"].url, headers=bearer(new_key(grid["front"], "t")), timeout=60
    ) as http:
        secrecy.send_over_http(http)
        last = complete(http, "chat", prompt=secrecy.MARKER)
    grid.servers["back"].trace(last)
    files = [*grid.folder.rglob("*"), *(server.log for server in grid.servers.values())]
    assert any(path.suffix == ".blk" for path in files)
    assert not [x for x in files if x.is_file() and any(each in x.read_bytes() for each in secrecy.SPELLINGS)]
