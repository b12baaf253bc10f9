"""Attention's splits, which a step of few rows computes in a phase of their own."""

import contextlib

import numpy as np
import pytest

from substrate.backends.contract import Span
from substrate.backends.cpu.device import CpuDevice
from tests.support.architectures import WINDOW, save_model
from tests.support.checkpoints import make_checkpoint
from tests.support.programs import (
    load_program,
    logits_of,
    output_of,
    random_tokens,
    reference_logits,
    relative_error,
    scored_span,
)

TOKENS = random_tokens(4400)  # more blocks than there are splits


@pytest.mark.parametrize("window", [pytest.param(0, marks=pytest.mark.full), 300])
async def test_a_long_context_gives_the_same_bits_in_any_step_on_any_threads(tmp_path, device, window):
    if window:
        how = WINDOW | {"sliding_window": window, "max_window_layers": 1, "max_position_embeddings": 8192}
        folder = save_model(tmp_path, "qwen2", **how)
    else:
        folder = make_checkpoint(tmp_path, max_position_embeddings=8192, num_attention_heads=8)
    program = load_program(folder, pages=900)
    program.cache.bytes[:] = 0xFF  # no row may see what a page held before: these are NaN
    expected, pages = await logits_of(device, program, TOKENS), range(850)
    assert relative_error(expected[-64:], reference_logits(folder, TOKENS)[-64:]) < 0.05
    for threads in (1, 2, 7, 64):
        with contextlib.closing(CpuDevice(threads)) as other:
            for start, rows in [(255, 1), (256, 1), (381, 7), (2000, 8), (4093, 6), (4391, 9), (4399, 1)]:
                span, own = scored_span(TOKENS[start : start + rows], start, pages), expected[start : start + rows]
                np.testing.assert_array_equal(await output_of(other, program, [span]), own)
                np.testing.assert_array_equal(
                    await output_of(other, program, [Span([1], 0, [897, 898, 899]), span]), own
                )
            short = [scored_span(TOKENS[5:6], 5, pages), Span(TOKENS[3000:3001], 3000, pages)]
            np.testing.assert_array_equal(await output_of(other, program, short), expected[5:6])
