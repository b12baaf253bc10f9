"""Measures what a node's work costs, and then simulates large Grids with the real router and scheduler.

python -m benchmarks.large_grid [--rate 120000]
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import math
import random
import re
import ssl
import time
import zlib
from statistics import median, stdev

import msgspec
import psutil
import uvloop

from benchmarks import servers
from benchmarks.grid import EMBED
from benchmarks.offers import embedding, offer
from substrate.cli.output import print_table
from substrate.core.traces import Trace
from substrate.grid.peers import codec
from substrate.grid.peers.member import BEAT_MS
from substrate.grid.peers.messages import Beat
from substrate.grid.secret import Secret
from substrate.grid.shared.bus import Bus
from substrate.grid.shared.stream import Stream
from tests.support.grid_simulator import Costs, GridSimulator, on_time
from tests.support.grids import grid_of
from tests.support.servers import KEY, until

TOKENS, BUDGET_MS, REGIONS = 16, 100, 12
BEATS, TRACES = 20_000, 200_000


def loop_ms(server):
    """The processor time of its event loop."""
    thread = psutil.Process(server.process.pid).threads()[0]
    return (thread.user_time + thread.system_time) * 1000


def device_ms(http, texts):
    reply = http.post("/v1/embeddings", json={"model": "embed", "input": [embedding(TOKENS)["input"]] * texts})
    return float(re.search(r"compute;dur=([\d.]+)", reply.headers["Server-Timing"])[1])


def per_request_ms(entry, *nodes):
    before = list(map(loop_ms, nodes))
    count = len(uvloop.run(offer([entry.url], 200, 15, TOKENS, BUDGET_MS)))
    return [(loop_ms(node) - ms) / count for node, ms in zip(nodes, before, strict=True)]


@contextlib.asynccontextmanager
async def bus_to(nats):
    """This process stands in for the other nodes of a large Grid."""
    running = asyncio.create_task((bus := Bus([nats.url], ssl.create_default_context(), Secret(KEY))).run(len))
    while not bus.is_up:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    yield bus
    await bus.client.flush()
    running.cancel()


async def send_beats(nats):
    beat = codec.encode(Beat(name="far", run="0" * 16, number=1, state="ready", step_ms={"e": 1.0}, busy={"e": 0.5}))
    async with bus_to(nats) as bus:
        for _ in range(BEATS // 4):
            for _ in range(4):
                await bus.beat(beat)
            await asyncio.sleep(0.001)


async def send_traces(nats):
    async with bus_to(nats) as bus:
        for _ in range(TRACES // 50):
            fields = {"tenant": "t", "model": "embed", "outcome": "answered", "budget_ms": 100, "latency_ms": 9.5}
            rows = [
                (random.randbytes(16), Trace(id=f"req_{random.randbytes(16).hex()}", time=time.time(), **fields))
                for _ in range(50)
            ]
            await Stream(bus, "traces").publish("far.0", zlib.compress(msgspec.msgpack.encode(rows), 1))
    return rows[-1][1].id


def measure():
    """With a core for the device and one for the loop. Returns Costs' times, a beat's and a trace's."""
    with grid_of(front=[], back=[EMBED]) as grid:
        front, back = grid.servers["front"], grid.servers["back"]
        ones, eights = zip(*([device_ms(grid["back"], texts) for texts in (1, 8)] for _ in range(300)), strict=True)
        row_ms = (median(eights) - median(ones)) / (7 * TOKENS)
        step = max(median(ones) - row_ms * TOKENS, 0.01), row_ms, stdev(map(math.log, ones))
        request = *per_request_ms(back, back), *per_request_ms(front, front, back)
        grid.stop("back")
        before = loop_ms(front)
        uvloop.run(send_beats(grid.nats))
        beat_ms = (loop_ms(front) - before) / BEATS
        with grid.frozen("front"):
            last = uvloop.run(send_traces(grid.nats))
        started = time.perf_counter()
        until(lambda: time.sleep(0.2) or grid["front"].get("/v1/traces?limit=1").json()["data"][0]["id"] == last)
        return *step, *request, beat_ms, (time.perf_counter() - started) * 1000 / TRACES


def simulate(costs, regions, nodes, rate, seconds, failing_at_ms=None):
    simulator = GridSimulator(costs, regions, nodes, BUDGET_MS)
    if failing_at_ms:
        simulator.at(failing_at_ms, simulator.fail, 0)
    gc.freeze()
    return simulator, simulator.run(rate, seconds)


def one_region(costs, rate):
    """Adds nodes until 99% of the requests are on time."""
    rows, nodes = [], math.ceil(rate / 1000 * max(costs.step_ms + costs.row_ms * TOKENS, 2 * costs.whole_ms))
    while not rows or (rows[-1]["on_time_percent"] < 99 and len(rows) < 8):
        simulator, outcomes = simulate(costs, 1, nodes, rate, 1)
        spent = [sum(getattr(x, name) for x in simulator.regions[0]) / nodes / 10 for name in ("device_ms", "loop_ms")]
        rows.append({"nodes": nodes, "on_time_percent": 100 * on_time(outcomes), "missed": outcomes["missed"]})
        rows[-1] |= {"device_percent": spent[0], "loop_percent": spent[1]}
        nodes = math.ceil(nodes * 1.12)
    print_table(rows)
    return rows[-1]["nodes"]


def regions(costs, rate, nodes):
    """The same requests over twelve regions, each of which has a fifth more than its part of the nodes."""
    each = math.ceil(nodes / REGIONS * 1.2)
    print(f"{REGIONS} regions of {each} nodes and {rate / REGIONS:,.0f} requests a second; one fails at 0.5 s")
    simulator, _ = simulate(costs, REGIONS, each, rate / REGIONS, 3, failing_at_ms=500)
    names = dict.fromkeys(itertools.chain(*simulator.outcomes.values()))
    print_table(
        [
            {"from_s": at} | {x: 100 * seen[x] / seen.total() for x in names}
            for at, seen in sorted(simulator.outcomes.items())
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rate", type=int, default=120_000, help="requests a second")
    parser.add_argument("--costs", type=float, nargs=8, help="as an earlier run printed them, in place of measuring")
    options = parser.parse_args()
    print(servers.hardware())
    *own, beat_ms, trace_ms = figures = options.costs or measure()
    costs, rate = Costs(TOKENS, *own), options.rate
    print(f"{costs}\n--costs {' '.join(f'{each:.3g}' for each in figures)}", flush=True)
    nodes = one_region(costs, rate)
    print(f"NATS would deliver {nodes * (nodes - 1) * 1000 / BEAT_MS:,.0f} heartbeats a second")
    print(f"heartbeats would take {100 * (nodes - 1) * beat_ms / BEAT_MS:.0f}% of each event loop")
    print(f"each node would need {rate * trace_ms / 1000:.1f} s for every second's traces", flush=True)
    regions(costs, rate, nodes)


if __name__ == "__main__":
    main()
