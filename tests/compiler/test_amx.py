"""The kernels for AMX, on a processor that has only AVX-512. One with AMX runs them in all the other tests."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from substrate.backends.cpu.program import CpuProgram
from substrate.compiler.build import build_library, usable_instruction_sets
from substrate.compiler.emit import emit
from substrate.registry.blueprints.sources import Source
from tests.support.checkpoints import make_checkpoint
from tests.support.programs import compiled_program, logits_of, random_tokens, relative_error

if "avx512" in usable_instruction_sets():

    @pytest.mark.parametrize(
        "weights", ["int5", *(pytest.param(x, marks=pytest.mark.full) for x in ("bf16", "int4"))]
    )  # each has 8-bit products too
    async def test_the_matrix_unit_gives_the_results_of_the_vector_units(tmp_path, device, weights):
        every_group = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_hidden_layers": 1}
        compiled = compiled_program(Source(str(make_checkpoint(tmp_path, **every_group)), weights).read(), "avx512")
        header = Path(__file__).with_name("emulated_amx.h").read_text()
        library = build_library(emit(compiled.plan, "amx").replace('#include "amx.h"', header), "avx512")
        vectors, unit = (CpuProgram(x.executable, 16) for x in (compiled, replace(compiled, library=library)))
        expected = await logits_of(device, vectors, tokens := random_tokens(150))
        whole, *cut = [await logits_of(device, unit, tokens, chunk) for chunk in (64, 53, 17, 3)]
        assert all(np.array_equal(each, whole) for each in cut)
        assert np.array_equal(whole, expected) if weights != "bf16" else 0 < relative_error(whole, expected) < 1e-3
