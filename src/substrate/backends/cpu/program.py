"""A compiled program, loaded: its library, mapped weights, cache and adapters, and the steps that it prepares."""

import ctypes
import dataclasses
from array import array
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import SampledToken, Span, TokenFeed
from substrate.backends.cpu import abi
from substrate.backends.cpu.libraries import build_pool, open_library
from substrate.backends.cpu.memory import Buffer, LocalFile, MappedFile, give_back
from substrate.backends.packing import pack_step, read_sampled, repeats_of
from substrate.compiler import layout
from substrate.compiler.formats import BLOCK, PAGE_ROWS, round_up
from substrate.compiler.limits import rows_for
from substrate.compiler.plan import Executable
from substrate.core.machine import has_several_numa_nodes
from substrate.ipc.parcels import remote

_KEPT_ROWS = 2048
_KEPT_WORKSPACES = 2  # for a step, and for one that it has paused


@dataclasses.dataclass(frozen=True)
class _Workspace:
    """What a step has to itself. An encoder's keys and values last for one step, so its cache is part of this."""

    scratch: Buffer
    cache: Buffer


@remote
class CpuAdapter:
    """An adapter, loaded: a mapped file for each program of its base."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        """`files` go by the `site_layout` of their programs."""
        self.files = {layout: MappedFile(path) for layout, path in files.items()}

    def load(self) -> None:
        for file in self.files.values():
            file.load()

    def unload(self) -> None:
        for file in self.files.values():
            file.unload()


class CpuProgram:
    page_rows, can_pause = PAGE_ROWS, True
    buckets: Sequence[int] = ()

    def __init__(self, compiled: Executable, cache_pages: int = 0, pool: Path | None = None) -> None:
        self.plan, self.pool, self._site_layout = compiled, pool or build_pool(), compiled.site_layout
        self.limits = limits = self.plan.limits
        self.width, self.cache_pages = self.plan.width, limits.cache_pages(cache_pages)
        self._library = open_library(compiled.library)
        self._library.program_check.restype = ctypes.c_char_p
        self.phases = ctypes.c_int.in_dll(self._library, "program_phases").value
        self.can_repeat = hasattr(self._library, "repeats_steps")  # the programs in a bundle of format 1 cannot
        self.can_repeat &= not (limits.state_pages or compiled.hidden)  # both need Python after every step
        self._entries = {
            kind: [ctypes.cast(self._library[kind + name], ctypes.c_void_p) for name in ("_count_tiles", "_run_tile")]
            for kind in ("program", "repeats")[: 1 + self.can_repeat]
        }
        self._weights = (LocalFile if has_several_numa_nodes() else MappedFile)(compiled.weights)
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

    def new_cross_kv(self) -> object:
        return Buffer(self.limits.cross_kv_bytes)

    def prepare(self, spans: Sequence[Span]) -> "CpuStep":
        return CpuStep(self, spans)

    def prepare_repeated(self, spans: Sequence[Span], feeds: Sequence[TokenFeed]) -> "RepeatedCpuStep":
        return RepeatedCpuStep(self, spans, feeds)

    def _new_cache(self) -> Buffer:
        return Buffer(self.cache_pages * self.plan.page_bytes)

    def _take_workspace(self) -> _Workspace:
        if self._spare:
            return self._spare.pop()
        return _Workspace(Buffer(self.plan.scratch_bytes), self.cache or self._new_cache())

    def _locate(self, span: Span) -> tuple[int, int]:
        given, adapter = span.cross_kv, span.adapter
        cross_kv = given.address if isinstance(given, Buffer) and len(given.bytes) == self.limits.cross_kv_bytes else 0
        if not adapter:
            return cross_kv, 0
        if not isinstance(adapter, CpuAdapter) or self._site_layout not in adapter.files:
            raise ValueError("a span's adapter is for another program")
        return cross_kv, adapter.files[self._site_layout].address


@remote
def open_programs(executables: list[Executable], cache_pages: int, pool: Path) -> Sequence[CpuProgram]:
    return [CpuProgram(each, cache_pages, pool) for each in executables]


class CpuStep:
    """Keeps alive all that the native threads may touch."""

    def __init__(self, program: CpuProgram, spans: Sequence[Span], most_steps: int = 1) -> None:
        self._program, self._spans, self._spare, self.pool = program, spans, program._spare, program.pool
        self._step = step = layout.Step.from_buffer(pack_step(spans, program.limits, program.width, program._locate))
        step.cache_pages = program.cache_pages
        if fault := program._library.program_check(ctypes.byref(step)):
            raise ValueError(f"{fault.decode()} is out of range")
        self._space = space = program._take_workspace()
        self._sampled = (layout.SampledToken * step.request_count * most_steps)()
        step.weights, step.scratch, step.cache = program._weights.address, space.scratch.address, space.cache.address
        step.sampled = ctypes.addressof(self._sampled)
        self.run = abi.Run(*program._entries["program"], ctypes.addressof(step), program.phases, -1)

    @property
    def ended(self) -> bool:
        return bool(self.run.phase == self.run.phases)

    @property
    def busy_ms(self) -> float:
        return float(self.run.busy_ns / 1e6)

    def sampled(self, step: int = 0) -> list[SampledToken]:
        return read_sampled(self._sampled[step], self._spans, self._program.width)

    def output(self) -> NDArray[np.float32]:
        plan, step = self._program.plan, self._step
        if not plan.output:
            return np.zeros((0, 0), np.float32)
        offset, row_bytes, row_stride = plan.output
        count = rows_for(row_stride, step.row_count, step.span_count, step.request_count)
        rows = self._space.scratch.bytes[offset:][: count * row_bytes]
        return rows.view(np.float32).reshape(count, row_bytes // 4)[:, : plan.width].copy()

    def hidden(self) -> NDArray[np.float32] | None:
        if not (place := self._program.plan.hidden):
            return None
        (offset, width), count = place, self._step.row_count
        rows = self._space.scratch.bytes[offset:].view(np.float32)[: count * round_up(width, BLOCK)]
        return rows.reshape(count, round_up(width, BLOCK))[:, :width].copy()

    def free(self) -> None:
        """What a rare long text has touched goes back to the system, and so does what a rare pile of pauses took."""
        is_usual = self._step.row_count <= _KEPT_ROWS or self._program.limits.features
        if is_usual and len(self._spare) < _KEPT_WORKSPACES:
            self._spare.append(self._space)


class RepeatedCpuStep(CpuStep):
    """See compiler/kernels/repeat.h."""

    def __init__(self, program: CpuProgram, spans: Sequence[Span], feeds: Sequence[TokenFeed]) -> None:
        repeats = repeats_of(spans, feeds)
        super().__init__(program, spans, 1 + repeats)
        self.on_progress: Callable[[], None] = lambda: None
        self.is_watched = any(feed.is_watched for feed in feeds)
        self._feeds, self._lists = (layout.Feed * len(feeds))(), list[object]()
        for feed, packed in zip(feeds, self._feeds, strict=True):
            lists = array("f", feed.uniforms), array("i", feed.ends), array("i", [*feed.history, *[0] * repeats])
            self._lists.append(lists)
            packed.uniforms, packed.ends, packed.history = (each.buffer_info()[0] for each in lists)
            packed.end_count, packed.length, packed.match = len(feed.ends), len(feed.history), max(feed.match, 0)
        self.repeats = layout.Repeats(step=self.run.step, feeds=ctypes.addressof(self._feeds), repeats=repeats)
        self.run.count_tiles, self.run.run_tile = program._entries["repeats"]
        # The last step is counted as whole when one more phase opens.
        self.run.step, self.run.phases = ctypes.addressof(self.repeats), (1 + repeats) * program.phases + 1

    @property
    def steps(self) -> int:
        return int(self._program._library.repeats_steps(ctypes.byref(self.repeats)))

    def stop(self) -> None:
        self.repeats.repeats = 0
