"""Does a flood reach another tenant, and does a large site cost more? Everything is measured by the client.

    python -m benchmarks.tenants [--seconds 60] [--threads 2] [SCENARIO ...]

Requests and capacity are those of benchmarks.deadlines, on SmolLM2-135M.
"""

import asyncio
import gc
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import median

import httpx
import uvloop

from benchmarks import servers
from benchmarks.command import announced, parser_for
from benchmarks.deadlines import measure
from benchmarks.offers import Pool, arrivals, post
from substrate.cli.bench.poisson import open_loop
from substrate.cli.bench.summary import score
from substrate.cli.output import print_table
from substrate.core.traces import Trace
from tests.support.admin import bearer, new_key, ok

RESERVED = 0.5
TIMES = 6  # a budget, over a request's time alone
LEAD_S, DRAIN_S = 3, 12  # how long a flood runs before the other tenant begins; and the rest after it
KEYS, TENANTS, TRACES = 10_000, 1000, 1_000_000
READS = [
    "/v1/report",
    "/v1/report?by=tenant,model",
    "/v1/report?period=1h",
    "/v1/report?tenant=t7&since=7d",
    "/v1/traces?limit=1000",
    "/v1/traces?outcome=failed",
    "/v1/usage",
    "/v1/usage?by=key&format=csv",
    "/v1/admin/keys",
]


def admin_of(server):
    return httpx.Client(base_url=server.url, headers=bearer(servers.KEY), timeout=60)


def send_flood(workload, budgets_ms, rate, seconds):
    """In a process of its own, so that it does not slow the other tenant's client. Returns the statuses."""

    def request():
        body = workload.body() | {"budget_ms": random.choice(budgets_ms)}
        return post("/v1/completions", body, workload.headers["Authorization"])

    async def run():
        async with Pool(workload.url) as pool:
            timed = [(at_s, request()) for at_s in arrivals(rate, seconds)]
            gc.freeze()
            started_s, replies = time.perf_counter(), []
            for at_s, each in timed:
                await asyncio.sleep(started_s + at_s - time.perf_counter())
                replies.append(pool.ask(each))
            return [reply.result().status for reply in replies if reply.done()]  # it hangs up on the rest

    for status in (statuses := uvloop.run(run())):
        servers.check_understood(status)
    return statuses


async def flood(seconds):
    """One tenant offers ten times capacity. The other has reserved half of the server, and uses 80% of that."""
    rows, processes = [], ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with servers.substrate(servers.SMALL) as server, admin_of(server) as http, processes:
        loud, robots = (bearer(new_key(http, name)) for name in ("loud", "robots"))
        processes.submit(os.getpid).result()
        for label in ("no flood", "short", "long", "none", "all three"):
            ok(http.patch("/v1/admin/tenants/robots", json={"reserved": RESERVED}))
            ((workload, budget_ms),), most = await measure(server, TIMES)
            kinds = {"short": [budget_ms / 2], "long": [60_000], "none": [None]}
            budgets_ms, rate = (
                kinds.get(label, [budget_ms / 2, 60_000, None]),
                0.8 * RESERVED * 1000 * TIMES / budget_ms,
            )
            length_s = 0 if label == "no flood" else seconds + LEAD_S
            statuses = processes.submit(send_flood, replace(workload, headers=loud), budgets_ms, 10 * most, length_s)
            await asyncio.sleep(LEAD_S)
            figures = score(
                await open_loop([(replace(workload, headers=robots), budget_ms)], rate, seconds), 0, seconds
            )
            shown = {name: figures[name] for name in ("offered", "refused", "missed", "on_time_percent")}
            answered = (await asyncio.wrap_future(statuses)).count(200) / (seconds + LEAD_S)
            rows.append({"flood": label, "capacity": most, "budget_ms": budget_ms} | shown | {"flood_per_s": answered})
            await asyncio.sleep(DRAIN_S)
    print_table(rows)


def made_up_traces():
    draw, now = random.Random(0), time.time()
    for left in range(TRACES, 0, -1):
        outcome, ms = draw.choices(["answered", "refused", "missed"], [90, 9, 1])[0], draw.randrange(50_000) / 100
        names = {"id": f"req_{draw.randbytes(16).hex()}", "tenant": f"t{draw.randrange(TENANTS)}", "node": "n"}
        times = {"time": now - 2 * left, "budget_ms": 500, "latency_ms": ms, "on_time": outcome == "answered"}
        yield Trace(**names, **times, model=f"m{left % 5}", outcome=outcome)


async def scale(_):
    """Two servers of the same embedding model take turns: one has a key, the other many keys and traces."""

    def request_ms(http, headers):
        reply = http.post("/v1/embeddings", json={"model": "embed", "input": "A river."}, headers=headers)
        return reply.raise_for_status().elapsed.total_seconds() * 1000

    models = {"embed": servers.MODELS["embed"]}
    with tempfile.TemporaryDirectory() as data:
        servers.store_traces(data, made_up_traces())
        with servers.substrate(models, data=data) as large, servers.substrate(models) as small:
            many, one = admin_of(large), admin_of(small)
            keys, key = [bearer(new_key(many, f"t{n % TENANTS}")) for n in range(KEYS)], bearer(new_key(one, "t"))
            times = [(request_ms(one, key), request_ms(many, each)) for each in keys]
            rounds = [[median(side) for side in zip(*times[n : n + 1000], strict=True)] for n in range(0, KEYS, 1000)]
            small_ms, large_ms = map(median, zip(*rounds, strict=True))
            ratios = sorted(b / a for a, b in rounds)
            print(f"a request: {small_ms:.2f} ms with one key, {large_ms:.2f} ms with {KEYS} keys and {TRACES} traces")
            print(f"ratio {median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f}")
            reads = {path: [many.get(path).raise_for_status().elapsed for _ in range(5)] for path in READS}
    print_table([{"route": path, "slowest_of_5_ms": max(each).total_seconds() * 1000} for path, each in reads.items()])


SCENARIOS = flood, scale


def main():
    parser = parser_for(__doc__, SCENARIOS)
    parser.add_argument("--seconds", type=float, default=60, help="for each flood")
    parser.add_argument("--threads", type=int, default=servers.THREADS, help="of the servers")
    options = parser.parse_args()
    servers.THREADS = options.threads
    for scenario in announced(options.scenarios):
        uvloop.run(scenario(options.seconds))


if __name__ == "__main__":
    main()
