"""This release upgrades what the first one kept in NATS, and bears with what a later one adds."""

import asyncio
import hmac
import json
import subprocess
import zlib
from pathlib import Path

import aiohttp
import msgpack
import nats
import numpy as np
import pytest

from substrate.core.errors import UnavailableError
from substrate.grid.peers import codec
from substrate.grid.peers.calls import Caller
from substrate.grid.peers.link import dial
from substrate.grid.peers.messages import Hello
from substrate.grid.secret import Key
from tests.grid.formats.record import vocabulary
from tests.grid.formats.samples import CALLS, REPLIES
from tests.support import graphs
from tests.support.admin import bearer, new_key, ok, put
from tests.support.grids import grid_of
from tests.support.servers import KEY, run_command, until

WIRE, NATS = (
    json.loads((Path(__file__).parent / name).read_text()) for name in ("second/wire.json", "first/nats.json")
)
SIGNER = hmac.digest(KEY.encode(), b"substrate grid", "sha256")


def test_every_class_that_travelled_keeps_its_fields_and_their_defaults():
    now = vocabulary()
    for name, fields in WIRE["classes"].items():
        assert fields.items() <= now[name].items(), name
        assert all(now[name][new] for new in now[name].keys() - fields), f"{name}'s new fields need plain defaults"


def test_recorded_frames_are_read_and_written_as_they_were():
    assert codec.decode_calls(bytes.fromhex(WIRE["calls"])) == CALLS
    assert codec.decode(bytes.fromhex(WIRE["replies"])) == REPLIES
    assert codec.encode(CALLS).hex() == WIRE["calls"]


def sign(subject, data):
    return hmac.digest(SIGNER, subject.encode() + b" " + data, "sha256") + data


def as_recorded(stream, subject, signed):
    return signed


def with_new_fields(stream, subject, signed):
    data, new = signed[32:], {"from_later": 1}
    if stream == "register":
        body = json.loads((change := json.loads(data))["body"]) | new
        body |= {"listing": body["listing"] | new} if "listing" in body else {}
        return sign(subject, json.dumps(change | new | {"body": json.dumps(body)}).encode())
    rows = msgpack.unpackb(zlib.decompress(data))["rows"]
    if stream in ("traces", "audit"):
        rows = [row | new if stream == "audit" else [row[0], row[1] | new] for row in rows]
    return sign(subject, zlib.compress(msgpack.packb({"rows": rows} | new)))


async def fill(url, rewrite):
    jetstream = (client := await nats.connect(url)).jetstream()
    for name, stream in NATS["streams"].items():
        subjects = [f"substrate.{name}.>"]
        await jetstream.add_stream(name=f"substrate_{name}", description=stream["description"], subjects=subjects)
        for subject, data in stream["messages"]:
            await jetstream.publish(subject, rewrite(name, subject, bytes.fromhex(data)))
    bucket = await jetstream.create_object_store("substrate_models_default")
    for name, data in NATS["objects"].items():
        await bucket.put(name, bytes.fromhex(data))
    await client.close()


@pytest.fixture(scope="module", params=[as_recorded, with_new_fields])
def grid(request):
    """The recorded node, with an empty data folder."""
    with grid_of() as grid:
        asyncio.run(fill(grid.nats.url, request.param))
        before = grid.nats.stored()
        if request.param is as_recorded:
            assert "run `substrate nodes upgrade`" in said_by(grid, "serve", *grid.arguments("a"))
            assert "another secret" in said_by(grid, "nodes", "upgrade", SUBSTRATE_ADMIN_KEY="sk-other")
        assert "is upgraded" in said_by(grid, "nodes", "upgrade")
        plain = [
            b"acme",
            b"affine",
            *(x for name, data in NATS["objects"].items() for x in (name.encode(), bytes.fromhex(data))),
        ]
        assert [(each in before, each in grid.nats.stored()) for each in plain] == [(True, False)] * len(plain)
        grid.start("a", "--trace-age", "36500d")
        yield grid


def said_by(grid, *arguments, **variables):
    done = run_command(*arguments, **{"SUBSTRATE_ADMIN_KEY": KEY, "SUBSTRATE_GRID": grid.nats.url} | variables)
    return " ".join((done.stdout + done.stderr).split())


def test_a_node_serves_from_what_nats_holds(grid):
    def listed(path):
        return until(lambda: ok(grid["a"].get(path))["data"])

    assert grid.nodes("a")["a"]["tenant"] == "acme"
    assert [(x["id"], x["model"], x["outcome"], x["cost"]) for x in listed("/v1/traces")] == [
        ("first", "affine", "answered", 5)
    ]
    assert [(x["tenant"], x["requests"], x["cost"]) for x in listed("/v1/usage")] == [("acme", 1, 5)]
    until(lambda: "POST /v1/admin/keys" in {x["action"] for x in listed("/v1/admin/audit")})
    answer = graphs.infer(grid["a"], "affine", bearer(NATS["key"]), x=np.ones((1, 3), np.float32))
    assert (graphs.values(answer), grid.servers["a"].trace(answer)["cost"]) == ([1, 2, 3], 5)


async def test_a_call_of_a_later_release_is_refused_and_the_link_lasts(grid):
    async with aiohttp.ClientSession() as session, dial(session, Key(KEY), "b", "a", grid.servers["a"].url) as link:
        caller = Caller(link.send, lambda _: None)
        reading = asyncio.create_task(link.run(caller.receive, codec.decode))
        later, known = caller.ask([msgpack.ExtType(0, b"Novelty"), {}]), caller.ask(Hello())
        with pytest.raises(UnavailableError, match="the node a runs an earlier release, which does not know Novelty"):
            await asyncio.wait_for(later.next(), 60)
        assert "affine" in (await known.next())[1]
        reading.cancel()


@pytest.mark.full
def test_a_grid_of_the_real_first_release_is_upgraded_and_that_release_then_refuses_it(tmp_path):
    archive = subprocess.run(
        ["git", "archive", "6d6c3c1", "src"], cwd=Path(__file__).parents[3], capture_output=True, check=True
    )
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    first, x = {"PYTHONPATH": str(tmp_path / "src")}, np.ones((1, 3), np.float32)
    with grid_of(nats_servers=3) as grid:
        for name in "ab":
            grid.start(name, **first)
        key = bearer(new_key(grid["a"], "acme-robots"))
        ok(put(grid["a"], "affine", graphs.saved(tmp_path, graphs.AFFINE), tenant="acme-robots"))
        answers = [graphs.infer(grid[name], "affine", key, x=x) for name in "ab"]
        assert "still running" in said_by(grid, "nodes", "upgrade")
        for name in "ab":
            grid.stop(name)
        assert b"acme-robots" in grid.nats.stored()
        assert "is upgraded" in said_by(grid, "nodes", "upgrade")
        assert "no Grid that needs" in said_by(grid, "nodes", "upgrade")
        until(lambda: b"acme-robots" not in grid.nats.stored())
        assert "format 2, from a newer Substrate" in said_by(grid, "serve", *grid.arguments("b"), **first)
        for name in "new", "a":  # the first has only what NATS has
            grid.start(name)
            assert [grid.servers[name].trace(each)["outcome"] for each in answers] == ["answered"] * 2
            assert graphs.values(graphs.infer(grid[name], "affine", key, x=x)) == [1, 2, 3]
        usage = {"tenant": "acme-robots"}
        until(lambda: sum(row["requests"] for row in ok(grid["new"].get("/v1/usage", params=usage))["data"]) == 4)
