"""The kernels for Arm, and the pool, built for that processor and run by qemu."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from substrate.backends.cpu.libraries import POOL_SOURCE
from substrate.compiler.build import FLAGS, INSTRUCTION_SETS, KERNELS, build_library
from substrate.compiler.emit import emit
from substrate.compiler.plan import row_bytes
from substrate.core.errors import SetupError
from substrate.registry.blueprints.sources import Source
from tests.support.programs import compiled_program, load_program, logits_of, random_tokens, relative_error

COMPILER = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-musl", "-mcpu=baseline"]


def emulated_logits(folder, source, weights, tokens):
    compiled = compiled_program(Source(str(source), weights).read(), "portable")  # whose weights are Arm's too
    plan = compiled.plan
    sizes = {"WEIGHTS_BYTES": plan.weights_bytes, "SCRATCH_BYTES": plan.scratch_bytes, "PAGE_BYTES": plan.page_bytes}
    sizes |= {"LOGITS": plan.scratch[plan.output], "ROW_BYTES": row_bytes(plan.output), "PAGES": 16, "AT_ONCE": 27}
    parts = (
        POOL_SOURCE.read_text(),
        "#undef EXPORT",
        emit(plan, "neon"),
        Path(__file__).with_name("emulated_run.c").read_text(),
    )
    (folder / "run.c").write_text("\n".join(parts))
    flags = [*FLAGS, *INSTRUCTION_SETS["neon"].flags, f"-I{KERNELS}", *(f"-D{k}={v}" for k, v in sizes.items())]
    subprocess.run([*COMPILER, "-s", *flags, "run.c", "-o", "run"], cwd=folder, check=True)
    command = ["qemu-aarch64", "-cpu", "neoverse-n1", folder / "run", compiled.weights]
    written = subprocess.check_output(command, input=np.array(tokens, np.int32).tobytes())
    return np.frombuffer(written, np.float32).reshape(len(tokens), -1)[:, : plan.output.width]


def test_a_program_compiles_for_arm(tmp_path, tiny):
    (tmp_path / "run.c").write_text(emit(Source(str(tiny), "int4").read().plans[0], "neon"))
    flags = [*FLAGS, *INSTRUCTION_SETS["neon"].flags, f"-I{KERNELS}", "-O1", "-g0", "-S"]
    subprocess.run([*COMPILER, *flags, "run.c", "-o", "run.s"], cwd=tmp_path, check=True)
    assert b"sdot" in (tmp_path / "run.s").read_bytes()


@pytest.mark.full  # zig first builds a C library
@pytest.mark.parametrize("weights", ["int4", "int5", "bf16"])  # an int4 program has 8-bit products too
async def test_arm_gives_the_logits_of_this_processor(tmp_path, tiny, device, weights):
    tokens = random_tokens(150)
    here = await logits_of(device, load_program(tiny, weights, "portable"), tokens)
    # The two differ in the order of a few sums, which now and then moves an activation's rounding by one step.
    assert relative_error(emulated_logits(tmp_path, tiny, weights, tokens), here) < (
        0.02 if weights != "bf16" else 1e-3
    )


def test_another_machines_instructions_are_refused_by_name():
    other = "avx2" if os.uname().machine == "aarch64" else "neon"
    with pytest.raises(SetupError, match=f"{other} is for .*, and this machine is"):
        build_library("", other)
