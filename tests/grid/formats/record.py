"""Records what this release keeps in NATS and sends between nodes, for later ones to read.

python -m tests.grid.formats.record FOLDER

A recording is never made again once it is released. A release that adds to a format records a folder of its own.
"""

import asyncio
import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import nats
import numpy as np

from substrate.core import errors
from substrate.grid.peers import codec
from tests.grid.formats.samples import CALLS, REPLIES
from tests.support import graphs
from tests.support.admin import bearer, new_key, ok, put
from tests.support.grids import grid_of


def vocabulary():
    """Each class that travels, with its fields' defaults. A field that is always sent has none."""

    def spelled(fields):
        return {name: "" if x is dataclasses.MISSING else codec.encode(x).hex() for name, x in fields.items()}

    classes = {kind.__name__: spelled(fields) for kind, fields in codec._DEFAULTS.items()}
    classes |= {kind.__name__: {} for kind in errors.SubstrateError.__subclasses__()}
    return {name: fields for name, fields in classes.items() if not name.startswith("_")}


async def held_by(url):
    """Each stream's description and messages, of buckets too."""
    client, streams = await nats.connect(url), {}
    for info in await (jetstream := client.jetstream()).streams_info():
        reader = await jetstream.subscribe(">", stream=info.config.name)
        messages = [await reader.next_msg() for _ in range(info.state.messages)]
        streams[info.config.name] = {
            "description": info.config.description,
            "subjects": info.config.subjects,
            "messages": [[each.subject, each.data.hex()] for each in messages],
        }
    await client.close()
    return {"streams": streams}


def record_nats():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), grid_of(a=[]) as grid:
        source = graphs.saved(Path("/proc/self/cwd"), graphs.AFFINE)  # a path that is any machine's
        key = new_key(grid["a"], "acme", requests_per_minute=1000)
        ok(grid["a"].patch("/v1/admin/nodes/a", json={"tenant": "acme"}))
        ok(put(grid["a"], "affine", source, tenant="acme", pinned=True))
        ok(grid["a"].put("/v1/admin/prices/affine", json={"input": 2, "output": 3}))
        ok(graphs.infer(grid["a"], "affine", bearer(key) | {"x-request-id": "first"}, x=np.ones((1, 3), np.float32)))
        grid.stop("a")
        return {"key": ok(key)["key"]} | asyncio.run(held_by(grid.nats.url))


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    wire = {"classes": vocabulary(), "calls": codec.encode(CALLS).hex(), "replies": codec.encode(REPLIES).hex()}
    (folder / "wire.json").write_text(json.dumps(wire, indent=1, sort_keys=True) + "\n")
    (folder / "nats.json").write_text(json.dumps(record_nats(), indent=1) + "\n")
