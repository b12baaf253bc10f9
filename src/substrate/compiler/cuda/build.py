"""Compiles a script for one kind of GPU. That takes Triton, and no GPU."""

import inspect
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from substrate.compiler.build import KERNELS
from substrate.compiler.cuda.launches import EntryPoint, Script
from substrate.compiler.cuda.tiles import shared_bytes
from substrate.core.errors import SetupError
from substrate.core.folders import cache_folder
from substrate.core.machine import usable_threads
from substrate.core.progress import Progress, silent
from substrate.store.cache import cached

_KERNELS = Path(__file__).with_name("kernels")
_parse, _parsing = triton.runtime.jit.JITCallable.parse, threading.Lock()


def _parse_alone(function: Any) -> Any:
    """Before Python 3.11.8, `ast.parse` may fail when two threads are in it, and Debian 12 has 3.11.2."""
    with _parsing:
        return _parse(function)


triton.runtime.jit.JITCallable.parse = _parse_alone


def use_our_cache() -> None:
    triton.knobs.cache.dir = str(cache_folder() / "triton")
    triton.knobs.compilation.disable_line_info = True  # only a debugger or a profiler would read it


def functions_of(script: Script) -> dict[str, Any]:
    """Triton reads a function's source from a file.

    The key under which it caches a kernel depends on which other functions it has hashed before. So all are hashed
    here, in one order, or the engine would not find what the build has compiled."""
    source = script.source
    functions = runpy.run_path(str(cached("triton-sources", [source], lambda path: path.write_text(source))))
    modules = [vars(each) for each in functions.values() if inspect.ismodule(each)]
    for names in (*modules, functions):
        for function in names.values():
            if isinstance(function, triton.JITFunction):
                hash(function)
    return functions


def build_script(script: Script, capability: int, progress: Progress = silent) -> None:
    """Fills Triton's cache, so that `compile_entry` is quick. Our own entry is a mark with Triton's checksums."""
    folders: set[Path] = set()

    def build(mark: Path) -> None:
        functions, entries = functions_of(script), script.entries
        progress("compiling", 0)
        with ThreadPoolExecutor(usable_threads()) as pool:  # Triton's passes and ptxas let go of the GIL
            kernels = pool.map(lambda entry: compile_entry(functions[entry.name], entry, capability), entries)
            for done, kernel in enumerate(kernels, 1):
                folders.update(cache_folder() / "triton" / Path(x).parent.name for x in kernel.metadata_group.values())
                progress("compiling", done / len(entries))
        mark.touch()

    def written(_: Path) -> list[Path]:
        return [path for folder in folders for path in folder.iterdir() if path.is_file()]

    cached("triton-marks", ingredients_of(script, capability), build, written)


def ingredients_of(script: Script, capability: int) -> list[str]:
    """All that its compiled kernels depend on."""
    kernels = [path.read_text() for path in (*sorted(_KERNELS.glob("*.py")), KERNELS / "step.h")]
    return [script.source, repr(script.entries), *kernels, f"{triton.__version__} {capability}"]


def compile_entry(function: Any, entry: EntryPoint, capability: int) -> Any:
    """With as many of its stages as shared memory holds."""
    use_our_cache()
    signature = dict(zip(function.arg_names, (*entry.types, "constexpr"), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in entry.aligned}
    source = ASTSource(function, signature, {"SM": capability}, aligned)
    target, room = GPUTarget("cuda", capability, 32), shared_bytes(capability)
    # Unless it is told of all the registers that there are, ptxas may spill a few so that more programs fit.
    options = {"num_warps": entry.warps, "maxnreg": min(2048 // entry.warps, 255), "launch_pdl": capability >= 90}
    try:
        for stages in range(max(min(entry.stages, room // entry.stage_bytes), 1), 0, -1):
            kernel = triton.compile(source, target, options | {"num_stages": stages})
            if kernel.metadata.shared <= room:
                return kernel
    except (triton.TritonError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise SetupError(f"Triton {triton.__version__} cannot compile for sm_{capability}: {reason}") from error
    raise SetupError(f"this model's heads need more shared memory than the {room // 1024} KiB of sm_{capability}")
