"""What is read from the nodes themselves: their processes, their files, and their traces and usage."""

import base64
import contextlib
import subprocess
import time

import httpx
import psutil

from benchmarks.soak.ledger import Books, Rest, Trace
from substrate.backends.onnx.memory import IDLE_S
from tests.support.admin import ok

_LONGEST_PROBE_S = 20  # a refusal may set one off, and SAM's is a whole image
_CATCHING_UP_S = 60


def rest_of(stage, node):
    """The least of a few looks, since a node probes itself, tidies and answers the soak's own questions at rest too."""
    looks, process = [], psutil.Process(stage.grid.servers[node].process.pid)
    limit = time.monotonic() + _LONGEST_PROBE_S
    while stage.metrics(node)["jobs"] and time.monotonic() < limit:
        time.sleep(0.2)
    port, until = httpx.URL(stage.grid.servers[node].url).port, time.monotonic() + IDLE_S + 0.5
    while len(looks) < 5 or time.monotonic() < until:  # by then an ONNX child has given back what it computed with
        time.sleep(0.2)
        metrics = stage.metrics(node)
        with contextlib.suppress(psutil.NoSuchProcess):  # a child that was on its way out
            family = [process, *process.children(recursive=True)]
            sizes = [(x.memory_info().rss - x.memory_info().shared, x.num_fds(), x.num_threads()) for x in family]
            memory, descriptors, threads = map(sum, zip(*sizes, strict=True))
            own = psutil.Process().net_connections()  # the soak's admin clients keep a varying number open
            kept_open = sum(x.status == "ESTABLISHED" and x.raddr.port == port for x in own)
            looks.append(
                (
                    memory,
                    descriptors - kept_open,
                    threads,
                    len(family) - 1,
                    metrics["jobs"],
                    metrics["cache_pages_held"],
                )
            )
    return Rest(node, process.pid, *map(min, zip(*looks, strict=True)))


def files_holding(text, paths):
    """As it is, or in base64 at any of its three alignments."""
    plain = text.encode()
    needles = [plain, *(base64.b64encode(plain[skip:][: (len(plain) - skip) // 3 * 3]) for skip in range(3))]
    found = set()
    for path in paths:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            data = path.read_bytes()
            found |= {str(path) for needle in needles if needle in data}
    return found


def books_of(grid):
    """By node, once they have had time to tell each other."""

    def sums(node):
        return meter(node), ok(grid[node].get("/v1/report", params={"by": "node"}))["data"]

    def meter(node):
        rows = ok(grid[node].get("/v1/usage", params={"by": "key,model"}))["data"]
        return {(x["key"], x["model"]): (x["requests"], x["input_tokens"], x["output_tokens"]) for x in rows}

    limit = time.monotonic() + _CATCHING_UP_S
    while time.monotonic() < limit:
        time.sleep(2)
        first, *others = ((usage, [row["offered"] for row in rows]) for usage, rows in map(sums, grid.servers))
        if all(each == first for each in others):
            break
    return {node: Books(list(map(_trace, grid.traces(node))), meter(node)) for node in grid.servers}


def stop(grid):
    """By node: its exit status, or None if it runs on."""
    exits = {}
    for node in list(grid.servers):
        (process := grid.servers.pop(node).process).terminate()
        try:
            exits[node] = process.wait(60)
        except subprocess.TimeoutExpired:
            exits[node] = None
    return exits


def _trace(row):
    billed = None if row["cost"] is None else (row["input_tokens"], row["output_tokens"])
    return Trace(row["id"], row["key"], row["time"], row["version"], row["outcome"], billed)
