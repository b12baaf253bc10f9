"""Whether the server's time and memory grow faster than the job needs, from a usual size to ten times that.

    python -m benchmarks.scaling [--quick] [SCENARIO ...]

Each measurement has a fresh server, with one thread for its model, so that no thread spins while it waits for another.
`cpu` is the whole process's time, and `loop` is the event loop's part, where a slow pass in Python would show long
before the model's arithmetic stopped hiding it. `peak` is how far resident memory rose above the warm server's.

The scenarios of scaling_readers.py need no server, and have no `loop`.
"""

import asyncio
import base64
import contextlib
import functools
import math
import random
import resource
import socket
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import httpx
import numpy as np
import openai

from benchmarks import scaling_readers, servers
from benchmarks.command import parser_for
from benchmarks.scaling_readers import WORDS, prose
from substrate.cli.output import print_table
from substrate.core.traces import Trace
from substrate.models.checkpoint import Checkpoint
from tests.support import speakers
from tests.support.checkpoints import make_checkpoint
from tests.support.encoders import make_bert, make_whisper
from tests.support.media import READINGS, recorded, samples_of, saved, speckles
from tests.support.vision_models import make_depth
from tests.support.voices import make_voice

AUTHORIZED = {"Authorization": f"Bearer {servers.KEY}"}
TRACES_PER_HOUR = 2000
# A tiny model's arithmetic hides little of the work around it. With --quick, they stand in for the real ones too.
TINY = {
    "chat": make_checkpoint,
    "embed": functools.partial(make_bert, length=512, max_position_embeddings=512),
    "tiny-speech": make_whisper,
    "voice": make_voice,
    "depth": make_depth,
}


@dataclass(frozen=True)
class Cost:
    cpu_ms: float
    loop_ms: float
    peak_mib: float


class Meter:
    """A server, and what Linux has counted of it."""

    def __init__(self, server, http, sources):
        self.server, self.http, self.sources, self._proc = server, http, sources, Path(f"/proc/{server.pid}")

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

    def warm_cost_of(self, work, times):
        """A first run may start a worker. Its memory counts, and its time does not."""
        first, later = self.cost_of(work), self.cost_of(work, times)
        return replace(later, peak_mib=max(first.peak_mib, later.peak_mib))

    def _cpu_ms(self):
        return sum(sum(process.cpu_times()[:4]) for process in self.server.family) * 1000

    def _loop_ms(self):
        return int((self._proc / "schedstat").read_text().split()[0]) / 1e6  # of the main thread alone

    def _mib(self, name):
        return self.server.memory_bytes(name) / 2**20


@contextlib.contextmanager
def metered(sources, traces=()):
    with tempfile.TemporaryDirectory() as folder:
        servers.store_traces(folder, traces)
        options = ["--threads", 1, "--no-speculation", "--grpc-port", 0, "--data-dir", folder]
        command = [sys.executable, "-m", "substrate", "serve", *(f"{x}={y}" for x, y in sources.items()), *options]
        with (
            servers.running(command, "/readyz") as server,
            httpx.Client(base_url=server.url, headers=AUTHORIZED, timeout=None) as http,
        ):
            yield Meter(server, http, sources)


@contextlib.contextmanager
def serving(is_quick):
    """Gives what a scenario opens its server with, from the name of a model and the traces that it is to have."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        tiny = functools.cache(lambda name: TINY[name](Path(folder, name)))
        if is_quick:
            sources = {name: tiny(name) for name in TINY} | {"speech": tiny("tiny-speech")}
            shared = stack.enter_context(metered(sources, [*history(100), *overload(100)]))
            yield lambda *_: contextlib.nullcontext(shared)
        else:
            yield lambda name, traces=(): metered({name: servers.MODELS.get(name) or tiny(name)}, traces)


def prompt(serve, size):
    def ask(length):
        meter.post("/v1/completions", model="chat", prompt=tokens[:length], max_tokens=1)

    tokens = np.random.default_rng(0).integers(256, size=size).tolist()
    with serve("chat") as meter:
        ask(8)
        return {"tokens of a prompt": (meter.cost_of(lambda: ask(size)), products_for(size, meter))}


def answer(serve, size):
    def ask(length):
        fields = {"prompt": "Once", "max_tokens": length, "ignore_eos": True, "seed": 0, "stream": True}
        stops = [f" the {word} is never written" for word in WORDS[:16]]
        assert '"length"' in meter.post("/v1/completions", model="chat", stop=stops, logprobs=1, **fields).text

    with serve("chat") as meter:
        ask(4)
        return {"tokens streamed, 16 stop strings": (meter.cost_of(lambda: ask(size)), products_for(size, meter))}


def products_for(tokens, meter):
    """The multiplications of the chat model's layers: each token's with the weights, and with every token before it.

    The second kind are in float32 and the first in int8, so time grows somewhat faster than their count."""
    config = Checkpoint.open(str(meter.sources["chat"]), newest=False).read_json("config.json")
    width, shared = config["hidden_size"], config["num_key_value_heads"] / config["num_attention_heads"]
    weights = width * (2 * width * (1 + shared) + 3 * config["intermediate_size"])
    return tokens * weights + tokens**2 * width


def embeddings(serve, size):
    texts = [prose(40, seed) for seed in range(size)]
    with serve("embed") as meter:
        meter.post("/v1/embeddings", model="embed", input=texts[:16])
        return {
            "texts to embed": (meter.cost_of(lambda: meter.post("/v1/embeddings", model="embed", input=texts)), size)
        }


def readings(seconds, pause_s=0):
    """In turn, again and again."""
    once = np.concatenate([speakers.with_pause(samples_of(each), pause_s) for each in READINGS])
    return np.resize(once, seconds * 16_000)


def transcribed(meter, seconds, **fields):
    files = {"file": recorded(readings(seconds))}
    return meter.http.post("/v1/audio/transcriptions", files=files, data=fields).raise_for_status().json()


def audio(serve, size):
    with serve("speech") as meter:
        transcribed(meter, 3, model="speech")
        return {"seconds of speech": (meter.cost_of(lambda: transcribed(meter, size, model="speech")), size)}


def word_times(serve, size):
    def ask(seconds):
        fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word", "language": "en"}
        assert "words" in transcribed(meter, seconds, model="tiny-speech", **fields)

    with serve("tiny-speech") as meter:
        ask(3)
        return {"seconds of speech with word times": (meter.cost_of(lambda: ask(size)), size)}


def realtime(serve, size):
    def talk(seconds):
        with (
            openai.OpenAI(base_url=f"{meter.server.url}/v1", api_key=servers.KEY) as stock,
            stock.realtime.connect(model="tiny-speech") as connection,
        ):
            speakers.say(connection, speakers.encoded(speakers.with_pause(readings(seconds, pause_s=1))))
            assert speakers.of_type(speakers.all_turns(connection), "completed")

    with serve("tiny-speech") as meter:
        talk(3)
        return {"seconds of a realtime session": (meter.cost_of(lambda: talk(size)), size)}


def speaking(serve, size):
    def ask(characters):
        meter.post("/v1/audio/speech", model="voice", input=prose(characters)[:characters])

    with serve("voice") as meter:
        ask(20)
        return {"characters to speak": (meter.warm_cost_of(lambda: ask(size), 3), size)}


def image_of(pixels):
    return speckles(width := math.isqrt(pixels * 4 // 3), pixels // width)


def as_frame(image):
    return {"shape": [image.height, image.width, 3], "data": base64.b64encode(image.tobytes()).decode()}


def depth(serve, size):
    def cost_of(given):
        return meter.warm_cost_of(lambda: meter.post("/v1/vision/depth", model="depth", image=given), 5), size

    image, small = image_of(size), as_frame(image_of(1000))
    with serve("depth") as meter:
        meter.post("/v1/vision/depth", model="depth", image=small)
        found = {"pixels of a JPEG, for depth": cost_of(base64.b64encode(saved(image, "JPEG")).decode())}
        return found | {"pixels of a raw frame, for depth": cost_of(as_frame(image))}


def camera(serve, size):
    async def all_at_once(count):
        """A newer frame takes the place of one that waits."""

        async def send():
            async with session.post("/v1/vision/depth", json=frame) as response:
                assert response.status in (200, 409), await response.text()
                await response.read()

        async with aiohttp.ClientSession(meter.server.url, headers=AUTHORIZED) as session:
            await asyncio.gather(*(send() for _ in range(count)))

    def in_turn():
        for _ in range(size):
            meter.post("/v1/vision/depth", **frame)

    frame = {"model": "depth", "image": as_frame(speckles(160, 120)), "camera": "top"}
    with serve("depth") as meter:
        meter.post("/v1/vision/depth", **frame)
        found = {"a camera's frames in turn": (meter.cost_of(in_turn), size)}
        return found | {"a camera's frames at once": (meter.cost_of(lambda: asyncio.run(all_at_once(size)), 3), size)}


def connections(serve, size):
    async def all_at_once(count):
        async def ask(seed):
            body = {
                "model": "chat",
                "prompt": [*divmod(seed, 256)],
                "max_tokens": 4,
                "ignore_eos": True,
                "stream": True,
            }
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
        meter.post("/v1/embeddings", model="embed", input="pallet")

    with serve("chat") as meter:
        asyncio.run(all_at_once(4))
        found = {"streams at once": (meter.cost_of(lambda: asyncio.run(all_at_once(size))), size)}
    with serve("embed") as meter, contextlib.ExitStack() as stack:
        ask_one()
        found["connections opened"] = meter.cost_of(open_all), size
        return found | {"a request beside them": (meter.cost_of(ask_one, 200), 1)}


def history(size):
    """The rate of traces is the same at any size, so the last hour is too."""
    now, chance = time.time(), random.Random(0)
    for age in reversed(range(size)):
        facts = {"tenant": f"tenant-{age % 10}", "model": f"model-{age % 3}", "node": "here", "budget_ms": 100}
        facts |= {"outcome": "failed" if age < 5 else "answered", "latency_ms": chance.uniform(5, 90)}
        yield Trace(id=f"id-{age}", time=now - age * 3600 / TRACES_PER_HOUR, on_time=age >= 5, **facts)


def traces(serve, size):
    def getting(path, times):
        meter.http.get(path).raise_for_status()
        return meter.cost_of(lambda: meter.http.get(path).raise_for_status(), times)

    now = time.time()
    with serve("embed", history(size)) as meter:
        meter.post("/v1/embeddings", model="embed", input="pallet")
        return {
            "traces: the newest page": (getting("/v1/traces", 50), 1),
            "traces: one by its id": (getting("/v1/traces/id-77", 200), 1),
            "traces: the five that failed": (getting("/v1/traces?outcome=failed", 100), 1),
            "traces: a report of the last hour": (getting(f"/v1/report?since={now - 3600}", 20), 1),
            "traces: a report of them all": (getting("/v1/report", 10), size),
            "traces: a request": (
                meter.cost_of(lambda: meter.post("/v1/embeddings", model="embed", input="a"), 200),
                1,
            ),
        }


def overload(size):
    """A hundred requests a second, of which the device has time for four in five. One in fifty names no real model."""
    start, work = time.time() - 60 - size / 100, {"step_ms": 2, "input_ms": 10, "output_ms": 0, "booked_outputs": 1}
    for n in range(size):
        facts = {"outcome": "answered", "on_time": True, "busy_ms": 12} if n % 5 else {"outcome": "refused"}
        facts = {"model": "busy", "budget_ms": 100, "on_time": False, "cause": None if n % 5 else "busy"} | work | facts
        facts = facts if n % 50 else {"model": f"unknown-{n}", "outcome": "invalid"}
        yield Trace(id=f"busy-{n}", time=start + n / 100, tenant=f"tenant-{n % 10}", node="there", **facts)


def capacity(serve, size):
    def ask():
        assert any(each["with_nodes"] for each in meter.http.get("/v1/capacity").raise_for_status().json()["data"])

    with serve("depth", overload(size)) as meter:
        return {"traces of a capacity report": (meter.warm_cost_of(ask, 1), size)}


# Each measures at one size. For each of its rows it returns the cost, and the work that the job needs in any unit.
# Here are its usual size, and the one for --quick.
SIZES = {
    prompt: (400, 10),
    answer: (100, 4),
    embeddings: (100, 2),
    audio: (40, 1),
    word_times: (40, 1),
    realtime: (60, 3),
    speaking: (400, 20),
    depth: (640 * 480, 1000),
    camera: (50, 2),
    connections: (100, 2),
    traces: (30_000, 100),
    capacity: (10_000, 100),
}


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
    parser = parser_for(__doc__, [*SIZES, *scaling_readers.SIZES])
    parser.add_argument("--quick", action="store_true", help="only to see that it runs: tiny sizes, on one server")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"{servers.hardware()}, of which the model has one. Each figure is at the size, and at ten times that.")
    if served := [each for each in options.scenarios if each in SIZES]:
        with serving(options.quick) as serve:
            measures = ((functools.partial(each, serve), SIZES[each][options.quick]) for each in served)
            print_table([row for measure in measures for row in compare(*measure)])
    if others := [each for each in options.scenarios if each not in SIZES]:
        print_table([row for each in others for row in compare(each, scaling_readers.SIZES[each][options.quick])])


if __name__ == "__main__":
    main()
