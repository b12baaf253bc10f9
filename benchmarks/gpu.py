"""Checks the cuda back end, measures it beside PyTorch and writes a report, with no network and within 8 minutes.

    python -m benchmarks.gpu [checks] [1B] [8B] [70B] [--report gpu-report.txt]

checks  Every architecture and format against the NumPy evaluation. The other parts' models are compiled meanwhile.
1B      The time to a first token, with prompts of 128 tokens and answers of 16 that arrive at random, at each rate.
        Then whether such requests keep a budget, beside a caller that sends one prompt of 4,000 tokens after another.
8B      In each format: one stream, as a share of the rate at which the GPU reads its memory; 64 streams; and a prompt.
70B     That it serves in int4. PyTorch's bfloat16 does not fit the GPU, so it has no baseline.

Ours go through the API, on seeded weights of three Llamas' shapes. Each part is a process, and may fail alone.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import math
import os
import random
import signal
import subprocess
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
from substrate.cli.bench.load import Workload, closed_loop, open_session, stream_one
from substrate.compiler.cuda.formats import packed_bytes
from substrate.compiler.formats import FP8_CAPABILITY
from substrate.compiler.lower import Lookup
from substrate.core.errors import SetupError
from substrate.core.machine import usable_threads
from substrate.registry.blueprints.sources import Source
from tests.support.shapes import LLAMAS, write_all_but_weights

ROOT = Path(__file__).parents[1]
FORMATS = {"1B": ["bf16"], "8B": ["bf16", "int8", "fp8", "int4"], "70B": ["int4"]}
LIMITS_S = {"checks": 270, "1B": 55, "8B": 95, "70B": 50}  # a part also has the time that those before it left over
CHECKS = ["tests/cuda/test_programs.py", "tests/cuda/test_sampling.py", "tests/cuda/test_families.py"]
SHORT_PROMPT, LONG_PROMPT, FAR_PROMPT, SHORT_ANSWER, LONG_ANSWER, STREAMS = 128, 2048, 4000, 16, 128, 64
MEDIAN_MS, P99_MS = 11, 15  # the aims for a first token
BUDGET_MS = 200
READ_BYTES = 2**32
SERVER = [sys.executable, "-m", "benchmarks.seeded_server"]


class Tokens(Workload):
    def body(self):
        return super().body() | {"prompt": random.choices(range(256), k=self.prompt_tokens)}


def formats_of(shape):
    return [x for x in FORMATS[shape] if x != "fp8" or gpu.the_gpu().capability >= FP8_CAPABILITY]


def compiling(folder, weights):
    return [*SERVER, str(folder), "--weights", weights, "--capability", str(gpu.the_gpu().capability)]


@contextlib.contextmanager
def serving(folder, weights):
    """Yields what makes a workload from the lengths of its prompts and answers."""
    gpu.the_gpu().trim()
    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as data,
        servers.running([*SERVER, folder, "--weights", weights, "--data-dir", data], "/readyz") as server,
    ):
        print(f"{folder.name} {weights}: ready in {time.perf_counter() - started:.0f} s")
        yield lambda *lengths: Tokens(server.url, {"Authorization": f"Bearer {servers.KEY}"}, "chat", *lengths)


async def first_token_s(session, workload):
    return (await stream_one(session, workload)).first_token_s


async def answer_s(session, workload):
    """With a budget. None if it is refused, and infinite if it is accepted and fails."""
    started, body = time.perf_counter(), workload.body() | {"budget_ms": BUDGET_MS}
    async with session.post(f"{workload.url}/v1/completions", json=body) as response:
        servers.check_understood(response.status)
        reply = await response.json()
    if response.ok:
        return time.perf_counter() - started
    return None if reply["error"]["code"] == "budget_unmeetable" else math.inf


async def open_loop(workload, rate, seconds, ask=first_token_s):
    """What `ask` gives for each request: a time, which here counts from when the request was due, or None."""

    async def request(due):
        late_s = time.perf_counter() - due
        return (took_s := await ask(session, workload)) and late_s + took_s

    offsets, requests = np.sort(np.random.default_rng(0).uniform(0, seconds, max(round(rate * seconds), 1))), []
    async with open_session(workload) as session:
        await stream_one(session, workload)
        for due in time.perf_counter() + offsets:
            await asyncio.sleep(due - time.perf_counter())
            requests.append(asyncio.create_task(request(due)))
        return await asyncio.gather(*requests)


async def beside_prompts(workload, long, rate, seconds):
    """The times of requests with a budget, and how many long prompts were answered meanwhile."""
    asking, answered = asyncio.create_task(open_loop(workload, rate, seconds, answer_s)), 0
    async with open_session(long) as session:
        while not asking.done():
            await stream_one(session, long)
            answered += 1
    return asking.result(), answered


def token_ms(workload):
    """Between the tokens of one stream."""
    (sample,), _ = asyncio.run(closed_loop(workload, 1, 1))
    return 1000 * (sample.total_s - sample.first_token_s) / (sample.output_tokens - 1)


def answers_ms(workload, streams=1):
    """Until so many that begin together are whole."""
    return 1000 * asyncio.run(closed_loop(workload, streams, streams))[1]


def read_rate():
    """Bytes a second, at the best of several sums."""
    values, times = torch.ones(READ_BYTES // 4, device=gpu.the_gpu().where), []
    for _ in range(10):
        mark = gpu.the_gpu().stopwatch()
        values.sum()
        times.append(mark()())
    return 1000 * READ_BYTES / min(times)


def bytes_for_a_token(folder, weights):
    """All the weights but an embedding that is not tied, of which a token reads one row."""
    (plan,) = Source(str(folder), weights, capability=gpu.the_gpu().capability).read().plans
    tensors = (x for phase in plan.phases for kernel in phase for x in kernel.tensors)
    return plan.weights_bytes - sum(packed_bytes(x.op.table) for x in tensors if isinstance(x.op, Lookup))


def first_tokens(folder, options):
    peer, held = TorchLlama(LLAMAS["1B"], gpu.the_gpu()), 0
    print(f"PyTorch's step for the prompt: {median(peer.step_ms(1, SHORT_PROMPT, SHORT_PROMPT, 5)):.2f} ms")
    with serving(folder, "bf16") as workload:
        for rate in options.rates:
            waits = asyncio.run(open_loop(workload(SHORT_PROMPT, SHORT_ANSWER), rate, options.seconds))
            p50, p99 = 1000 * np.quantile(waits, [0.5, 0.99])
            print(f"1B bf16, {rate:g} requests a second: first token in {p50:.1f} ms at the median, {p99:.1f} at p99")
            if p50 > MEDIAN_MS or p99 >= P99_MS:
                break
            held = rate
        where = f"up to {held:g} a second" if held else "at no rate tried"
        print(f"1B bf16: {MEDIAN_MS} and {P99_MS} ms hold {where}")
        loads = workload(SHORT_PROMPT, SHORT_ANSWER), workload(FAR_PROMPT, 1)
        for rate in options.budget_rates:
            times_s, prompts = asyncio.run(beside_prompts(*loads, rate, options.seconds))
            accepted = [each for each in times_s if each]
            on_time = sum(each <= BUDGET_MS / 1000 for each in accepted)
            counts = f"{len(accepted)} of {len(times_s)} accepted, {on_time} on time; {prompts} long prompts beside"
            print(f"1B bf16, {rate:g} requests a second with {BUDGET_MS} ms each: {counts}")


def each_format(folder, options):
    peer, limit = TorchLlama(LLAMAS["8B"], gpu.the_gpu()), read_rate()
    print(f"a plain sum reads memory at {limit / 1e9:.0f} GB/s")

    def theirs(streams, rows, context):
        return median(peer.step_ms(streams, rows, context, 3))

    def their_batch():
        prompts = theirs(STREAMS, SHORT_PROMPT, SHORT_PROMPT)
        return prompts + (LONG_ANSWER - 1) * theirs(STREAMS, 1, SHORT_PROMPT + LONG_ANSWER // 2)

    for weights in formats_of("8B"):
        with serving(folder, weights) as workload:
            # The tokens that each counts, and the milliseconds that they take us and PyTorch.
            measures = {
                "one stream": (
                    1,
                    lambda: token_ms(workload(SHORT_PROMPT, LONG_ANSWER)),
                    lambda: theirs(1, 1, SHORT_PROMPT + LONG_ANSWER // 2),
                ),
                f"one stream at {FAR_PROMPT}": (
                    1,
                    lambda: token_ms(workload(FAR_PROMPT, LONG_ANSWER // 2)),
                    lambda: theirs(1, 1, FAR_PROMPT + LONG_ANSWER // 4),
                ),
                f"{STREAMS} streams": (
                    STREAMS * LONG_ANSWER,
                    lambda: answers_ms(workload(SHORT_PROMPT, LONG_ANSWER), STREAMS),
                    their_batch,
                ),
                f"a prompt of {LONG_PROMPT}": (
                    LONG_PROMPT,
                    lambda: answers_ms(workload(LONG_PROMPT, 1)),
                    lambda: theirs(1, LONG_PROMPT, LONG_PROMPT),
                ),
            }
            for name, (tokens, *sides) in measures.items():
                ours, peers = np.median([[side() for side in sides] for _ in range(options.rounds)], 0)
                figures = f"{1000 * tokens / ours:.0f} tokens a second, {peers / ours:.2f} times PyTorch's bf16"
                if name == "one stream":
                    rate = 1000 * bytes_for_a_token(folder, weights) / ours
                    figures += f"; weights are read at {rate / 1e9:.0f} GB/s, {rate / limit:.0%} of a plain sum's rate"
                print(f"8B {weights}, {name}: {figures}")


def large(folder, options):
    with serving(folder, "int4") as workload:
        load = workload(SHORT_PROMPT, LONG_ANSWER // 2)
        alone, together = 1000 / median(token_ms(load) for _ in range(options.rounds)), answers_ms(load, 16)
    print(f"70B int4: {alone:.1f} tokens a second for one stream, and {16_000 * load.max_tokens / together:.0f} for 16")


PARTS = {"1B": first_tokens, "8B": each_format, "70B": large}


@contextlib.contextmanager
def started(command):
    """Yields what waits for it until a deadline, and returns whether it succeeded and all that it said."""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}", "OMP_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0) as process,
    ):

        def wait(deadline):
            try:
                ending = "FAILED\n" if process.wait(deadline - time.monotonic()) else ""
            except subprocess.TimeoutExpired:
                ending = "FAILED: it ran out of time\n"
                process.send_signal(signal.SIGINT)  # so that it says what it has found
                time.sleep(1)
            log.seek(0)
            return not ending, log.read() + ending

        try:
            yield wait
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_parts(parts, folder, flags):
    """Yields what each part's `wait` returns."""
    shapes, deadline = [part for part in parts if part in PARTS], time.monotonic() + LIMITS_S["checks"]
    for shape in shapes:
        write_all_but_weights(folder / shape, LLAMAS[shape])
    commands = [compiling(folder / shape, weights) for shape in shapes for weights in formats_of(shape)]
    if "checks" in parts:
        workers = ["--numprocesses", str(usable_threads()), "--dist", "worksteal"]
        commands.append([sys.executable, "-m", "pytest", "-q", "--tb=short", *workers, *CHECKS])
    with contextlib.ExitStack() as stack:
        for wait in [stack.enter_context(started(command)) for command in commands]:
            yield wait(deadline)
    for shape in shapes:
        deadline += LIMITS_S[shape]
        with started([sys.executable, "-u", "-m", "benchmarks.gpu", "--measure", folder / shape, *flags]) as wait:
            yield wait(deadline)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(LIMITS_S), help="by default, all four")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="at each rate")
    parser.add_argument("--rates", type=float, nargs="+", default=[50, 100, 200, 400])
    parser.add_argument("--budget-rates", type=float, nargs="+", default=[200, 800])
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(LIMITS_S):
        parser.error(f"there is no part {unknown.pop()}; there are {', '.join(LIMITS_S)}")
    try:
        head = f"{gpu.the_gpu().name}; {servers.hardware()}; PyTorch {torch.__version__}\n"
    except SetupError as error:
        sys.exit(f"error: {error.message}")
    if options.measure:
        gc.freeze()  # or a collection of all that PyTorch imports would count as the server's time
        return PARTS[options.measure.name](options.measure, options)
    flags, failures = [f"--rounds={options.rounds}", f"--seconds={options.seconds}"], 0
    flags += map(str, ["--rates", *options.rates, "--budget-rates", *options.budget_rates])
    with tempfile.TemporaryDirectory() as folder, options.report.open("w", buffering=1) as report:
        for has_passed, said in itertools.chain([(True, head)], run_parts(options.parts, Path(folder), flags)):
            failures += not has_passed
            print(said, end="", flush=True)
            report.write(said)
    return sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
