"""A program for the GPU, its adapters, and the steps that it prepares."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from substrate.backends.contract import Feed, RepeatedStep, SampledToken, Span
from substrate.backends.cpu.memory import MappedFile
from substrate.backends.cuda.checks import check_step
from substrate.backends.cuda.gpu import Action, Gpu
from substrate.backends.cuda.resident import Resident, buffer_bytes
from substrate.backends.cuda.room import CrossKVBuffer, CrossKVBuffers, loading
from substrate.backends.cuda.weights import Read
from substrate.backends.packing import SAMPLED_BYTES, pack_step, read_sampled
from substrate.compiler import layout
from substrate.compiler.cuda.formats import stride_of
from substrate.compiler.cuda.launches import Script
from substrate.compiler.formats import PAGE_ROWS
from substrate.compiler.plan import Plan


def fixed_bytes(plan: Plan) -> int:
    """All that it takes of the GPU, but for a decoder's cache."""
    return plan.weights_bytes + plan.scratch_bytes + sum(buffer_bytes(plan, plan.limits.cache_pages(0)).values())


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
    page_rows, can_repeat, can_pause = PAGE_ROWS, False, False

    def __init__(
        self, gpu: Gpu, script: Script, open_weights: Callable[[], Read], cache_pages: int, buffers: CrossKVBuffers
    ) -> None:
        """It takes nothing of the GPU until it is loaded, and reads its weights again at each load."""
        self.gpu, self.plan, self.limits = gpu, script.plan, script.plan.limits
        self.width, self.cache_pages = self.plan.width, self.limits.cache_pages(cache_pages)
        self._script, self._open_weights, self._cross_kv_buffers = script, open_weights, buffers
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

    def prepare(self, spans: Sequence[Span]) -> "CudaStep":
        assert self._resident
        check_step(spans, self.limits, self.width, self.cache_pages)
        return CudaStep(self, self._resident, spans)

    def prepare_repeated(self, spans: Sequence[Span], feeds: Sequence[Feed]) -> RepeatedStep:
        raise TypeError("the GPU takes single steps")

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


class CudaStep:
    """Keeps alive all that its kernels may touch."""

    def __init__(self, program: CudaProgram, resident: Resident, spans: Sequence[Span]) -> None:
        self.busy_ms, self.ended = 0.0, False
        self._program, self._resident, self._spans = program, resident, spans
        self._words = pack_step(spans, program.limits, program.width, program._locate, movable=True)
        rows, self._requests = sum(len(span.tokens) for span in spans), sum(len(span.requests) for span in spans)
        self._bucket = next(bucket for bucket in program._script.buckets if bucket >= max(rows, self._requests))
        outputs = program.plan.output_rows(rows, len(spans), self._requests)
        self._adapters = [getattr(span.adapter, "copies", None) for span in spans]
        self._shape = outputs, stride_of(program.plan.output) if program.plan.output else 0
        self._result_bytes = outputs * (SAMPLED_BYTES if program.limits.decodes else 4 * self._shape[1])
        self._results = b""

    def begin(self) -> Action:
        """Returns what waits for its end."""
        self._resident.send(self._spans, self._words, self._bucket, self._result_bytes)
        return self._program.gpu.mark()

    def end(self, busy_ms: float) -> None:
        self.busy_ms, self.ended = busy_ms, True
        self._results = self._resident.landing[: self._result_bytes].numpy().tobytes()

    def sampled(self) -> list[SampledToken]:
        written = (layout.SampledToken * self._requests).from_buffer_copy(self._results)
        return read_sampled(written, self._spans, self._program.width)

    def output(self) -> NDArray[np.float32]:
        """A decoder's logits last only until its next step."""
        count = self._shape[0] * self._shape[1]
        rows = self._resident.output[: 4 * count].cpu().numpy() if self._program.limits.decodes else self._results
        return np.frombuffer(rows, np.float32).reshape(self._shape)[:, : self._program.width].copy()

    def free(self) -> None:
        """It has no scratch of its own."""
