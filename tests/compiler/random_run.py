"""Runs random steps of each program of a model. test_sanitizers.py gives it the sanitizers' runtime."""

import asyncio
import contextlib
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from substrate.backends.contract import Span
from substrate.backends.cpu import memory
from substrate.backends.cpu.device import CpuDevice
from substrate.backends.cpu.program import CpuProgram
from substrate.compiler.formats import BITS
from substrate.compiler.pipeline import compile_program
from substrate.compiler.plan import plan_program
from substrate.graph.evaluate import Given, evaluate
from substrate.models.architectures import build_network
from substrate.models.checkpoint import Checkpoint
from substrate.models.tensors import Tensors
from tests.compiler.random_steps import PAGES, RandomSteps
from tests.support.adapters import load_adapter, make_adapter
from tests.support.programs import output_of, scored_span, typical_error

# As bfloat16, or as the upper half of a float32: NaN, the infinities, the largest, and one whose square is infinite.
_ODD_HALVES = [0x7FC0, 0x7F80, 0xFF80, 0x7F7F, 0xFF7F, 0x6000]


async def run_random_steps(folder, weights, instruction_set=None, rounds=1, rows=None, seed=0):
    checkpoint, rounds, rows, seed = Checkpoint.open(str(folder)), int(rounds), int(rows or 0), int(seed)
    network = build_network(checkpoint)
    tensors, noise = Tensors(checkpoint, network.weights), np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as place, contextlib.closing(CpuDevice(2 + seed % 5)) as device:
        ranks = (1, 17) if network.kind == "generate" and not network.media_encoder else ()
        made = (make_adapter(Path(place, str(rank)), folder, rank=rank) for rank in ranks)
        adapters = [load_adapter(each, folder, weights) for each in made]
        for index, graph in enumerate(network.graphs):
            plan = plan_program(graph, BITS[weights])
            compiled = compile_program(plan, tensors, [0, int(plan.limits.tokens > 1)], instruction_set)
            steps = RandomSteps(device, program := CpuProgram(compiled.executable, PAGES), seed, adapters, rows)
            if weights == "bf16" and len(network.graphs) == 1:
                await _check_against_the_graph(device, program, graph, tensors, noise)
            for _ in range(rounds):
                await steps.check_company()
                assert not program.limits.decodes or program.plan.hidden or await steps.check_repeats()
            assert await steps.check_odd_indices(30 * rounds)
            for round_ in range(rounds):
                halves = np.fromfile(compiled.weights, np.uint16)
                places = noise.integers(len(halves), size=noise.choice([3, 100, len(halves)]))
                halves[places] = noise.choice(_ODD_HALVES, len(places))
                halves.tofile(path := Path(place, f"weights-{index}-{round_}"))
                damaged = CpuProgram(replace(compiled, weights=path).executable, PAGES)
                await RandomSteps(device, damaged, seed + round_, adapters, rows).check_any_weights()


async def _check_against_the_graph(device, program, graph, tensors, noise):
    limits = program.limits
    tokens = noise.integers(limits.tokens, size=min(limits.longrope_threshold or 40, limits.context)).tolist()
    span = scored_span(tokens, 0, range(PAGES)) if limits.decodes else Span(tokens)
    assert typical_error(await output_of(device, program, [span]), evaluate(graph, tensors.read, Given(tokens))) < 0.03


if __name__ == "__main__":
    memory.map_file = lambda path: np.fromfile(path, np.uint8)  # on the heap, where the sanitizer guards its ends
    asyncio.run(run_random_steps(*sys.argv[1:]))
