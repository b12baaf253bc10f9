"""A compiled program, loaded: its library, its mapped weights, its cache, and the steps that it prepares."""

import contextlib
import ctypes
import mmap
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import Draw, Pick, Span
from substrate.backends.cpu import abi
from substrate.compiler.formats import MAX_ALTERNATIVES, MAX_DRAWS, MAX_ROWS, PAGE_ROWS
from substrate.compiler.pipeline import Compiled
from substrate.compiler.plan import row_bytes
from substrate.core.errors import SetupError


class _Memory:
    """Zeroed and aligned to a cache line. Only the pages that get used become resident."""

    def __init__(self, size: int) -> None:
        whole = np.zeros(size + 63, np.uint8)
        self.bytes = whole[-whole.ctypes.data % 64 :][:size]
        self.address: int = self.bytes.ctypes.data


class CpuProgram:
    max_rows, max_draws, page_rows = MAX_ROWS, MAX_DRAWS, PAGE_ROWS

    def __init__(self, compiled: Compiled, cache_pages: int) -> None:
        self.plan = compiled.plan
        self.vocabulary = self.plan.logits.width
        self.cache_pages = cache_pages
        self._library = open_library(compiled.library)
        self._library.program_check.restype = ctypes.c_char_p
        self._entries = [
            ctypes.cast(function, ctypes.c_void_p).value
            for function in (self._library.program_count_tiles, self._library.program_run_tile)
        ]
        self._weights = map_weights(compiled.weights)
        self._weights_address = self._weights.ctypes.data
        self._cache = _Memory(cache_pages * self.plan.page_bytes)
        self._spare_scratch: list[_Memory] = []

    def prepare(self, spans: Sequence[Span]) -> "CpuStep":
        rows, pages = array("i"), array("i")
        draws: list[Draw] = []
        packed_draws: list[bytes] = []
        nudges: list[bytes] = []
        for span in spans:
            first_row, table = len(rows) // 3, len(pages)
            for position, token in enumerate(span.tokens, span.position):
                rows.extend((token, position, table))
            pages.extend(span.pages)
            draws += span.draws
            for draw in span.draws:
                packed_draws.append(_pack_draw(draw, first_row, len(nudges)))
                nudges += [abi.NUDGE.pack(*nudge) for nudge in draw.nudges]

        scratch = self._spare_scratch.pop() if self._spare_scratch else _Memory(self.plan.scratch_bytes)
        picks = ctypes.create_string_buffer(len(draws) * abi.PICK.size)
        step = abi.Step(
            *(self._weights_address, scratch.address, self._cache.address),
            *(rows.tobytes(), pages.tobytes(), b"".join(packed_draws), b"".join(nudges), ctypes.addressof(picks)),
            *(len(rows) // 3, len(pages), len(draws), len(nudges), self.cache_pages),
        )
        if fault := self._library.program_check(ctypes.byref(step)):
            raise ValueError(f"{fault.decode()} is out of range")
        run = abi.Run(*self._entries, ctypes.addressof(step), len(self.plan.phases), -1)
        return CpuStep(self, run, step, scratch, draws, picks)


class CpuStep:
    """Keeps alive all that the native threads may touch."""

    def __init__(
        self,
        program: CpuProgram,
        run: abi.Run,
        step: abi.Step,
        scratch: _Memory,
        draws: list[Draw],
        picks: ctypes.Array[ctypes.c_char],
    ) -> None:
        self.run = run
        self._program, self._step, self._scratch, self._draws, self._picks = program, step, scratch, draws, picks

    @property
    def ended(self) -> bool:
        return bool(self.run.phase == self.run.phases)

    @property
    def busy_ms(self) -> float:
        return float(self.run.busy_ns / 1e6)

    def picks(self) -> list[Pick]:
        picks = []
        for draw, (token, logprob, *top) in zip(self._draws, abi.PICK.iter_unpack(self._picks), strict=True):
            count = min(draw.alternatives or 0, self._program.vocabulary)
            alternatives = list(zip(top[:count], top[MAX_ALTERNATIVES:], strict=False)) if count else ()
            picks.append(Pick(token if token >= 0 else None, logprob, alternatives))
        return picks

    def logits(self) -> NDArray[np.float32]:
        """[draws, vocabulary], for checking a program against its reference."""
        plan = self._program.plan
        rows = self._scratch.bytes[plan.scratch[plan.logits] :][: len(self._draws) * row_bytes(plan.logits)]
        return rows.view(np.float32).reshape(-1, row_bytes(plan.logits) // 4)[:, : plan.logits.width].copy()

    def free(self) -> None:
        self._program._spare_scratch.append(self._scratch)


def _pack_draw(draw: Draw, first_row: int, first_nudge: int) -> bytes:
    sampling = draw.sampling
    return abi.DRAW.pack(
        first_row + draw.row,
        -1 if draw.given is None else draw.given,
        -1 if draw.alternatives is None else draw.alternatives,
        *(first_nudge, len(draw.nudges), sampling.top_k),
        *(sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty, draw.uniform),
    )


def open_library(path: Path) -> ctypes.CDLL:
    """Its functions all return at once, so they keep the GIL: taking it back could cost milliseconds."""
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise SetupError(f"cannot load a compiled program: {error}") from error


def map_weights(path: Path) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
