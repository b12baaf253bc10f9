"""Starts Substrate and its peers for a benchmark, on the same weights and the same number of threads."""

import contextlib
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from substrate.cli.bench.load import Workload
from substrate.core.folders import cache_folder
from substrate.core.machine import usable_threads
from substrate.evaluation.blocks import pack_one
from substrate.evaluation.traces import MIGRATIONS, add_trace
from substrate.store.database import open_database

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MODELS = {
    "chat": SMALL,
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "speech": "openai/whisper-tiny",
    "see": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
KEY = "sk-benchmark"
THREADS = usable_threads()
_SCRIPTS = Path(__file__).with_name("peers")
PEERS = cache_folder().with_name("peers")
LLAMA = PEERS / "llama" / "bin"
PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_K_M"}


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    @property
    def family(self):
        """The front end, and then its engines and workers."""
        return [front := psutil.Process(self.pid), *front.children(recursive=True)]

    def memory_bytes(self, name="VmRSS"):
        """Of all its processes, by a name in /proc/PID/status."""
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in self.family)
        return sum(1024 * int(size) for status in statuses for size in re.findall(rf"{name}:\s+(\d+)", status))

    def workload(self, prompt_tokens, max_tokens):
        return Workload(self.url, {"Authorization": f"Bearer {KEY}"}, "chat", prompt_tokens, max_tokens)


def hardware():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else os.uname().machine}, {THREADS} threads"


@contextlib.contextmanager
def substrate(models, weights="int8", data=None, port=0, speculates=False):
    """Of sources by name, or of one that is served as `chat`.

    It guesses no tokens unless told to: answers to made-up prompts repeat themselves, which would flatter it."""
    served = [f"chat={models}"] if isinstance(models, str) else [f"{name}={source}" for name, source in models.items()]
    with tempfile.TemporaryDirectory() as fresh:
        flags = ["--threads", THREADS, "--grpc-port", 0, "--data-dir", data or fresh]
        flags += ["--weights", weights] if weights else []
        flags.append("--speculation" if speculates else "--no-speculation")
        with running([sys.executable, "-m", "substrate", "serve", *served, *flags], "/readyz", port) as server:
            yield server


def store_traces(data, traces):
    """Into the data folder of a server that is yet to start."""
    draw = random.Random(0)
    with contextlib.closing(open_database(Path(data, "traces.sqlite"), MIGRATIONS)) as database:
        database.execute("PRAGMA cache_size = -500000")  # in KiB, so that all of it is written once
        database.execute("BEGIN")
        for trace in traces:
            add_trace(database, draw.randbytes(16), trace)
        while pack_one(database):
            pass
        database.execute("COMMIT")


def check_understood(status):
    """A request that the server cannot read must not count as a refusal or a miss."""
    assert status not in (400, 401, 403, 404), f"the server answered {status} to one of the benchmark's requests"


def llama_weights(model, quantisation):
    """Also builds llama.cpp for this processor, the first time."""
    subprocess.run([_SCRIPTS / "build_llama_cpp.sh", PEERS / "llama"], check=True)
    weights = PEERS / f"{model.replace('/', '--')}-{quantisation}.gguf"
    if not weights.exists():
        with tempfile.TemporaryDirectory(dir=PEERS) as folder:
            wide, narrow = Path(folder, "wide.gguf"), Path(folder, "narrow.gguf")
            subprocess.run([sys.executable, _SCRIPTS / "to_gguf.py", model, wide], check=True)
            subprocess.run([LLAMA / "llama-quantize", wide, narrow, quantisation], check=True, capture_output=True)
            narrow.rename(weights)
    return weights


def llama_server(model, quantisation="Q8_0", slots=16, context=1024):
    """Its cache of old prompts in RAM is off: no prompt repeats, and it costs time."""
    options = ["-t", THREADS, "-np", slots, "-c", context * slots, "-fa", "on", "--cache-ram", 0]
    return running([LLAMA / "llama-server", "-m", llama_weights(model, quantisation), *options], "/health")


def bare_handler():
    return running([sys.executable, _SCRIPTS / "bare_handler.py"], "/")


@contextlib.contextmanager
def running(command, ready_path, port=0):
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    url, environment = f"http://127.0.0.1:{port}", os.environ | {"SUBSTRATE_ADMIN_KEY": KEY}
    arguments = [*map(str, command), "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(arguments, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(url + ready_path):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield Server(url, process.pid)
        finally:
            process.kill()


def _answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False
