"""How fast do traces get from `record`, through a node's disk, into ClickHouse? And a report over ten million?

python -m benchmarks.trace_store [--traces 450000] [--stored 10000000]
"""

import asyncio
import random
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from benchmarks.command import parser_for
from substrate.core.traces import Trace
from substrate.evaluation.blocks import digest
from substrate.evaluation.evaluation import Evaluation
from substrate.evaluation.traces import Retention, Selection
from substrate.server.garbage import set_aside_what_is_loaded
from substrate.store.clickhouse import parse_address
from tests.support.clickhouse import clickhouse

MODELS, TENANTS, NODES = ([f"{kind}-{n}" for n in range(size)] for kind, size in (("m", 8), ("t", 50), ("n", 64)))


def made_up(count):
    draw, now = random.Random(0), time.time()
    times = "predicted_ms", "queue_ms", "compute_ms", "first_token_ms", "latency_ms", "busy_ms", "step_ms", "input_ms"
    same = {"version": "0123456789ab", "kind": "generate", "key": "key_0123456789ab", "outcome": "answered"}
    same |= {"budget_ms": 200.0, "on_time": True, "input_tokens": 40, "output_tokens": 8, "cost": 160}
    return [
        Trace(
            id=f"req_{draw.randbytes(12).hex()}",
            time=now - (count - n) / 50_000,
            model=draw.choice(MODELS),
            tenant=draw.choice(TENANTS),
            node=draw.choice(NODES[:9]),  # that one node follows
            **same,
            **{name: round(draw.uniform(1, 200), 2) for name in times},
        )
        for n in range(count)
    ]


def fill(store, count):
    """Over the last day. Their bodies are empty, since a report reads none."""

    def one_of(names, salt):
        return f"[{','.join(f'toUInt64({digest(x)})' for x in names)}][1 + intHash32(number + {salt}) % {len(names)}]"

    store.ask(f"""INSERT INTO substrate.traces SELECT intDiv(number, 5000) + 1, number, intHash64(number), number,
        {time.time() - 86_400} + number * {80_000 / count}, {one_of(MODELS, 1)}, {one_of(TENANTS, 10**8)},
        {one_of(NODES, 10**9)}, number % 100 = 0 AS lost, lost * 2, 1 - lost, 0,
        (1 - lost) * (100 + intHash32(number) % 19900 AS ms), ms, 20001, intDiv(ms, 200) + 1, 2.5, '', ''
        FROM numbers({count})""")


async def measure(store, folder, count, stored):
    def spent_s():
        return time.perf_counter(), time.process_time(), time.thread_time(), sum(server.cpu_times()[:2])

    def since(before):
        return [now - then for now, then in zip(spent_s(), before, strict=True)]

    async def record(traces):
        for start in range(0, len(traces), 10_000):
            for trace in traces[start : start + 10_000]:
                node.record(trace, None)
            while waiting.waiting > 20_000 * (start + 10_000 < len(traces)):  # noqa: ASYNC110
                await asyncio.sleep(0.005)

    node = Evaluation(folder, Retention(30 * 86_400, 2**33), "n", parse_address(store.url))
    server, traces, waiting = psutil.Process(store.process.pid), made_up(count), node.store.pending["traces"]
    await node.shipper.ship()
    set_aside_what_is_loaded()  # as a server does

    began = spent_s()
    await record(traces[: (few := count // 3)])
    _, stored_s, record_s, _ = since(began)
    await node.shipper.ship()
    _, node_s, _, server_s = since(began)
    stages = {"record, with metrics": record_s, "to disk": stored_s - record_s, "from disk": node_s - stored_s}
    for name, seconds in (stages | {"in ClickHouse": server_s}).items():
        print(f"{name:22}{seconds / few * 1e6:6.1f} µs of processor time a trace")

    began, recording = spent_s(), asyncio.create_task(record(traces[few:]))
    while not recording.done():
        await node.shipper.ship()
    await node.shipper.ship()
    wall, in_node, _, in_server = ((count - few) / seconds for seconds in since(began))
    print(f"the whole path, all stages at once: {wall:,.0f} traces a second")
    print(f"by processor time: {in_node:,.0f} on a core of the node's, {in_server:,.0f} on one of ClickHouse's")
    assert sum(row["offered"] for row in await node.report(Selection(), [], None)) == count

    await node.shipper.clickhouse.insert("names", [{"digest": digest(x), "name": x} for x in NODES])
    fill(store, stored - count)
    while store.ask("SELECT count() FROM system.merges") != "0":  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    for by, period_s in (["model"], None), (["model"], None), (["tenant"], None), (["model", "node"], None), ([], 3600):
        began = spent_s()
        rows = await node.report(Selection(), by, period_s)
        wall_s, _, _, server_s = since(began)
        what = f"{sum(row['offered'] for row in rows):,} by {' and '.join(by) or 'hour'}"
        print(f"a report over {what}: {wall_s:.2f} s, and {server_s:.2f} s of ClickHouse's processor time")
    await node.close()


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--traces", type=int, default=450_000)
    parser.add_argument("--stored", type=int, default=10_000_000)
    given = parser.parse_args()
    with clickhouse() as store, tempfile.TemporaryDirectory() as folder:
        print(f"ClickHouse {store.ask('SELECT version()')}")
        uvloop.run(measure(store, Path(folder), given.traces, given.stored))


if __name__ == "__main__":
    main()
