"""This release reads what the first one kept in NATS and sent between nodes, and bears with what a later one adds."""

import asyncio
import json
import zlib
from pathlib import Path

import aiohttp
import msgpack
import nats
import numpy as np
import pytest

from substrate.api.images import RawImage
from substrate.api.rest.vision import DetectParameters, SegmentParameters
from substrate.core.errors import UnavailableError
from substrate.grid.peers import codec
from substrate.grid.peers.calls import Caller
from substrate.grid.peers.link import dial
from substrate.grid.peers.messages import Hello
from substrate.grid.secret import Secret
from tests.grid.formats.record import BUCKET, vocabulary
from tests.grid.formats.samples import CALLS, REPLIES
from tests.support import graphs
from tests.support.admin import bearer, ok
from tests.support.grids import grid_of
from tests.support.servers import KEY, until

WIRE, NATS = (json.loads((Path(__file__).parent / "first" / f"{name}.json").read_text()) for name in ("wire", "nats"))
SECRET = Secret(KEY)


def test_every_class_that_travelled_keeps_its_fields_and_their_defaults():
    now = vocabulary()
    for name, fields in WIRE["classes"].items():
        assert fields.items() <= now[name].items(), name
        assert all(now[name][new] for new in now[name].keys() - fields), f"{name}'s new fields need plain defaults"


def test_recorded_frames_are_read_and_written_as_they_were():
    assert codec.decode_calls(bytes.fromhex(WIRE["calls"])) == CALLS
    assert codec.decode(bytes.fromhex(WIRE["replies"])) == REPLIES
    assert codec.encode(CALLS).hex() == WIRE["calls"]


@pytest.mark.parametrize("parameters", [DetectParameters, SegmentParameters])
def test_a_frame_without_a_camera_has_only_fields_that_the_first_release_knows(parameters):
    for camera, new in (None, set()), ("", set()), ("dock", {"camera"}):
        request = parameters(model="m", image=RawImage((1, 1, 3), b"rgb"), camera=camera).to_request()
        name, fields = msgpack.unpackb(codec.encode(request))
        assert fields.keys() - WIRE["classes"][name.data.decode()].keys() == new
        assert (fields["image"][0].data, list(fields["image"][1])) == (b"Image", ["source"])


def as_recorded(stream, subject, signed):
    return signed


def with_new_fields(stream, subject, signed):
    data, new = SECRET.verified(subject, signed), {"from_later": 1}
    if stream == "register":
        body = json.loads((change := json.loads(data))["body"]) | new
        body |= {"listing": body["listing"] | new} if "listing" in body else {}
        return SECRET.sign(subject, json.dumps(change | new | {"body": json.dumps(body)}).encode())
    rows = msgpack.unpackb(zlib.decompress(data))["rows"]
    if stream in ("traces", "audit"):
        rows = [row | new if stream == "audit" else [row[0], row[1] | new] for row in rows]
    return SECRET.sign(subject, zlib.compress(msgpack.packb({"rows": rows} | new)))


async def fill(url, rewrite):
    jetstream = (client := await nats.connect(url)).jetstream()
    for name, stream in NATS["streams"].items():
        subjects = [f"substrate.{name}.>"]
        await jetstream.add_stream(name=f"substrate_{name}", description=stream["description"], subjects=subjects)
        for subject, data in stream["messages"]:
            await jetstream.publish(subject, rewrite(name, subject, bytes.fromhex(data)))
    bucket = await jetstream.create_object_store(BUCKET)
    for name, data in NATS["objects"].items():
        await bucket.put(name, bytes.fromhex(data))
    await client.close()


@pytest.fixture(scope="module", params=[as_recorded, with_new_fields])
def grid(request):
    """The recorded node, with an empty data folder."""
    with grid_of() as grid:
        asyncio.run(fill(grid.nats.url, request.param))
        grid.start("a", "--trace-age", "36500d")
        yield grid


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
    async with aiohttp.ClientSession() as session, dial(session, SECRET, "a", grid.servers["a"].url) as link:
        caller = Caller(link.send, lambda _: None)
        reading = asyncio.create_task(link.run(caller.receive, codec.decode))
        later, known = caller.ask([msgpack.ExtType(0, b"Novelty"), {}]), caller.ask(Hello())
        with pytest.raises(UnavailableError, match="the node a runs an earlier release, which does not know Novelty"):
            await asyncio.wait_for(later.next(), 60)
        assert "affine" in (await known.next())[1]
        reading.cancel()
