"""Drives one program hard. test_sanitizers.py runs this in a process that has the sanitizers' runtime."""

import asyncio
import random
import sys
from pathlib import Path

import numpy as np

from substrate.backends.contract import SampleRequest, Span
from substrate.backends.cpu import memory
from substrate.backends.cpu.device import CpuDevice
from substrate.core.generation import Sampling
from tests.compiler.random_steps import PAGES, RandomSteps
from tests.support.adapters import load_adapter, make_adapter
from tests.support.programs import load_program, logits_of, random_tokens, reference_logits, relative_error


def any_request(row, vocabulary):
    pick = random.choice
    sampling = Sampling(
        temperature=pick([0, 1e-45, 0.7, 2]),
        top_k=pick([0, 1, 5, vocabulary, 2**31 - 1]),
        top_p=pick([0, 0.5, 1]),
        min_p=pick([0, 0.1, 1]),
        repetition_penalty=pick([0.01, 1, 100]),
    )
    biases = [(token, pick([True, False]), pick([-100, 100])) for token in pick([[], [0, vocabulary - 1]])]
    return SampleRequest(
        row, sampling, pick([0, 0.5, 1 - 2**-24]), biases, pick([None, vocabulary - 1]), pick([None, 0, 20])
    )


async def main(folder, weights, instruction_set, mode=None):
    random.seed(0)
    memory.map_file = lambda path: np.fromfile(path, np.uint8)  # on the heap, where the sanitizer guards its ends
    program, device = load_program(folder, weights, instruction_set, PAGES), CpuDevice(3)
    last = program.width - 1
    if mode == "fault":  # to show that the sanitizer is awake: claim pages that do not exist
        program.cache_pages += 1
        await device.run(program.prepare([Span([0] * 16, 0, [PAGES])]))

    adapters = [load_adapter(make_adapter(Path(folder, str(r)), folder, rank=r), folder, weights) for r in (3, 40)]
    tokens = random_tokens(program.limits.longrope_threshold or 140)
    logits = await logits_of(device, program, tokens, chunk=47, pages=range(PAGES)[::-1])
    assert relative_error(logits, reference_logits(folder, tokens)) < 0.5
    if mode == "one sequence":
        device.close()
        return
    for lengths in ([1], [256], [255, 1], [4] * 64, [1] * 64, [3, 17, 1, 2, 33]):
        pages, spans = iter(random.sample(range(PAGES), PAGES)), []
        for length in lengths:
            table = [next(pages) for _ in range(0, length, 16) for _ in program.limits.windows]
            requests, adapter = [any_request(length - 1, last + 1)], random.choice([None, *adapters])
            spans.append(Span([last] * length, -length % 16, table, requests, adapter=adapter))
        step = program.prepare(spans)
        running = asyncio.create_task(device.run(step))
        await asyncio.sleep(0)
        device.pause()
        assert await running or await device.run(step)
        assert all(0 <= pick.token <= last for pick in step.sampled())
    await (steps := RandomSteps(device, program, len(tokens) + last, adapters, rows=24)).check_company()
    for _ in range(2):
        await steps.check_repeats()
    device.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
