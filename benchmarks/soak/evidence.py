"""What is read from the nodes themselves: their processes, their files, and their traces and usage."""

import base64
import contextlib
import re
import subprocess
import time
from collections import Counter, defaultdict
from pathlib import Path

import httpx
import psutil

from benchmarks.soak.ledger import Books, Process, Rest, Trace
from benchmarks.soak.stage import PATIENCE_S
from substrate.backends.onnx.memory import IDLE_S
from tests.support.admin import ok

_LINKS = {"worker": 1, "schema checker": 2}  # the front end's descriptors for each, which come and go with it
_MAPPING = re.compile(r"([^\n]*)\nSize: +(\d+).*?\nAnonymous: +(\d+).*?\nVmFlags: ([^\n]*)\n", re.DOTALL)


def patiently(is_so):
    limit = time.monotonic() + PATIENCE_S
    while not is_so() and time.monotonic() < limit:
        time.sleep(0.2)


class Restless:
    """A node's ONNX children that have not yet been idle long enough to give back what they computed with."""

    def __init__(self, stage, node):
        children = (process for process, role in stage.processes(node).items() if role == "ONNX child")
        self._worked, self._limit = dict.fromkeys(children, (None, 0.0)), time.monotonic() + PATIENCE_S

    def remain(self):
        now, before, self._worked = time.monotonic(), self._worked, {}
        for process, (cpu_s, since) in before.items():
            with contextlib.suppress(psutil.Error):
                if (spent_s := sum(process.cpu_times()[:2])) != cpu_s:
                    self._worked[process] = spent_s, now
                elif now - since < IDLE_S + 0.5:
                    self._worked[process] = cpu_s, since
        return bool(self._worked) and now < self._limit


def rest_of(stage, node):
    """The least of a few looks, since a node probes itself, tidies and answers the soak's own questions at rest too."""

    def lacking():
        rows = stage.grid.models(node)
        return sorted(x for x in stage.models_of(node) if node not in rows[x]["nodes"] or rows[x]["progress"])

    patiently(lambda: not (lacking() or stage.metrics(node)["jobs"]))
    work, sizes, restless = [], defaultdict(list), Restless(stage, node)
    while restless.remain() or len(work) < 5:
        time.sleep(0.3)
        metrics = stage.metrics(node)
        work.append((metrics["jobs"], metrics["cache_pages_held"]))
        for (pid, started, role), size in _sizes(stage, node):
            sizes[pid, started, role].append((*size, metrics["heap_bytes"] * (role == "front end")))
    lasting = [
        Process(pid, role, *_least(looks), started=started)
        for (pid, started, role), looks in sizes.items()
        if len(looks) == len(work)
    ]
    return Rest(node, lasting, *_least(work), lacking())


def shared_files(process):
    """Its files in memory. Python keeps a descriptor of each that it maps."""
    found = []
    with contextlib.suppress(OSError):  # it has ended
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found += [path] * str(path.readlink()).startswith(("/memfd:", "/dev/shm/"))
    return found


def buffers_of(process):
    """The bytes that NumPy's arrays of 4 MiB or more have mapped, and those of them that are resident. It asks for huge
    pages for these, and for nothing else."""
    mapped = resident = 0
    for head, size, anonymous, flags in _MAPPING.findall(Path(f"/proc/{process.pid}/smaps").read_text()):
        if "hg" in flags.split() and "/" not in head:
            mapped, resident = mapped + 1024 * int(size), resident + 1024 * int(anonymous)
    return mapped, resident


def threads_outside_pools(process):
    """A pool fills as the load reaches new peaks. Threads past the size that its name gives do count."""
    names = Counter(path.read_text().strip() for path in Path(f"/proc/{process.pid}/task").glob("*/comm"))
    sizes = Counter({name: int(size) for name in names if (size := name.rpartition("/")[2]).isdigit()})
    return (names - sizes).total()


def files_holding(texts, paths):
    """Any of them: as it is, or in base64 at any of its three alignments."""
    needles = [text.encode() for text in texts]
    needles += [base64.b64encode(x[skip:][: (len(x) - skip) // 3 * 3]) for x in needles for skip in range(3)]
    found = set()
    for path in paths:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, ProcessLookupError):
            data = path.read_bytes()
            found |= {path for needle in needles if needle in data}
    return found


def books_of(grid):
    """By node, once they have had time to tell each other."""

    def meter(node):
        rows = ok(grid[node].get("/v1/usage", params={"by": "key,model"}))["data"]
        return {(x["key"], x["model"]): (x["requests"], x["input_tokens"], x["output_tokens"]) for x in rows}

    def sums(node):
        return meter(node), [row["offered"] for row in ok(grid[node].get("/v1/report", params={"by": "node"}))["data"]]

    def agree():
        time.sleep(2)
        first, *others = map(sums, grid.servers)
        return all(each == first for each in others)

    patiently(agree)
    return {node: Books(list(map(_trace, grid.traces(node))), meter(node)) for node in grid.servers}


def stop(grid):
    """By node: its exit status, or None if it runs on."""
    exits = {}
    for node in list(grid.servers):
        (process := grid.servers.pop(node).process).terminate()
        try:
            exits[node] = process.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            exits[node] = None
    return exits


def _sizes(stage, node):
    family, port = stage.processes(node), httpx.URL(stage.grid.servers[node].url).port
    own = psutil.Process().net_connections()  # the soak's admin clients keep a varying number open
    links = sum(x.status == "ESTABLISHED" and x.raddr.port == port for x in own)
    links += sum(_LINKS.get(role, 0) for role in family.values())
    for process, role in family.items():
        with contextlib.suppress(psutil.Error, FileNotFoundError, ProcessLookupError):  # it, a thread or a file ends
            memory, shared = process.memory_info(), sum(path.stat().st_size for path in shared_files(process))
            descriptors = 0 if role == "stray" else process.num_fds() - links * (role == "front end")
            started = int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[19])
            mapped, resident = buffers_of(process) if role == "engine" else (0, 0)
            size = memory.rss - memory.shared - resident, shared, descriptors, threads_outside_pools(process)
            yield (process.pid, started, role), (*size, mapped, resident)


def _least(looks):
    return map(min, zip(*looks, strict=True))


def _trace(row):
    billed = None if row["cost"] is None else (row["input_tokens"], row["output_tokens"])
    return Trace(row["id"], row["key"], row["time"], row["node"], row["version"], row["outcome"], billed, row["error"])
