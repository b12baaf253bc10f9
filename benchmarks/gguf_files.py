"""GGUF files that llama.cpp has written, served by Substrate in its default format and by llama.cpp as they are.

    python -m benchmarks.gguf_files [--rounds 3] [--model MODEL] [QUANTISATION ...]

KL and decoding are measured as in `accuracy` and `generation`. Memory is the peak of all the server's processes
together, from a start with an empty cache until it is ready; a page that several of them share counts once.
"""

import contextlib
import os
import tempfile
import threading
from functools import partial
from statistics import median
from unittest import mock

import numpy as np
import psutil
import uvloop

from benchmarks import accuracy, generation, servers
from benchmarks.command import parser_for
from substrate.backends.cpu.device import CpuDevice
from substrate.registry.blueprints.sources import Source
from tests.support.programs import load_program, logits_of

QUANTISATIONS = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS"]


@contextlib.contextmanager
def watching_memory():
    """Gives a list of the samples so far."""

    def watch():
        while not done.wait(0.1):
            with contextlib.suppress(psutil.Error):
                samples.append(sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)))

    samples, done = [], threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


async def own_logits(path, tokens):
    with contextlib.closing(CpuDevice(servers.THREADS)) as device:
        return await logits_of(device, load_program(path, None), tokens)


def compare(model, quantisation, rounds, tokens, expected):
    path = servers.llama_weights(model, quantisation)
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory(dir=servers.PEERS))
        stack.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=cache))
        with watching_memory() as samples:
            ours = stack.enter_context(servers.substrate(str(path), None))
        blueprint = Source(str(path)).read()
        with servers.llama_server(model, quantisation, slots=1) as llama:
            sides = {"Substrate": partial(generation.measure, ours), "llama": partial(generation.measure, llama)}
            rates, shares = generation.race(sides, generation.SCENARIOS["decode, 1 stream"], rounds, blueprint.plans[0])
        own = accuracy.divergence(expected, uvloop.run(own_logits(path, tokens)))
    theirs, size = accuracy.divergence(expected, accuracy.llama_logits(path, tokens)), blueprint.plans[0].weights_bytes
    ratios = np.divide(*rates.values())
    cells = [quantisation, f"`{blueprint.weights}`", f"{own:.2g}", f"{theirs:.2g}", f"{size / 1e6:,.0f} MB"]
    cells += [f"{size / path.stat().st_size:.2f}×", f"{max(samples) / 1e6:,.0f} MB"]
    cells += [f"{median(each):.1f}" for each in rates.values()]
    cells += [f"{median(ratios):.2f}×", f"{min(ratios):.2f} to {max(ratios):.2f}", f"{median(shares):.0%}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("quantisations", nargs="*", default=QUANTISATIONS)
    parser.add_argument("--model", default=servers.LARGE)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tokens, expected = accuracy.reference(options.model)
    columns = "file", "served as", "KL", "llama.cpp's", "size", "of the file's", "peak memory", "tokens a second"
    columns += "llama-server's", "ratio", "range", "of a bare read"
    print(f"\n{options.model}; {servers.hardware()}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for quantisation in options.quantisations:
        compare(options.model, quantisation, options.rounds, tokens, expected)


if __name__ == "__main__":
    main()
