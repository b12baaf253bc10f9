"""The GPU itself. A process has one: the first that CUDA_VISIBLE_DEVICES leaves it.

Steps run on the default stream, from the event loop. A load runs in a thread, on a stream of its own.
"""

import contextlib
import functools
import gc
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton

from substrate.compiler.cuda.build import compile_entry, use_our_cache
from substrate.compiler.cuda.launches import EntryPoint
from substrate.core.errors import SetupError

Action = Callable[[], None]

_LEAST_CAPABILITY = 80  # for bfloat16


class Gpu:
    where = torch.device("cuda", 0)

    def __init__(self) -> None:
        if not torch.version.cuda:
            raise SetupError(f"PyTorch {torch.__version__} was built without CUDA; install a build with it")
        if not torch.cuda.is_available():
            needed = f"PyTorch needs a driver for CUDA {torch.version.cuda}"
            raise SetupError(f"no NVIDIA GPU answers; {needed}, and `nvidia-smi` shows whether there is one")
        self._capturing = threading.Lock()  # freeing memory waits for the whole GPU, which would spoil a capture
        major, minor = torch.cuda.get_device_capability()
        self.name, self.capability = torch.cuda.get_device_name(), 10 * major + minor
        if self.capability < _LEAST_CAPABILITY:
            raise SetupError(f"{self.name} has compute capability {major}.{minor}, and 8.0 is the least that will do")
        self._kernels: dict[str, Any] = {}  # Triton never unloads one, so a model that comes back must not load another
        try:
            use_our_cache()
            triton.runtime.driver.active.get_current_device()
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            raise SetupError(f"Triton needs gcc and Python's headers to build its launcher: {error}") from error

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        with torch.cuda.stream(stream := torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            try:
                yield
            finally:
                stream.synchronize()

    def trim(self) -> None:
        """PyTorch keeps freed memory for the stream that had it, until it is asked."""
        with self._capturing:
            torch.cuda.empty_cache()

    def compile(self, function: Any, entry: EntryPoint) -> Any:
        """`result[grid](*arguments, None)` launches it; the last stands for its one constant."""
        kernel = compile_entry(function, entry, self.capability)
        return self._kernels.setdefault(kernel.hash, kernel)

    def capture(self, launches: Sequence[Action]) -> Action:
        """While `loading`. It is also run once, since a graph's first replay has to take it to the GPU."""
        graph = torch.cuda.CUDAGraph()
        with self._capturing, contextlib.ExitStack() as afterwards:
            if gc.isenabled():  # it could free an old graph or pinned memory in this thread, which spoils a capture
                gc.disable()
                afterwards.callback(gc.enable)
            graph.capture_begin(capture_error_mode="thread_local")  # so that steps go on meanwhile
            afterwards.callback(graph.capture_end)
            for launch in launches:
                launch()
        graph.replay()
        return graph.replay

    def pinned(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def stopwatch(self) -> Callable[[], Callable[[], float]]:
        """Starts once the GPU has done all that it has been sent. Calling it marks a lap in the same way, and returns
        what waits for that, without the GIL, and gives the milliseconds since the start on the GPU's own clock."""
        start, lap = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()

        def wait() -> float:
            lap.synchronize()
            return float(start.elapsed_time(lap))

        def mark() -> Callable[[], float]:
            lap.record()
            return wait

        return mark


@functools.cache
def the_gpu() -> Gpu:
    return Gpu()
