"""A factory floor: embeddings with a short budget, beside chat, speech and label reading that keep the processor full.

    python -m benchmarks.floor [--seconds 30] [--rounds 2] [substrate] [peers]

Each best-effort kind has one caller, who asks again as soon as it is answered. Stretches with and without the
embeddings take turns. A refused embedding counts as late.
"""

import asyncio
import contextlib
import gc
import itertools
import random
import sys
import time
from statistics import mean

import aiohttp
import uvloop

from benchmarks import servers
from benchmarks.command import announced, parser_for
from substrate.cli.bench.summary import percentile
from substrate.cli.output import print_table
from substrate.registry.blueprints.sources import Source
from tests.support.media import READINGS, image_part, label, saved, showing

RATE, BUDGET_MS = 20, 30
BEST_EFFORT = ("chat", "speech", "see")
QUERY = "where is the pallet of blue boxes that came in on dock three today"


class Callers:
    def __init__(self, session, processes):
        self._session, self._processes, self._wav = session, processes, READINGS[1].read_bytes()
        file = saved(label())  # bytes after its end make each a file of its own, which no cache has met
        self._labels = (image_part(b"%s%d" % (file, n), "low") for n in itertools.count())

    async def _post(self, model, route, **body):
        async with self._session.post(f"{self._processes[model].url}/v1/{route}", **body) as response:
            await response.read()
            return response

    async def chat(self):
        body = self._processes["chat"].workload(24, 32).body()
        return await self._post("chat", "completions", json=body)

    async def speech(self):
        form = aiohttp.FormData({"model": "speech"})
        form.add_field("file", self._wav, filename="clip.wav")
        return await self._post("speech", "audio/transcriptions", data=form)

    async def see(self):
        messages = showing(next(self._labels), "What is the order number?")
        body = {"model": "see", "messages": messages, "max_tokens": 8, "temperature": 0}
        return await self._post("see", "chat/completions", json=body)

    async def embed(self, after_s):
        return await embed_after(self._session, self._processes["embed"].url, after_s)


async def embed_after(session, url, after_s):
    """Its milliseconds, or None for a refusal."""
    await asyncio.sleep(after_s)
    started, body = time.perf_counter(), {"model": "embed", "input": QUERY, "budget_ms": BUDGET_MS}
    async with session.post(f"{url}/v1/embeddings", json=body) as response:
        await response.read()
    elapsed_ms = (time.perf_counter() - started) * 1000
    servers.check_understood(response.status)
    return elapsed_ms if response.ok else None if elapsed_ms < BUDGET_MS else elapsed_ms


def punctuality(latencies):
    """Of what `embed_after` returned."""
    answered = [ms for ms in latencies if ms is not None]
    on_time = 100 * sum(ms <= BUDGET_MS for ms in answered) / len(latencies)
    row = {"offered": len(latencies), "refused": len(latencies) - len(answered), "on_time_percent": f"{on_time:.2f}"}
    return row | {f"p{p}_ms": percentile(answered, p) for p in (50, 99)}


async def keep_asking(ask, spans):
    while True:
        started = time.monotonic()
        (await ask()).raise_for_status()
        spans.append((started, time.monotonic()))


def done_in(spans, stretches):
    """Requests, counting the part of each that lies in a stretch."""
    pairs = itertools.product(spans, stretches)
    return sum(max(min(end, stop) - max(begin, start), 0) / (end - begin) for (begin, end), (start, stop) in pairs)


async def measure(processes, seconds, rounds):
    draw, latencies = random.Random(0), []
    spans, stretches = {name: [] for name in BEST_EFFORT}, {False: [], True: []}
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {servers.KEY}"}) as session:
        callers = Callers(session, processes)
        await asyncio.gather(callers.embed(0), *(getattr(callers, name)() for name in BEST_EFFORT))
        gc.freeze()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_asking(getattr(callers, name), spans[name])) for name in BEST_EFFORT]
            for loaded in (False, True) * rounds:
                start, offers = time.monotonic(), [draw.uniform(0, seconds) for _ in range(RATE * seconds * loaded)]
                latencies += (await asyncio.gather(asyncio.sleep(seconds), *map(callers.embed, offers)))[1:]
                stretches[loaded].append((start, start + seconds))
            while min(each[-1][1] if each else 0 for each in spans.values()) < start + seconds:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            for task in tasks:
                task.cancel()
    print_table([punctuality(latencies)])
    rates = {
        name: [60 * done_in(spans[name], stretches[loaded]) / (seconds * rounds) for loaded in (False, True)]
        for name in BEST_EFFORT
    }
    print_table([{"a_minute": name, "without": rate[0], "with": rate[1]} for name, rate in rates.items()])
    print(f"best effort keeps {mean(beside / without for without, beside in rates.values()):.0%} of its speed")
    resident = sum(each.memory_bytes() for each in set(processes.values()))
    print(f"resident: {resident / 1e6:.0f} MB")


@contextlib.contextmanager
def substrate():
    with servers.substrate(servers.MODELS) as server:
        yield dict.fromkeys(servers.MODELS, server)
    plans = [plan for source in servers.MODELS.values() for plan in Source(source).read().plans]
    print(f"packed weights: {sum(plan.weights_bytes for plan in plans) / 1e6:.0f} MB")


@contextlib.contextmanager
def peers():
    with contextlib.ExitStack() as stack:
        processes = {"chat": stack.enter_context(servers.llama_server(servers.SMALL, slots=1))}
        for name in ("embed", "speech", "see"):
            command = [sys.executable, "-m", "benchmarks.peers.runtimes", name, servers.THREADS]
            processes[name] = stack.enter_context(servers.running(command, "/"))
        yield processes


def main():
    parser = parser_for(__doc__, (substrate, peers))
    parser.add_argument("--seconds", type=int, default=30, help="of each stretch")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    for side in announced(options.scenarios):
        with side() as processes:
            uvloop.run(measure(processes, options.seconds, options.rounds))


if __name__ == "__main__":
    main()
