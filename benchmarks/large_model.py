"""A seeded checkpoint of Llama-3.1-8B's shape: the time and memory to build it, one stream's decoding, and a
prediction of its step on many threads.

    python -m benchmarks.large_model [--folder FOLDER] [--rounds 5] [--weights int8] [--kv-heads 8]

The checkpoint takes 16 GB of disk, and its packed weights 9 GB more. A folder that holds it already is used as it is.
Decoding and a bare read of memory take turns, and the share is the median over the rounds.
"""

import contextlib
import json
import math
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import ml_dtypes
import numpy as np
import psutil
import uvloop
from safetensors.numpy import save_file

from benchmarks import servers
from benchmarks.command import parser_for
from benchmarks.generation import measure
from substrate.backends.cpu.ceilings import Ceilings
from substrate.backends.cpu.profile import profile_program
from substrate.compiler.build import best_instruction_set
from substrate.compiler.demands import StepShape
from substrate.compiler.formats import BITS
from substrate.compiler.lower import Lookup
from substrate.compiler.plan import packed_bytes
from substrate.models.architectures import build_network
from substrate.models.checkpoint import INDEX, Checkpoint
from substrate.registry.blueprints import builder
from substrate.registry.blueprints.sources import Source
from tests.support.shapes import LLAMAS, write_all_but_weights

SHARD_BYTES = 2**30
BUFFER_BYTES = 2**31  # far more than any processor's cache
PROMPT_WORDS, ANSWER_TOKENS = 3, 24


def write_checkpoint(folder, config):
    write_all_but_weights(folder, config)
    shards, filled = [], SHARD_BYTES
    for weight in build_network(Checkpoint.open(str(folder))).weights:
        if filled >= SHARD_BYTES:
            shards, filled = [*shards, []], 0
        shards[-1].append(weight)
        filled += 2 * math.prod(weight.shape)
    # Drawing eight billion numbers would take minutes, so each matrix repeats these from a place of its own.
    random, homes = np.random.default_rng(0), {}
    drawn = (random.standard_normal(2**24 + 1, np.float32) / 64).astype(ml_dtypes.bfloat16)

    def values(shape):
        return (
            np.resize(np.roll(drawn, random.integers(len(drawn))), shape) if shape[1:] else np.ones(shape, drawn.dtype)
        )

    for index, weights in enumerate(shards, 1):
        name = f"model-{index:05}-of-{len(shards):05}.safetensors"
        save_file({weight.name: values(weight.shape) for weight in weights}, folder / name)
        homes |= {weight.name: name for weight in weights}
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))


class Watch(threading.Thread):
    """Follows this process's descendants: the server's, and among them the one that compiles and packs."""

    def __init__(self):
        super().__init__(daemon=True)
        self.peak_bytes = self.building_peak_bytes = 0
        self.building_s, self.ended = 0.0, threading.Event()

    def run(self):
        last = time.monotonic()
        while not self.ended.wait(0.5):
            with contextlib.suppress(psutil.Error):
                family = [x for x in psutil.Process().children(recursive=True) if x.status() != psutil.STATUS_ZOMBIE]
                resident = sum(each.memory_info().rss for each in family)
                self.peak_bytes = max(self.peak_bytes, resident)
                if any(builder.__name__ in each.cmdline() for each in family):
                    self.building_peak_bytes = max(self.building_peak_bytes, resident)
                    self.building_s += time.monotonic() - last
            last = time.monotonic()


def bytes_for_a_token(plan):
    """All the weights but the embedding, of which a token reads one row."""
    tensors = (x for phase in plan.phases for kernel in phase for x in kernel.tensors)
    return plan.weights_bytes - sum(packed_bytes(x.op.table) for x in tensors if isinstance(x.op, Lookup))


def print_predictions(folder, weights):
    (compiled,) = Source(str(folder), weights).read().compile()
    shapes = {f"1 stream at {position} tokens": StepShape(1, 1, position) for position in (128, 8000)}
    for step in uvloop.run(profile_program(compiled, best_instruction_set(), servers.THREADS, shapes)).steps:
        speed_ups = ", ".join(f"{each.speed_up:.1f}× on {each.threads} threads" for each in step.predicted)
        print(f"{step.step}: {step.ms:.0f} ms; a prediction over one thread, memory aside: {speed_ups}")


def run(folder, weights, rounds):
    (plan,), ceilings = Source(str(folder), weights).read().plans, Ceilings(best_instruction_set(), servers.THREADS)
    buffer = np.ones(BUFFER_BYTES, np.uint8)  # NumPy asks for huge pages
    packed, read = plan.weights_bytes, bytes_for_a_token(plan)
    print(f"{servers.hardware()}; {weights}: {packed / 1e9:.2f} GB packed, and {read / 1e9:.2f} GB read for a token")
    (watch := Watch()).start()
    started = time.monotonic()
    with servers.substrate(str(folder), weights) as server:
        ready_s = time.monotonic() - started
        if watch.building_s:
            print(f"compiled and packed in {watch.building_s:.0f} s, in {watch.building_peak_bytes / 1e9:.2f} GB")
        else:
            print("found in the cache; an empty XDG_CACHE_HOME measures compiling and packing too")
        print(f"ready after {ready_s:.0f} s", flush=True)
        rates, limits = [], [ceilings.bytes_per_s(buffer)]
        watch.ended.set()  # it would take a core's time from the stream; the kernel keeps the server's own peak
        for _ in range(rounds):
            rates.append(measure(server, 1, 1, PROMPT_WORDS, ANSWER_TOKENS, "stream_tokens_per_s"))
            limits.append(ceilings.bytes_per_s(buffer))
        peak = max(watch.peak_bytes, server.memory_bytes("VmHWM"))
    shares = [rate * read / ((limits[i] + limits[i + 1]) / 2) for i, rate in enumerate(rates)]
    print(f"peak resident memory: {peak / 1e9:.2f} GB, {peak / packed:.2f} times the packed size")
    print(f"decode, 1 stream: {median(rates):.2f} tokens a second, which reads {median(rates) * read / 1e9:.1f} GB/s")
    print(f"memory bandwidth: {median(limits) / 1e9:.1f} GB/s")
    print(f"share of it: {median(shares):.0%}, from {min(shares):.0%} to {max(shares):.0%}")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--folder", type=Path, help="of the checkpoint; by default a temporary one")
    parser.add_argument("--weights", choices=sorted(BITS.keys() - {"fp8"}), default="int8")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kv-heads", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if not ((folder := options.folder or Path(temporary)) / INDEX).exists():
            write_checkpoint(folder, LLAMAS["8B"] | {"num_key_value_heads": options.kv_heads})
        run(folder, options.weights, options.rounds)
        print_predictions(folder, options.weights)


if __name__ == "__main__":
    main()
