import asyncio
import contextlib
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.backends.contract import SampleRequest, Span, TokenFeed
from substrate.backends.cpu.device import CpuDevice
from substrate.backends.cpu.prediction import HANDOVER_NS, phase_ns
from substrate.core.generation import Sampling
from substrate.core.heap import heap_bytes
from tests.compiler.random_steps import PAGES, RandomSteps
from tests.support.adapters import load_adapter, make_adapter
from tests.support.programs import GREEDY, OUT_OF_RANGE, load_program, logits_of, random_tokens, scored_span

TOKENS = random_tokens(280)


@pytest.mark.parametrize("weights", ["int8", "int4", "bf16"])
async def test_logits_are_the_same_bits_for_any_chunks_pages_and_threads(tiny, device, weights):
    program = load_program(tiny, weights)
    expected = await logits_of(device, program, TOKENS)
    for chunk, threads in [(1, 1), (2, 2), (7, 3), (33, 7)]:
        with contextlib.closing(CpuDevice(threads)) as other:
            pages = np.random.default_rng(chunk).permutation(128).tolist()
            np.testing.assert_array_equal(await logits_of(other, program, TOKENS, chunk, pages), expected)


async def test_logits_are_the_same_bits_among_other_sequences(tiny, device):
    program = load_program(tiny)
    expected = await logits_of(device, program, TOKENS[:40])
    for start in range(0, 40, 5):
        spans = [Span(random_tokens(1 + i, seed=i), start, range(8 * i, 8 * i + 8)) for i in range(15)]
        spans.insert(start // 3, scored_span(TOKENS[start : start + 5], start, range(120, 128)))
        step = program.prepare(spans)
        await device.run(step)
        np.testing.assert_array_equal(step.output(), expected[start : start + 5])


@pytest.mark.parametrize("threads", [1, 2, 5])
async def test_a_step_paused_again_and_again_for_others_gives_the_same_bits(tiny, threads):
    program, random = load_program(tiny), np.random.default_rng(0)
    with contextlib.closing(CpuDevice(threads)) as device:
        expected = await logits_of(device, program, TOKENS[:256])
        paused_in = set()
        while len(paused_in) < 4:
            step = program.prepare([Span(TOKENS[:256], 0, range(64, 80), [SampleRequest(255, GREEDY)])])
            while True:
                running = asyncio.create_task(device.run(step))
                await asyncio.sleep(0)
                sum(range(random.integers(20_000)))
                device.pause()
                if await running:
                    break
                paused_in.add(step.run.phase)
                np.testing.assert_array_equal(await logits_of(device, program, TOKENS[:3]), expected[:3])
            np.testing.assert_array_equal(step.output(), expected[255:])


def test_the_scratch_of_many_steps_at_once_is_given_back(tiny):
    program = load_program(tiny)
    steps = [program.prepare([Span([1], 0, [page])]) for page in range(8)]
    spaces = [weakref.ref(step._space) for step in steps]
    while steps:
        steps.pop().free()
    assert sum(bool(space()) for space in spaces) == 2


async def test_a_repeated_step_gives_the_bits_of_single_steps_in_company_and_when_paused(tiny, tmp_path, device):
    steps = RandomSteps(device, load_program(tiny, pages=PAGES), 0, [load_adapter(make_adapter(tmp_path, tiny), tiny)])
    assert max([await steps.check_repeats() for _ in range(30)]) > 8


async def repeated(device, program, position=0, pages=1, **how):
    """The tokens of a run that would take 40 steps, if nothing ended it."""
    span = Span([65], position, range(position // 16 + pages), [SampleRequest(0, Sampling(), 0.5)])
    step = program.prepare_repeated([span], [TokenFeed([i * 0.37 % 1 for i in range(39)], **how)])
    assert await device.run(step)
    return [step.sampled(index)[0].token for index in range(step.steps)]


async def test_a_run_ends_at_the_end_of_its_pages_at_an_end_token_and_where_it_quotes(tiny, device):
    program = load_program(tiny)
    tokens = await repeated(device, program)
    assert len(tokens) == 16 and len(set(tokens[:6])) == 6
    assert len(await repeated(device, program, position=29)) == 3
    assert len(await repeated(device, program, position=29, pages=2)) == 19
    assert await repeated(device, program, ends={300, tokens[4]}) == tokens[:5]
    assert await repeated(device, program, history=[*tokens[3:6], 65], match=3) == tokens[:6]
    assert await repeated(device, program, history=[*tokens[3:6], 65], match=4) == tokens


async def test_a_run_ends_at_logits_that_are_not_finite(tiny, device):
    (program := load_program(tiny)).cache.bytes[:] = 0xFF  # the keys and values of earlier rows are NaN
    assert await repeated(device, program, position=3) == [-1]


async def test_a_watched_run_says_when_a_step_is_whole_and_no_other_does(tiny, device):
    program, spans, heard = load_program(tiny), [Span([65], 2000, range(128), [SampleRequest(0, GREEDY)])] * 40, []
    for is_watched in (False, *[True] * 200):
        step = program.prepare_repeated(spans, [TokenFeed([0] * 15, is_watched=is_watched)] * 40)
        step.on_progress = lambda step=step: heard.append((step.is_watched, step.steps))
        await device.run(step)
        if any(steps < 16 for _, steps in heard):
            break
    assert all(is_watched for is_watched, _ in heard) and any(steps < 16 for _, steps in heard)


async def test_a_run_that_is_stopped_ends_with_a_whole_step(tiny, device):
    step = load_program(tiny).prepare_repeated([Span([65], 0, [0], [SampleRequest(0, GREEDY)])], [TokenFeed([0] * 9)])
    step.stop()
    assert await device.run(step) and step.steps == 1


@pytest.mark.parametrize("spans", OUT_OF_RANGE)
def test_the_program_itself_refuses_any_index_out_of_range(tiny, spans):
    with pytest.raises(ValueError, match="out of range"):
        load_program(tiny).prepare(spans)


async def test_each_thread_stays_on_its_core(tiny):
    def threads():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    program, cores, before = load_program(tiny), sorted(os.sched_getaffinity(0))[:2], threads()
    with contextlib.closing(CpuDevice(len(cores), cores)) as device:
        await logits_of(device, program, TOKENS[:3])
        places = [os.sched_getaffinity(thread) for thread in threads() - before]
    assert all({core} in places for core in cores)


async def test_with_several_numa_nodes_a_loaded_program_reads_a_copy_of_its_own(tiny, device, monkeypatch):
    expected = await logits_of(device, load_program(tiny), TOKENS[:9])
    monkeypatch.setattr("substrate.backends.cpu.program.has_several_numa_nodes", lambda: True)
    program = load_program(tiny)
    for change, is_copy in [(program.load, True), (program.unload, False), (program.load, True)]:
        change()
        assert (program._weights.address != program._weights.bytes.ctypes.data) == is_copy
        np.testing.assert_array_equal(await logits_of(device, program, TOKENS[:9]), expected)


@given(st.lists(st.integers(1, 10**6), min_size=2, max_size=200), st.integers(1, 64))
def test_a_predicted_phase_lies_between_the_bounds_of_any_schedule_without_idling(tiles_ns, threads):
    even_ns = sum(tiles_ns) / threads
    assert max(even_ns, *tiles_ns) <= phase_ns(tiles_ns, threads) - HANDOVER_NS <= even_ns + max(tiles_ns)


def test_the_heaps_bytes_count_large_blocks_and_small_objects_while_they_live():
    before = heap_bytes()
    block, objects = bytearray(2**25), [object() for _ in range(2**17)]
    assert heap_bytes() - before > len(block) + 32 * len(objects)
    del block, objects
    assert heap_bytes() - before < 2**22
