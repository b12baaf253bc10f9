"""The cuda back end through the API, on seeded weights of three Llamas' shapes, beside PyTorch. It needs no network.

    PYTHONPATH=src python -m benchmarks.gpu [1B] [8B] [70B] [--rounds 5] [--seconds 10] [--rates 25 50 100 200 400]

It first checks a small model against the NumPy evaluation, and stops if they differ.

1B   The time to a first token, with prompts of 128 tokens and answers of 16 that arrive at random, at each rate.
8B   One stream's decoding in each format, as a share of the rate at which the GPU reads its memory.
70B  That it serves in int4, alone and to 16 streams. PyTorch's bfloat16 does not fit the GPU, so it has no baseline.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks import servers
from benchmarks.peers.torch_llama import TorchLlama
from substrate.backends.cuda import gpu
from substrate.backends.cuda.device import CudaDevice
from substrate.cli.bench.load import Workload, closed_loop, open_session, stream_one
from substrate.compiler.cuda.formats import packed_bytes
from substrate.compiler.formats import BITS
from substrate.compiler.lower import Lookup
from substrate.core.errors import SetupError
from substrate.registry.blueprints.sources import Source
from tests.support import programs
from tests.support.checkpoints import make_checkpoint
from tests.support.shapes import LLAMAS, write_all_but_weights

TOLERANCE = {"bf16": 0.02, "int8": 0.05, "int4": 0.35}
PROMPT_TOKENS, SHORT_ANSWER, LONG_ANSWER = 128, 16, 64
MEDIAN_MS, P99_MS = 11, 15  # the aims for a first token
READ_BYTES = 2**32


class Tokens(Workload):
    def body(self):
        return super().body() | {"prompt": random.choices(range(256), k=self.prompt_tokens)}


def check(folder):
    tokens, device = programs.random_tokens(70), CudaDevice()
    expected = programs.reference_logits(make_checkpoint(folder), tokens)
    for weights, tolerance in TOLERANCE.items():
        logits = asyncio.run(programs.logits_of(device, programs.load_on_the_gpu(folder, weights), tokens, chunk=61))
        error = programs.relative_error(logits, expected)
        print(f"{weights}: a small model's logits are within {error:.1%} of NumPy's", flush=True)
        if not error < tolerance:
            sys.exit(f"that is more than {tolerance:.0%}, so nothing is measured")


@contextlib.contextmanager
def serving(folder, weights):
    """Yields what makes a workload from the length of its answers."""
    gpu.the_gpu().trim()
    with tempfile.TemporaryDirectory() as data:
        command = [sys.executable, "-m", "benchmarks.seeded_server", folder, "--weights", weights, "--data-dir", data]
        with servers.running(command, "/readyz") as server:
            headers = {"Authorization": f"Bearer {servers.KEY}"}
            yield lambda max_tokens: Tokens(server.url, headers, "chat", PROMPT_TOKENS, max_tokens)


async def open_loop(workload, rate, seconds):
    """Each request's time to its first token, from when it was due."""

    async def request(due):
        await asyncio.sleep(due - time.perf_counter())
        return time.perf_counter() - due + (await stream_one(session, workload)).first_token_s

    offsets = np.sort(np.random.default_rng(0).uniform(0, seconds, max(round(rate * seconds), 1)))
    async with open_session(workload) as session:
        return await asyncio.gather(*map(request, time.perf_counter() + 0.1 + offsets))


def decode_rate(workload):
    (sample,), _ = asyncio.run(closed_loop(workload, 1, 1))
    return (sample.output_tokens - 1) / (sample.total_s - sample.first_token_s)


def read_rate():
    """Bytes a second, at the best of several sums."""
    values, times = torch.ones(READ_BYTES // 4, device=gpu.the_gpu().where), []
    for _ in range(10):
        gpu.the_gpu().mark()()
        started = time.perf_counter()
        values.sum().item()
        times.append(time.perf_counter() - started)
    return READ_BYTES / min(times)


def bytes_for_a_token(folder, weights):
    """All the weights but an embedding that is not tied, of which a token reads one row."""
    (plan,) = Source(str(folder), weights, capability=gpu.the_gpu().capability).read().plans
    tensors = (x for phase in plan.phases for kernel in phase for x in kernel.tensors)
    return plan.weights_bytes - sum(packed_bytes(x.op.table) for x in tensors if isinstance(x.op, Lookup))


def first_tokens(folder, options):
    peer, held = TorchLlama(LLAMAS["1B"], gpu.the_gpu()), 0
    with serving(folder, "bf16") as workload:
        for rate in options.rates:
            alone = median(peer.answer(PROMPT_TOKENS, 1)[0] for _ in range(options.rounds))
            waits = asyncio.run(open_loop(workload(SHORT_ANSWER), rate, options.seconds))
            p50, p99 = 1000 * np.quantile(waits, [0.5, 0.99])
            figures = f"{p50:.1f} ms at the median, {p99:.1f} ms at p99; PyTorch with no load, {1000 * alone:.1f} ms"
            print(f"1B bf16, {rate:g} requests a second: first token in {figures}", flush=True)
            if p50 > MEDIAN_MS or p99 >= P99_MS:
                break
            held = rate
    print(f"1B bf16: {MEDIAN_MS} and {P99_MS} ms hold " + (f"up to {held:g} a second" if held else "at no rate tried"))


def one_stream(folder, options):
    peer, limit = TorchLlama(LLAMAS["8B"], gpu.the_gpu()), read_rate()
    print(f"memory is read at {limit / 1e9:.0f} GB/s")
    for weights in BITS:
        ours, theirs = [], []
        with serving(folder, weights) as workload:
            for _ in range(options.rounds):
                ours.append(decode_rate(workload(LONG_ANSWER)))
                times = peer.answer(PROMPT_TOKENS, LONG_ANSWER)
                theirs.append((len(times) - 1) / (times[-1] - times[0]))
        rate, share = median(ours), median(ours) * bytes_for_a_token(folder, weights) / limit
        beside = f"{rate / median(theirs):.2f} times PyTorch's {median(theirs):.1f} in bf16"
        print(f"8B {weights}: {rate:.1f} tokens a second, {share:.0%} of that; {beside}", flush=True)


def large(folder, options):
    with serving(folder, "int4") as workload:
        alone = median(decode_rate(workload(LONG_ANSWER)) for _ in range(options.rounds))
        samples, elapsed_s = asyncio.run(closed_loop(workload(LONG_ANSWER), 16, 16))
    together = sum(sample.output_tokens for sample in samples) / elapsed_s
    print(f"70B int4: {alone:.1f} tokens a second for one stream, and {together:.1f} for 16")


def main():
    parts = {"1B": first_tokens, "8B": one_stream, "70B": large}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(parts), help="by default, all three")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10, help="at each rate")
    parser.add_argument("--rates", type=float, nargs="+", default=[25, 50, 100, 200, 400])
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(parts):
        parser.error(f"there is no shape {unknown.pop()}; there are {', '.join(parts)}")
    try:
        print(f"{gpu.the_gpu().name}; PyTorch {torch.__version__}")
    except SetupError as error:
        sys.exit(f"error: {error.message}")
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary, "small"))
        for shape in options.shapes:
            write_all_but_weights(folder := Path(temporary, shape), LLAMAS[shape])
            parts[shape](folder, options)


if __name__ == "__main__":
    main()
