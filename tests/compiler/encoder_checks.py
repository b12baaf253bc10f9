"""Each architecture's compiled programs against its graphs. They run plainly, and under the sanitizers."""

import asyncio
import sys
from dataclasses import replace

import numpy as np
import pytest

from substrate.backends.contract import SampleRequest, Span
from substrate.backends.cpu import memory
from substrate.backends.cpu.device import CpuDevice
from substrate.graph.evaluate import Given
from tests.support.programs import (
    GREEDY,
    load_program,
    output_of,
    random_tokens,
    reference,
    relative_error,
    scored_span,
)

TOLERANCE = {"bf16": 0.015, "int8": 0.05, "int4": 0.4}


async def check_bert(device, folder, weights, instruction_set):
    program = load_program(folder, weights, instruction_set)
    spans = [Span(random_tokens(n, n), second_segment=n // 2) for n in (1, 100, 17, 16, 3, 64, 33)]
    together = await output_of(device, program, spans)
    expected = np.vstack([reference(folder, Given(span.tokens, None, span.second_segment)) for span in spans])
    assert relative_error(together, expected) < TOLERANCE[weights]
    on_a_gpu = instruction_set == "cuda"  # whose sums have an order for each size of tile
    tolerance, many = (0.02 * np.abs(expected).max(), 70) if on_a_gpu else (0, 512)
    for span, row in zip(spans, together, strict=True):
        np.testing.assert_allclose(await output_of(device, program, [span]), [row], 0, tolerance)
    np.testing.assert_allclose(await output_of(device, program, spans[:1] * many), together[[0] * many], 0, tolerance)


async def check_whisper(device, folder, weights, instruction_set):
    decoder, encoder = (load_program(folder, weights, instruction_set, 8, index) for index in (0, 1))
    tokens, spans, expected = random_tokens(30), [], []
    for seed in (0, 1):
        frames = np.random.default_rng(seed).standard_normal((encoder.limits.context, 13), np.float32)
        window = Span([0] * len(frames), features=frames, cross_kv=encoder.new_cross_kv())
        await output_of(device, encoder, [window])
        spans.append(replace(scored_span(tokens, 0, [seed, seed + 2]), cross_kv=window.cross_kv))
        reference(folder, heard := Given(window.tokens, frames), index=1)
        expected.append(reference(folder, Given(tokens, memories=heard.memories)))
    assert relative_error(await output_of(device, decoder, spans), np.vstack(expected)) < TOLERANCE[weights]

    last = decoder.width - 1
    draws = [
        SampleRequest(0, GREEDY, banned=[range(last)], bloc=1),
        SampleRequest(0, GREEDY, banned=[range(1, last + 1)], bloc=last),
    ]
    assert await device.run(step := decoder.prepare([replace(spans[0], requests=draws)]))
    assert [pick.token for pick in step.sampled()] == [last, 0]


async def check_idefics(device, folder, weights, instruction_set):
    decoder, encoder = (load_program(folder, weights, instruction_set, 8, index) for index in (0, 1))
    random = np.random.default_rng(0)
    tiles = [
        Span(random.permutation(36).tolist(), features=random.integers(256, size=(36, 75), dtype="B")) for _ in "ab"
    ]
    rows = await output_of(device, encoder, tiles)
    expected = np.vstack([reference(folder, Given(tile.tokens, tile.features), index=1) for tile in tiles])
    assert relative_error(rows, expected) < TOLERANCE[weights]

    tokens, features = [1, 2, 3, *[259] * 18, 4], np.pad(rows, [(3, 1), (0, 0)])
    spans = [replace(scored_span(tokens, 0, [0, 1]), features=features), scored_span(tokens, 0, [2, 3])]
    expected = np.vstack([reference(folder, Given(tokens, features)), reference(folder, Given(tokens))])
    assert relative_error(await output_of(device, decoder, spans), expected) < TOLERANCE[weights]


async def check_policy(device, folder, weights, instruction_set, mark=259):
    """With the shortest prefix and the longest, whose actions reach the end of the memory."""
    expert, prefix = (load_program(folder, weights, instruction_set, 0, index) for index in (0, 2))
    random, spans, expected = np.random.default_rng(0), [], []
    chunk, width = expert.limits.context, prefix.limits.features[1]
    for length in (2, prefix.limits.context):
        tokens = [*(token % prefix.limits.tokens for token in random_tokens(length - 1)), mark]
        rows = random.standard_normal((length, width), np.float32)
        memory, noisy = prefix.new_cross_kv(), random.standard_normal((chunk, expert.limits.features[1]), np.float32)
        await output_of(device, prefix, [Span(tokens, features=rows, cross_kv=memory, second_segment=length - 1)])
        spans.append(Span([0] * chunk, features=noisy, cross_kv=memory, cross_filled=length))
        reference(folder, seen := Given(tokens, rows, length - 1), index=2)
        expected.append(reference(folder, Given([0] * chunk, noisy, memories=seen.memories)))
    assert relative_error(await output_of(device, expert, spans), np.vstack(expected)) < TOLERANCE[weights]
    for cross_filled in (0, prefix.limits.context + 1):
        with pytest.raises(ValueError, match="length of cross-attention"):
            expert.prepare([replace(spans[0], cross_filled=cross_filled)])


CHECKS = {"policy": check_policy, "bert": check_bert, "whisper": check_whisper, "idefics": check_idefics}

if __name__ == "__main__":
    memory.map_file = lambda path: np.fromfile(path, np.uint8)  # on the heap, where the sanitizer guards its ends
    asyncio.run(CHECKS[sys.argv[1]](CpuDevice(3), *sys.argv[2:]))
