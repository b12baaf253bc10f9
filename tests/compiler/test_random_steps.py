"""Random steps of programs that are built as for serving. test_sanitizers.py has those of random models."""

import pytest

from substrate.compiler.build import best_instruction_set
from tests.compiler.random_run import run_random_steps


@pytest.mark.parametrize("rounds", [2, pytest.param(25, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["tiny", "bert", "whisper", "idefics", "policy"])
async def test_a_span_gives_the_same_bits_in_any_step_and_its_draws_keep_their_rules(request, name, rounds):
    await run_random_steps(request.getfixturevalue(name), "int8", best_instruction_set(), rounds, seed=rounds)
