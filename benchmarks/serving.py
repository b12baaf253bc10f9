"""Adapters, live swaps and an upstream, on SmolLM2-135M. Everything is measured by the client.

    python -m benchmarks.serving [--rounds 7] [SCENARIO ...]

Budgets, requests and capacity are those of benchmarks.deadlines.
"""

import asyncio
import json
import os
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest import mock

import httpx
import uvloop
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from benchmarks import servers
from benchmarks.command import announced, parser_for
from benchmarks.deadlines import alone_ms, capacity, measure, row
from substrate.cli.bench.load import closed_loop
from substrate.cli.bench.poisson import open_loop
from substrate.cli.bench.summary import score
from substrate.cli.output import print_table
from substrate.core.progress import silent
from substrate.models.checkpoint import Checkpoint
from tests.support.adapters import make_adapter
from tests.support.programs import cache_with_programs

HEADERS = {"Authorization": f"Bearer {servers.KEY}"}
ADAPTERS, FRESH_VERSIONS = 100, 5  # each version has four swaps: in, out, in and out
ROW_S, OFFER_S, PAUSE_S = 30, 3, 1  # of a table's row; of one run of offers in it; and for a server to come to rest


async def put(server, name, source, **fields):
    """Returns the seconds that it took."""
    async with httpx.AsyncClient(base_url=server.url, headers=HEADERS, timeout=3600) as http:
        response = await http.put(f"/v1/admin/models/{name}", json={"source": str(source)} | fields)
    assert response.is_success, response.text
    return response.elapsed.total_seconds()


def resident_mb(server):
    return server.memory_bytes() / 1e6


async def adapters(folder, rounds):
    """100 adapters of rank 16, on every linear layer but the head. Each round takes 16 others."""

    async def tokens_per_s(names):
        started, workload = time.perf_counter(), server.workload(16, 128)
        await asyncio.gather(*(closed_loop(replace(workload, model=name), 1, 1) for name in names))
        return 128 * len(names) / (time.perf_counter() - started)

    with servers.substrate(servers.SMALL) as server:
        before_mb, seconds = resident_mb(server), []
        for index in range(ADAPTERS):
            make_adapter(source := folder / "adapter", servers.SMALL, seed=index, rank=16, strength=0.1)
            seconds.append(await put(server, f"a{index}", source, base="chat", pinned=True))
        each_mb, rates = (resident_mb(server) - before_mb) / ADAPTERS, {}
        print(f"an adapter is added in {median(seconds):.2f} s, and takes {each_mb:.1f} MB")
        for turn in range(rounds):
            own = [f"a{(16 * turn + index) % ADAPTERS}" for index in range(16)]
            mixes = [("the base", ["chat"] * 16), ("one adapter", own[:1] * 16), ("16 adapters", own)]
            for label, names in mixes[:: 1 if turn % 2 else -1]:
                rates.setdefault(label, []).append(await tokens_per_s(names))
    rows = []
    for label, ours in rates.items():
        shares = [100 * a / b for a, b in zip(ours, rates["the base"], strict=True)]
        figures = {"percent": median(shares), "least": min(shares), "most": max(shares)}
        rows.append({"16 streams on": label, "tokens_per_s": median(ours)} | figures)
    print_table(rows)


def retrained(folder, number):
    """Other weights, and another constant in the program: it must be packed and compiled afresh."""
    original = Checkpoint.open(servers.SMALL, silent)
    original.weight_files(silent)
    shutil.copytree(original.folder, folder)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": config["rms_norm_eps"] * (1 + number)}))
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * (1 + number / 50)
    save_file(tensors, folder / "next")
    (folder / "next").replace(folder / "model.safetensors")
    return folder


async def swaps(folder, _):
    """Twenty, of which every fourth is compiled. Beside the requests with budgets, one without is always running."""

    async def offer(going):
        offers = []
        while going():
            offers += await open_loop(mix, most / 2, OFFER_S)
        return offers

    async def stream():
        while not swapping.done():
            finished.extend((await closed_loop(server.workload(24, 8), 1, 1))[0])  # which raises at a failure
            await asyncio.sleep(0.5)

    async def swap():
        for index, source in enumerate(order):
            seconds["fresh" if index % 4 == 0 else "cached"].append(await put(server, "chat", source))
            await asyncio.sleep(PAUSE_S)

    async def calm(seconds):
        end = time.monotonic() + seconds
        return await offer(lambda: time.monotonic() < end)

    versions = [retrained(folder / str(number), number) for number in range(1, FRESH_VERSIONS + 1)]
    order = [source for each in versions for source in (each, servers.SMALL, each, servers.SMALL)]
    seconds, finished = {"fresh": [], "cached": []}, []
    with servers.substrate(servers.SMALL) as server:
        before_mb, (mix, most) = resident_mb(server), await measure(server)
        phases, swapping = {"before": await calm(ROW_S)}, asyncio.create_task(swap())
        offers, *_ = await asyncio.gather(offer(lambda: not swapping.done()), stream(), swapping)
        phases |= {"during": offers, "after": await calm(ROW_S)}
        await put(server, "chat", servers.SMALL)  # which empties the cache of prefixes, as it was at the start
        await asyncio.sleep(PAUSE_S)
        after_mb = resident_mb(server)
        async with httpx.AsyncClient(base_url=server.url, headers=HEADERS) as http:
            (report,) = (await http.get("/v1/report")).json()["data"]
    shown = "offered", "refused", "missed", "on_time_percent", "latency_ms_p99"
    print_table([{"": name} | {x: score(offers, 0, 1)[x] for x in shown} for name, offers in phases.items()])
    print(f"resident with an empty cache: {before_mb:.0f} MB before, and {after_mb:.0f} MB after")
    print(f"budget {mix[0][1]:.0f} ms at {most / 2:.1f} a second, and {len(finished)} requests without one")
    print(f"in the traces: {report['failed']} failed, {report['invalid']} invalid")
    print("seconds for a swap:", ", ".join(f"{name} {median(each):.1f}" for name, each in seconds.items()))


async def upstream(_, rounds):
    """The same offers to llama-server itself, and to a Substrate in front of it."""
    with servers.llama_server(servers.SMALL) as llama, servers.substrate({}) as front:
        await put(front, "chat", llama.url, upstream_key=servers.KEY)
        direct, relayed = llama.workload(24, 8), front.workload(24, 8)
        added = [await alone_ms(relayed) - await alone_ms(direct) for _ in range(rounds)]
        budget_ms, most, rows = 6 * await alone_ms(direct), await capacity(direct), []
        for load in (0.5, 2, 5):
            for name, workload in {"llama-server": direct, "behind Substrate": relayed}.items():
                rows.append(await row({"load": load, "server": name}, [(workload, budget_ms)], load * most, ROW_S))
                await asyncio.sleep(3 * PAUSE_S)
    print_table(rows)
    print(f"a request alone takes {median(added):.1f} ms longer through Substrate")


SCENARIOS = adapters, swaps, upstream


def main():
    parser = parser_for(__doc__, SCENARIOS)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for scenario in announced(options.scenarios):
        with tempfile.TemporaryDirectory() as folder:
            cache = cache_with_programs(Path(folder, "cache"))  # so that no run finds the last one's versions built
            with mock.patch.dict(os.environ, HF_HOME=constants.HF_HOME, XDG_CACHE_HOME=cache):
                uvloop.run(scenario(Path(folder), options.rounds))


if __name__ == "__main__":
    main()
