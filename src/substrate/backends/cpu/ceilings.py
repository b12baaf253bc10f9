"""Measures how fast this machine's threads can read and multiply, which is what a program's speed is held against."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from substrate.compiler.build import build_library

Product = Literal["integers", "shorts", "floats"]  # of 8 bits, of 16, and float32
_STREAMS = 1, 2, 4, 8  # as in ceilings.c
_READ_BYTES = 2**29  # in one measurement, at least
_SMALLEST_PART = 2**16
_REPEATS = 40_000  # of about a microsecond's arithmetic


class Ceilings:
    def __init__(self, instruction_set: str, threads: int) -> None:
        source = f'#include "{instruction_set}.h"\n{Path(__file__).with_suffix(".c").read_text()}'
        self.library, self._threads = ctypes.CDLL(str(build_library(source, instruction_set))), threads
        self.library.read_all.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int

    def bytes_per_s(self, memory: NDArray[np.uint8]) -> float:
        """Over and over, so a cache helps as it would help a program; and in the pattern that suits the machine."""
        if len(memory) < (least := self._threads * _SMALLEST_PART):
            memory = np.ones(least, np.uint8)
        parts, passes = np.array_split(memory, self._threads), -(-_READ_BYTES // len(memory))

        def in_streams(streams: int) -> float:
            def read(thread: int) -> int:
                for _ in range(passes):
                    self.library.read_all(parts[thread].ctypes.data, len(parts[thread]), streams)
                return passes * len(parts[thread])

            return self._rate(read)

        return max(map(in_streams, _STREAMS))

    def products_per_s(self, kind: Product) -> float:
        """The processor's peak, which no kernel reaches."""
        multiply = self.library[f"multiply_{kind}"]
        multiply.restype = ctypes.c_int64
        return self._rate(lambda _: multiply(_REPEATS))

    def _rate(self, work: Callable[[int], int]) -> float:
        with ThreadPoolExecutor(self._threads) as threads:
            started = time.perf_counter()
            return sum(threads.map(work, range(self._threads))) / (time.perf_counter() - started)
