"""A program for the GPU, and its adapters."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from substrate.backends.contract import Span, TokenFeed
from substrate.backends.cpu.memory import MappedFile
from substrate.backends.cuda.checks import check_step
from substrate.backends.cuda.gpu import Gpu
from substrate.backends.cuda.resident import Resident
from substrate.backends.cuda.room import CrossKVBuffer, CrossKVBuffers, loading
from substrate.backends.cuda.sizes import fixed_bytes
from substrate.backends.cuda.steps import CudaStep, RepeatedCudaStep
from substrate.backends.cuda.weights import Read
from substrate.backends.packing import pack_step, repeats_of
from substrate.compiler.cuda.launches import Script
from substrate.compiler.formats import PAGE_ROWS


class CudaAdapter:
    """An adapter, loaded: a copy on the GPU of its file for each program of its base."""

    def __init__(self, gpu: Gpu, files: Mapping[str, Path]) -> None:
        """`files` go by the `site_layout` of their programs, and so do `copies`."""
        self._gpu, self._files = gpu, {layout: MappedFile(path) for layout, path in files.items()}
        self.copies: dict[str, torch.Tensor] = {}

    def load(self) -> None:
        for file in self._files.values():
            file.load()
        with loading(self._gpu, sum(len(file.bytes) for file in self._files.values())):
            self.copies = {key: torch.tensor(file.bytes, device=self._gpu.where) for key, file in self._files.items()}

    def unload(self) -> None:
        self.copies = {}
        self._gpu.trim()


class CudaProgram:
    page_rows, can_pause = PAGE_ROWS, False

    def __init__(
        self, gpu: Gpu, script: Script, open_weights: Callable[[], Read], cache_pages: int, buffers: CrossKVBuffers
    ) -> None:
        """It takes nothing of the GPU until it is loaded, and reads its weights again at each load."""
        self.gpu, self.plan, self.limits = gpu, script.plan, script.plan.limits
        self.width, self.cache_pages = self.plan.width, self.limits.cache_pages(cache_pages)
        self._script, self._open_weights, self._cross_kv_buffers = script, open_weights, buffers
        self.can_repeat = not (self.limits.state_pages or self.plan.hidden)  # both need Python after every step
        self._site_layout = self.plan.site_layout
        self.buckets: Sequence[int] = list(script.buckets)
        self._resident: Resident | None = None

    def load(self) -> None:
        with loading(self.gpu, fixed_bytes(self.plan) + self.limits.decodes * self.cache_pages * self.plan.page_bytes):
            self._resident = Resident(self.gpu, self._script, self._open_weights(), self.cache_pages)
            self._cross_kv_buffers.load()
        self.gpu.trim()

    def unload(self) -> None:
        """A step that is being dropped keeps what it uses."""
        self._resident = None
        self._cross_kv_buffers.unload()
        self.gpu.trim()

    def discard(self, page: int) -> None:
        """The cache is taken whole."""

    def new_cross_kv(self) -> object:
        return self._cross_kv_buffers.take()

    def prepare(self, spans: Sequence[Span]) -> CudaStep:
        assert self._resident
        return CudaStep(self._resident, spans, self._pack(spans))

    def prepare_repeated(self, spans: Sequence[Span], feeds: Sequence[TokenFeed]) -> RepeatedCudaStep:
        assert self._resident
        asked, tables = repeats_of(spans, feeds), len(self.limits.windows)
        spare = (min(len(span.pages) // tables * PAGE_ROWS, self.limits.context) - span.position - 1 for span in spans)
        repeats = max(min(asked, *spare), 0)
        return RepeatedCudaStep(self._resident, spans, self._pack(spans, repeats), feeds, repeats)

    def _pack(self, spans: Sequence[Span], repeats: int = 0) -> bytearray:
        check_step(spans, self.limits, self.width, self.cache_pages, repeats)
        return pack_step(spans, self.limits, self.width, self._locate, movable=True)

    def _locate(self, span: Span) -> tuple[int, int]:
        cross_kv = adapter = 0
        if size := self.limits.cross_kv_bytes:
            if not isinstance(span.cross_kv, CrossKVBuffer) or span.cross_kv.size != size:
                raise ValueError("a span's input is out of range")
            cross_kv = span.cross_kv.address
        if span.adapter:
            if not isinstance(span.adapter, CudaAdapter) or self._site_layout not in span.adapter.copies:
                raise ValueError("a span's adapter is for another program")
            adapter = span.adapter.copies[self._site_layout].data_ptr()
        return cross_kv, adapter
