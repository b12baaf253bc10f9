"""A compiled program, loaded: its library, its mapped weights, its cache, and the steps that it prepares."""

import ctypes
import dataclasses
import math
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import PICK, SampledToken, SampleRequest, Span, read_picks
from substrate.backends.cpu import abi
from substrate.backends.cpu.adapter import CpuAdapter
from substrate.backends.cpu.libraries import build_pool, open_library
from substrate.backends.cpu.memory import MappedFile, Memory, give_back
from substrate.compiler.formats import PAGE_ROWS
from substrate.compiler.pipeline import Compiled
from substrate.compiler.plan import row_bytes


@dataclasses.dataclass(frozen=True)
class _Workspace:
    """What a step has to itself. An encoder's keys and values last for one step, so its cache is part of this."""

    scratch: Memory
    cache: Memory


class CpuProgram:
    page_rows = PAGE_ROWS

    def __init__(self, compiled: Compiled, cache_pages: int = 0, pool: Path | None = None) -> None:
        self.plan, self.pool, self._site_layout = compiled.plan, pool or build_pool(), compiled.plan.site_layout
        self.limits = limits = self.plan.limits
        self.width, self.cache_pages = self.plan.width, limits.cache_pages(cache_pages)
        self._library = open_library(compiled.library)
        self._library.program_check.restype = ctypes.c_char_p
        self._entries = [
            ctypes.cast(function, ctypes.c_void_p).value
            for function in (self._library.program_count_tiles, self._library.program_run_tile)
        ]
        self._weights = MappedFile(compiled.weights)
        self.cache = self._new_cache() if limits.decodes else None
        self._spare: list[_Workspace] = []

    def load(self) -> None:
        self._weights.load()

    def unload(self) -> None:
        """A step that is being dropped keeps the old cache, and returns its workspace to the old list."""
        self._weights.unload()
        self.cache, self._spare = self.cache and self._new_cache(), []

    def discard(self, page: int) -> None:
        assert self.cache
        give_back(self.cache.address + page * self.plan.page_bytes, self.plan.page_bytes)

    def new_memory(self) -> object:
        return Memory(self.limits.memory_bytes)

    def prepare(self, spans: Sequence[Span]) -> "CpuStep":
        tokens, row_spans, pages = array("i"), array("i"), array("i")
        packed_spans: list[bytes] = []
        draws: list[bytes] = []
        nudges: list[bytes] = []
        for index, span in enumerate(spans):
            first_row, rows, table = len(tokens), len(span.tokens), len(pages)
            inputs = self._features_address(span), self._memory_address(span), self._adapter_address(span)
            places = first_row, rows, span.position, table, span.second_segment, span.recalled
            packed_spans.append(abi.SPAN.pack(*inputs, *places, span.is_long))
            tokens.extend(span.tokens)
            row_spans += array("i", [index]) * rows
            pages.extend(span.pages if self.limits.decodes else range(table, table - (-rows // PAGE_ROWS)))
            draws += [_pack_draw(draw, first_row, self.width, nudges) for draw in span.draws]

        space = self._spare.pop() if self._spare else self._new_workspace()
        picks = ctypes.create_string_buffer(len(draws) * PICK.size)
        step = abi.Step(
            *(self._weights.address, space.scratch.address, space.cache.address),
            *(b"".join(packed_spans), tokens.tobytes(), row_spans.tobytes(), pages.tobytes()),
            *(b"".join(draws), b"".join(nudges), ctypes.addressof(picks)),
            *(len(spans), len(tokens), len(pages), len(draws), len(nudges), self.cache_pages),
            any(span.adapter for span in spans),
        )
        if fault := self._library.program_check(ctypes.byref(step)):
            raise ValueError(f"{fault.decode()} is out of range")
        run = abi.Run(*self._entries, ctypes.addressof(step), len(self.plan.phases), -1)
        return CpuStep(self, run, step, space, spans, picks)

    def _new_cache(self) -> Memory:
        return Memory(self.cache_pages * self.plan.page_bytes)

    def _new_workspace(self) -> _Workspace:
        return _Workspace(Memory(self.plan.scratch_bytes), self.cache or self._new_cache())

    def _features_address(self, span: Span) -> int:
        if (rows := span.features) is None:
            return 0
        if not self.limits.takes(rows, len(span.tokens)):
            raise ValueError("the shape of a span's features is out of range")
        return int(rows.ctypes.data)

    def _memory_address(self, span: Span) -> int:
        memory = span.memory
        return memory.address if isinstance(memory, Memory) and len(memory.bytes) == self.limits.memory_bytes else 0

    def _adapter_address(self, span: Span) -> int:
        if not (adapter := span.adapter):
            return 0
        if not isinstance(adapter, CpuAdapter) or self._site_layout not in adapter.files:
            raise ValueError("a span's adapter is for another program")
        return adapter.files[self._site_layout].address


class CpuStep:
    """Keeps alive all that the native threads may touch."""

    def __init__(
        self,
        program: CpuProgram,
        run: abi.Run,
        step: abi.Step,
        space: _Workspace,
        spans: Sequence[Span],
        picks: ctypes.Array[ctypes.c_char],
    ) -> None:
        self.run, self.pool, self._spare = run, program.pool, program._spare
        self._program, self._step, self._space, self._spans, self._picks = program, step, space, spans, picks

    @property
    def ended(self) -> bool:
        return bool(self.run.phase == self.run.phases)

    @property
    def busy_ms(self) -> float:
        return float(self.run.busy_ns / 1e6)

    def picks(self) -> list[SampledToken]:
        return read_picks(self._picks.raw, self._spans, self._program.width)

    def output(self) -> NDArray[np.float32]:
        plan, step = self._program.plan, self._step
        if not (tensor := plan.output):
            return np.zeros((0, 0), np.float32)
        count = plan.output_rows(step.row_count, step.span_count, step.draw_count)
        rows = self._space.scratch.bytes[plan.scratch[tensor] :][: count * row_bytes(tensor)]
        return rows.view(np.float32).reshape(count, row_bytes(tensor) // 4)[:, : tensor.width].copy()

    def free(self) -> None:
        self._spare.append(self._space)


def _pack_draw(draw: SampleRequest, first_row: int, width: int, nudges: list[bytes]) -> bytes:
    """Adds the draw's own to `nudges`."""
    sampling, first_nudge = draw.sampling, len(nudges)
    nudges += [abi.NUDGE.pack(token, 1, repeated, bias) for token, repeated, bias in draw.nudges]
    nudges += [abi.NUDGE.pack(tokens.start, len(tokens), False, -math.inf) for tokens in draw.banned]
    if (allowed := draw.allowed) is not None and not (8 * allowed.nbytes >= width and allowed.flags.c_contiguous):
        raise ValueError("the size of a draw's mask is out of range")
    return abi.DRAW.pack(
        0 if allowed is None else allowed.ctypes.data,
        first_row + draw.row,
        -1 if draw.given is None else draw.given,
        -1 if draw.alternatives is None else draw.alternatives,
        *(first_nudge, len(nudges) - first_nudge, draw.bloc, sampling.top_k),
        *(sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty, draw.uniform),
    )
