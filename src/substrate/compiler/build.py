"""Builds C into a shared library for this processor, with the `ziglang` wheel or with `CC`."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.store.cache import cached

KERNELS = Path(__file__).with_name("kernels")


class InstructionSet(NamedTuple):
    machine: str | None  # as uname names it
    features: tuple[str, ...]  # as /proc/cpuinfo names them
    flags: tuple[str, ...]
    narrow_sums: bool = False  # see quantize.py


def _x86(*features: str) -> InstructionSet:
    flags = (feature.replace("512_", "512").replace("_", "-") for feature in features)
    return InstructionSet("x86_64", features, tuple(f"-m{flag}" for flag in flags))


_AVX512 = "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni", "fma"
# Best first. Each has its header in kernels/.
INSTRUCTION_SETS = {
    "amx": _x86(*_AVX512, "amx_tile", "amx_int8", "amx_bf16"),
    "avx512": _x86(*_AVX512),
    "avx2": _x86("avx2", "fma")._replace(narrow_sums=True),
    "neon": InstructionSet("aarch64", ("asimddp",), ("-mcpu=generic+dotprod",)),
    "portable": InstructionSet(None, (), ()),
}

# No contraction and no fast-math: the order of every sum is the one written, so results repeat bit for bit.
FLAGS = ["-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]


def usable_instruction_sets() -> list[str]:
    features = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, each in INSTRUCTION_SETS.items() if features.issuperset(each.features)]


def best_instruction_set() -> str:
    return usable_instruction_sets()[0]


def build_library(source: str, instruction_set: str = "portable", progress: Progress = silent) -> Path:
    target, machine = INSTRUCTION_SETS[instruction_set], os.uname().machine
    if target.machine not in (None, machine):
        raise SetupError(f"{instruction_set} is for {target.machine}, and this machine is {machine}; compile it on one")
    compiler, identity = _compiler()
    flags = [*FLAGS, *target.flags, *shlex.split(os.environ.get("CC_FLAGS", ""))]

    def run_compiler(code: str, folder: str) -> None:
        Path(folder, "program.c").write_text(code)
        command = [*compiler, *flags, f"-I{KERNELS}", "program.c", "-shared", "-o", "program.so", "-lm", "-lpthread"]
        zig_caches = {"ZIG_GLOBAL_CACHE_DIR": f"{folder}/zig", "ZIG_LOCAL_CACHE_DIR": folder}
        result = subprocess.run(command, cwd=folder, env=os.environ | zig_caches, capture_output=True, text=True)
        if result.returncode:
            reason = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip())
            raise SetupError(f"the C compiler failed with status {result.returncode}: {reason}")

    def build_runtime(archive: Path) -> None:
        """zig takes seconds to build what it links into every library. Its own cache would keep that unchecked."""
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive, "w") as kept:
            run_compiler("", folder)
            for path in Path(folder).glob("zig/[bho]/**/*"):  # `z` is large, and needed only for this build
                kept.write(path, path.relative_to(folder))

    def build(library: Path) -> None:
        progress("compiling", 0)
        # Built aside: a compiler that outlives a killed server must not write into the next one's entry.
        with tempfile.TemporaryDirectory() as folder:
            if identity.startswith("zig "):
                shutil.unpack_archive(cached("runtimes", [*flags, identity, machine], build_runtime), folder, "zip")
            run_compiler(source, folder)
            shutil.copyfile(Path(folder, "program.so"), library)
        progress("compiling", 1)

    headers = [header.read_text() for header in sorted(KERNELS.glob("*.h"))]
    return cached("programs", [source, *headers, *flags, identity, machine], build)


def _compiler() -> tuple[list[str], str]:
    """The command, and what tells it from other compilers and versions."""
    if command := shlex.split(os.environ.get("CC", "")):
        if not (program := shutil.which(command[0])):
            raise SetupError(f"CC names {command[0]}, which is not a program; unset CC to use the bundled compiler")
        return [str(Path(program).absolute()), *command[1:]], f"{command} {Path(program).stat().st_mtime_ns}"
    if not find_spec("ziglang"):
        advice = "install the ziglang package, set CC, or serve a bundle from `substrate compile --out`"
        raise SetupError(f"there is no C compiler; {advice}")
    # Left alone, zig would use every feature of this processor, and the cache could not be shared with another.
    return [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-s"], f"zig {version('ziglang')}"
