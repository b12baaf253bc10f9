"""Does a node's work grow with the Grid? What would a large one need? Both with traces in ClickHouse.

python -m benchmarks.large_grid [--members 8 64 256] [--rate 120000] [SCENARIO ...]
"""

import asyncio
import contextlib
import gc
import itertools
import logging
import math
import multiprocessing
import os
import random
import re
import resource
import time
from pathlib import Path
from statistics import median, stdev

import psutil
import uvloop

from benchmarks.command import announced, parser_for
from benchmarks.grid import EMBED
from benchmarks.offers import Pool, arrivals, embedding, offer, post, send
from substrate.cli.output import print_table
from substrate.grid.peers.member import BEAT_MS
from substrate.grid.peers.members import Members
from substrate.grid.peers.notices import Notices
from tests.support.admin import new_key, ok
from tests.support.clickhouse import clickhouse
from tests.support.grid_simulator import Costs, GridSimulator, on_time
from tests.support.grids import grid_of
from tests.support.members import start_member
from tests.support.servers import family_of, until

TOKENS, BUDGET_MS, REGIONS = 16, 100, 12
OWN_RATE, STRETCH_S = 100, 6  # of the node that is measured
SETTLE_S = 3  # for news of members to spread
HOSTED = 32  # members in a process
OTHERS_EVERY_S = 10  # each of the others has a request so often, since all share this machine


def python_ms(server):
    """The processor time of all its processes and threads, but for the threads that compute."""

    def computes(process, thread):
        return Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text().strip() == "substrate-pool"

    pool = (x.user_time + x.system_time for each in family_of(server) for x in each.threads() if computes(each, x))
    return 1000 * (sum(sum(each.cpu_times()[:2]) for each in family_of(server)) - sum(pool))


def host_members(names, nats_url, folder, store_url, key, has_joined):
    """Runs in a process of its own. These members say all that real ones do, and answer calls. But they follow nobody
    and read no notices, since 256 that did would need three cores."""

    async def live(member):
        while True:
            await asyncio.sleep(random.expovariate(1 / OTHERS_EVERY_S))
            await member.embed("embed", key)

    async def main():
        members = [await start_member(name, nats_url, folder, trace_store=store_url) for name in names]
        if names[0] == "m0":
            await members[0].add_model("embed", 10**6)
        has_joined.set()
        await asyncio.gather(*map(live, members))

    Notices.keep_reading = Notices.catch_up = lambda _: asyncio.sleep(0)
    Members._choose = lambda _: None
    os.nice(5)
    logging.disable()
    gc.disable()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(main())


def growth(options):
    """A real front end passes 100 requests a second, of a key with limits, to members with stand-ins for devices."""

    async def load(rate):
        body = embedding(TOKENS, encoding_format="base64")
        async with Pool(front.url, 4) as pool:
            timed = [(at_s, pool, post("/v1/embeddings", body, f"Bearer {key}")) for at_s in arrivals(rate, STRETCH_S)]
            return await send(timed)

    def stretch(rate):
        sockets = psutil.Process(front.process.pid).net_connections()
        (address,) = (each.laddr for each in sockets if each.raddr[1:] == (grid.nats.ports[0],))
        before, started = (python_ms(front), grid.nats.messages(address)), time.perf_counter()
        replies = uvloop.run(load(rate)) if rate else time.sleep(STRETCH_S) or []
        span_s, spent = time.perf_counter() - started, (python_ms(front), grid.nats.messages(address))
        return *((x - y) / span_s for x, y in zip(spent, before, strict=True)), sum(x.status != 200 for x in replies)

    def start_host(names):
        arguments = names, grid.nats.url, grid.folder, store.url, key, (has_joined := spawn.Event())
        hosts.append(host := spawn.Process(target=host_members, args=arguments))
        host.start()
        return host, has_joined

    def holders():
        time.sleep(SETTLE_S)
        return sum(row["state"] == "ready" and "embed" in row["models"] for row in grid.nodes("front").values())

    rows, hosts, spawn = [], [], multiprocessing.get_context("spawn")
    with clickhouse() as store, grid_of() as grid, contextlib.ExitStack() as stack:
        front = grid.start("front", "--device", "none", "--trace-store", store.url)
        stack.callback(lambda: [each.kill() for each in hosts])
        key = ok(new_key(grid["front"], "t", requests_per_minute=10**6, spend_cap=10**12))["key"]
        for fewer, count in itertools.pairwise([1, *options.members]):
            names = [f"m{n}" for n in range(fewer - 1, count - 1)]
            with grid.frozen("front"):  # and each host too, once its members have joined: that takes both cores
                for each in hosts:
                    psutil.Process(each.pid).suspend()
                for start in range(0, len(names), 2 * HOSTED):
                    groups = [names[start : start + 2 * HOSTED][half::2] for half in (0, 1)]
                    started = list(map(start_host, filter(None, groups)))
                    assert all(has_joined.wait(120) for _, has_joined in started)
                    for host, _ in started:
                        psutil.Process(host.pid).suspend()
                for each in hosts:
                    psutil.Process(each.pid).resume()
                time.sleep(SETTLE_S)
            until(lambda count=count: holders() == count - 1)
            time.sleep(SETTLE_S)
            (idle_ms, idle_messages, _), (busy_ms, messages, failed) = stretch(0), stretch(OWN_RATE)
            rows.append({"members": count, "idle_ms_per_s": idle_ms, "idle_messages_per_s": idle_messages})
            rows[-1] |= {"ms_per_s": busy_ms, "messages_per_s": messages, "failed": failed}
            print(rows[-1], flush=True)
        for each in hosts:
            each.kill()
    print_table(rows)


def device_ms(http, texts):
    reply = http.post("/v1/embeddings", json={"model": "embed", "input": [embedding(TOKENS)["input"]] * texts})
    return float(re.search(r"compute;dur=([\d.]+)", reply.headers["Server-Timing"])[1])


def spent_ms(nodes, work):
    """By each node, for each second of the work; and how many results it has for each."""
    before, started, count = list(map(python_ms, nodes)), time.perf_counter(), len(work() or ())
    span_s = time.perf_counter() - started
    return [(python_ms(node) - ms) / span_s for node, ms in zip(nodes, before, strict=True)], count / span_s


def measure():
    """With a core for the device and one for the rest. Returns the times of Costs."""

    def per_request_ms(entry, *nodes):
        spent, rate = spent_ms(nodes, lambda: uvloop.run(offer([entry.url], 200, STRETCH_S, TOKENS, BUDGET_MS)))
        return [max(ms - idle[node.url], 0) / rate for node, ms in zip(nodes, spent, strict=True)]

    with clickhouse() as store, grid_of(back=[EMBED, "--trace-store", store.url]) as grid:
        back, flags = grid.servers["back"], ("--device", "none", "--trace-store", store.url)
        ones, eights = zip(*([device_ms(grid["back"], texts) for texts in (1, 8)] for _ in range(200)), strict=True)
        row_ms = max(median(eights) - median(ones), 0) / (7 * TOKENS)
        step = max(median(ones) - row_ms * TOKENS, 0.01), row_ms, stdev(map(math.log, ones))
        grid.start_all(front=flags)
        nodes = (front := grid.servers["front"]), back
        idle = dict(zip((front.url, back.url), spent_ms(nodes, lambda: time.sleep(STRETCH_S))[0], strict=True))
        request = *per_request_ms(back, back), *per_request_ms(front, front, back)
        grid.start_all(**{f"more{n}": flags for n in range(5)})
        (with_more_ms,), _ = spent_ms([back], lambda: time.sleep(STRETCH_S))
        return *step, *request, idle[back.url], max(with_more_ms - idle[back.url], 0) / 5


def simulate(costs, regions, nodes, rate, seconds, failing_at_ms=None):
    simulator = GridSimulator(costs, regions, nodes, BUDGET_MS)
    if failing_at_ms:
        simulator.at(failing_at_ms, simulator.fail, 0)
    gc.freeze()
    return simulator, simulator.run(rate, seconds)


def one_region(costs, rate):
    """Adds nodes until 99% of the requests are on time."""
    rows, nodes = [], math.ceil(rate / 1000 * max(costs.step_ms + costs.row_ms * TOKENS, 1.5 * costs.whole_ms))
    while not rows or (rows[-1]["on_time_percent"] < 99 and len(rows) < 8):
        simulator, outcomes = simulate(costs, 1, nodes, rate, 0.6)
        spent = [sum(getattr(x, name) for x in simulator.regions[0]) / nodes / 10 for name in ("device_ms", "loop_ms")]
        rows.append({"nodes": nodes, "on_time_percent": 100 * on_time(outcomes), "missed": outcomes["missed"]})
        rows[-1] |= {"device_percent": spent[0], "loop_percent": spent[1]}
        nodes = math.ceil(nodes * 1.12)
    print_table(rows)
    beats = sum(len(views) for node in simulator.nodes.values() for views in node.views) * 1000 / BEAT_MS
    print(f"NATS would deliver {beats:,.0f} heartbeats a second", flush=True)
    return rows[-1]["nodes"]


def regions(costs, rate, nodes):
    """The same requests over twelve regions, each with room for half of a neighbour's, and a fifth more."""
    each = math.ceil(nodes / REGIONS * 1.5 * 1.2)
    print(f"{REGIONS} regions of {each} nodes and {rate / REGIONS:,.0f} requests a second; one fails at 0.5 s")
    simulator, _ = simulate(costs, REGIONS, each, rate / REGIONS, 2.5, failing_at_ms=500)
    names = dict.fromkeys(itertools.chain(*simulator.outcomes.values()))
    print_table(
        [
            {"from_s": at} | {x: 100 * seen[x] / seen.total() for x in names}
            for at, seen in sorted(simulator.outcomes.items())
        ]
    )


def region(options):
    """Measures what a node's work costs, and then simulates large Grids with the real router and scheduler."""
    costs = Costs(TOKENS, *(figures := options.costs or measure()))
    print(f"{costs}\n--costs {' '.join(f'{each:.3g}' for each in figures)}", flush=True)
    regions(costs, options.rate, one_region(costs, options.rate))


SCENARIOS = growth, region


def main():
    parser = parser_for(__doc__, SCENARIOS)
    parser.add_argument("--members", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--rate", type=int, default=120_000, help="requests a second")
    parser.add_argument("--costs", type=float, nargs=8, help="as an earlier run printed them, in place of measuring")
    options = parser.parse_args()
    for scenario in announced(options.scenarios):
        scenario(options)


if __name__ == "__main__":
    main()
