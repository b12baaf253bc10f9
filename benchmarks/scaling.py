"""Whether the server's time and memory grow faster than the job needs, from a usual size to ten times that.

    python -m benchmarks.scaling [--only prompt|answer|embeddings|audio|connections|traces]

Each measurement has a fresh server, with one thread for its model, so that no thread spins while it waits for another.
`cpu` is the whole process's time, and `loop` is the event loop's part, where a slow pass in Python would show long
before the model's arithmetic stopped hiding it. `peak` is how far resident memory rose above the warm server's.
"""

import argparse
import asyncio
import contextlib
import random
import resource
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import httpx
import numpy as np

from benchmarks import servers
from substrate.cli.output import print_table
from substrate.core.traces import Trace
from substrate.evaluation.blocks import pack_one
from substrate.evaluation.traces import MIGRATIONS, add_trace
from substrate.models.checkpoint import Checkpoint
from substrate.store.database import open_database
from tests.support.media import READINGS, recorded, samples_of

WORDS = (Path(__file__).parents[1] / "tests" / "data" / "prose.txt").read_text().split()
AUTHORIZED = {"Authorization": f"Bearer {servers.KEY}"}
TRACES_PER_HOUR = 2000


@dataclass(frozen=True)
class Cost:
    cpu_ms: float
    loop_ms: float
    peak_mib: float


class Meter:
    """A server, and what Linux has counted of it."""

    def __init__(self, server, http):
        self.server, self.http, self._proc = server, http, Path(f"/proc/{server.pid}")

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status()

    def cost_of(self, work, times=1):
        """Of one run, as the mean of so many. The peak is that of them all."""
        for process in self.server.family:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # which sets the peak back to the present
        cpu_ms, loop_ms, resident_mib = self._cpu_ms(), self._loop_ms(), self._mib("VmRSS")
        for _ in range(times):
            work()
        spent = (self._cpu_ms() - cpu_ms) / times, (self._loop_ms() - loop_ms) / times
        return Cost(*spent, self._mib("VmHWM") - resident_mib)

    def _cpu_ms(self):
        return sum(sum(process.cpu_times()[:4]) for process in self.server.family) * 1000

    def _loop_ms(self):
        return int((self._proc / "schedstat").read_text().split()[0]) / 1e6  # of the main thread alone

    def _mib(self, name):
        return self.server.memory_bytes(name) / 2**20


@contextlib.contextmanager
def metered(model, fill=lambda folder: None):
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        options = ["--threads", 1, "--no-speculation", "--grpc-port", 0, "--data-dir", folder]
        command = [sys.executable, "-m", "substrate", "serve", f"m={servers.MODELS[model]}", *options]
        with (
            servers.running(command, "/readyz") as server,
            httpx.Client(base_url=server.url, headers=AUTHORIZED, timeout=None) as http,
        ):
            yield Meter(server, http)


def prompt(size):
    def ask(length):
        meter.post("/v1/completions", model="m", prompt=tokens[:length], max_tokens=1)

    tokens = np.random.default_rng(0).integers(100, 40_000, size).tolist()
    with metered("chat") as meter:
        ask(8)
        return {"tokens of a prompt": (meter.cost_of(lambda: ask(size)), products_for(size))}


def answer(size):
    def ask(length):
        fields = {"prompt": "Once", "max_tokens": length, "ignore_eos": True, "seed": 0, "stream": True}
        stops = [f" the {word} is never written" for word in WORDS[:16]]
        assert '"length"' in meter.post("/v1/completions", model="m", stop=stops, logprobs=1, **fields).text

    with metered("chat") as meter:
        ask(4)
        return {"tokens streamed, 16 stop strings": (meter.cost_of(lambda: ask(size)), products_for(size))}


def products_for(tokens):
    """The multiplications of the chat model's layers: each token's with the weights, and with every token before it.

    The second kind are in float32 and the first in int8, so time grows somewhat faster than their count."""
    config = Checkpoint.open(servers.SMALL, newest=False).read_json("config.json")
    width, shared = config["hidden_size"], config["num_key_value_heads"] / config["num_attention_heads"]
    weights = width * (2 * width * (1 + shared) + 3 * config["intermediate_size"])
    return tokens * weights + tokens**2 * width


def embeddings(size):
    texts = [" ".join(random.Random(seed).choices(WORDS, k=40)) for seed in range(size)]
    with metered("embed") as meter:
        meter.post("/v1/embeddings", model="m", input=texts[:16])
        return {"texts to embed": (meter.cost_of(lambda: meter.post("/v1/embeddings", model="m", input=texts)), size)}


def audio(size):
    def ask(seconds):
        file = recorded(np.resize(np.concatenate(list(map(samples_of, READINGS))), seconds * 16_000))
        meter.http.post("/v1/audio/transcriptions", files={"file": file}, data={"model": "m"}).raise_for_status()

    with metered("speech") as meter:
        ask(3)
        return {"seconds of speech": (meter.cost_of(lambda: ask(size)), size)}


def connections(size):
    async def all_at_once(count):
        async def ask(seed):
            body = {"model": "m", "prompt": [100 + seed, 7], "max_tokens": 4, "ignore_eos": True, "stream": True}
            async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
                assert b"[DONE]" in await response.read()

        options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(meter.server.url, headers=AUTHORIZED, **options) as session:
            await asyncio.gather(*map(ask, range(count)))

    def open_all():
        for _ in range(size):
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", meter.http.base_url.port)))
            idle.sendall(
                f"GET /v1/models HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {servers.KEY}\r\n\r\n".encode()
            )
            assert idle.recv(4096).startswith(b"HTTP/1.1 200")

    def ask_one():
        meter.post("/v1/embeddings", model="m", input="pallet")

    with metered("chat") as meter:
        asyncio.run(all_at_once(4))
        found = {"streams at once": (meter.cost_of(lambda: asyncio.run(all_at_once(size))), size)}
    with metered("embed") as meter, contextlib.ExitStack() as stack:
        ask_one()
        found["connections opened"] = meter.cost_of(open_all), size
        return found | {"a request beside them": (meter.cost_of(ask_one, 200), 1)}


def traces(size):
    """The rate of traces is the same at both sizes, so the last hour is too."""

    def fill(folder):
        with contextlib.closing(open_database(folder / "traces.sqlite", MIGRATIONS)) as database:
            database.execute("PRAGMA cache_size = -300000")  # in KiB, so that all of it is written once
            database.execute("BEGIN")
            for age in reversed(range(size)):
                facts = {"tenant": f"tenant-{age % 10}", "model": f"model-{age % 3}", "node": "here", "budget_ms": 100}
                facts |= {"outcome": "failed" if age < 5 else "answered", "latency_ms": chance.uniform(5, 90)}
                trace = Trace(id=f"id-{age}", time=now - age * 3600 / TRACES_PER_HOUR, on_time=age >= 5, **facts)
                add_trace(database, chance.randbytes(16), trace)
            while pack_one(database):
                pass
            database.execute("COMMIT")

    def getting(path, times):
        meter.http.get(path).raise_for_status()
        return meter.cost_of(lambda: meter.http.get(path).raise_for_status(), times)

    now, chance = time.time(), random.Random(0)
    with metered("embed", fill) as meter:
        meter.post("/v1/embeddings", model="m", input="pallet")
        return {
            "traces: the newest page": (getting("/v1/traces", 50), 1),
            "traces: one by its id": (getting("/v1/traces/id-77", 200), 1),
            "traces: the five that failed": (getting("/v1/traces?outcome=failed", 100), 1),
            "traces: a report of the last hour": (getting(f"/v1/report?since={now - 3600}", 20), 1),
            "traces: a report of them all": (getting("/v1/report", 10), size),
            "traces: a request": (meter.cost_of(lambda: meter.post("/v1/embeddings", model="m", input="a"), 200), 1),
        }


# Each measures at one size. For each of its rows it returns the cost, and the work that the job needs in any unit.
USUAL_SIZES = {prompt: 400, answer: 100, embeddings: 100, audio: 40, connections: 100, traces: 30_000}


def compare(measure, size):
    usual, large = measure(size), measure(10 * size)
    for name, (cost, need) in usual.items():
        large_cost, large_need = large[name]
        row = {"what": name, "size": f"{size:,}", "needs": f"×{large_need / need:.1f}"}
        for part, small in vars(cost).items():
            big = getattr(large_cost, part)
            ratio = f"  ×{big / small:.1f}" if small >= 0.05 else ""
            row[part] = f"{small:,.1f} → {big:,.1f}{ratio}"
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=[each.__name__ for each in USUAL_SIZES])
    only = parser.parse_args().only
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"{servers.hardware()}, of which the model has one. Each figure is at the size, and at ten times that.")
    chosen = (each for each in USUAL_SIZES if only in (None, each.__name__))
    print_table([row for measure in chosen for row in compare(measure, USUAL_SIZES[measure])])


if __name__ == "__main__":
    main()
