"""`CC` may name gcc, whose intrinsics are not always functions. This builds what the processor cannot run, too."""

import os
import shlex

import pytest

from substrate.compiler.build import INSTRUCTION_SETS
from substrate.registry.blueprints.sources import Source
from tests.support.programs import compiled_program

OF_THIS_MACHINE = [name for name, each in INSTRUCTION_SETS.items() if each.machine == os.uname().machine]


@pytest.mark.parametrize("instruction_set", OF_THIS_MACHINE)
@pytest.mark.parametrize("weights", ["int8", "bf16"])
def test_gcc_builds_a_program(tiny, monkeypatch, weights, instruction_set):
    monkeypatch.setenv("CC", shlex.join(["sh", "-c", 'exec gcc "$@" -O0 -DINLINE=static', "gcc"]))
    library = compiled_program(Source(str(tiny), weights).read(), instruction_set).library
    assert b"GCC: " in library.read_bytes()
