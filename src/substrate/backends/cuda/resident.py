"""All that a program has on the GPU: its weights, its buffers, and a captured graph for each shape of step."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from substrate.backends.contract import Span
from substrate.backends.cuda.checks import MAX_BANS
from substrate.backends.cuda.gpu import Action, Gpu
from substrate.backends.cuda.room import allocate
from substrate.backends.cuda.weights import Read, pack
from substrate.backends.packing import SAMPLED_BYTES, most_bytes
from substrate.compiler.cuda.build import functions_of
from substrate.compiler.cuda.formats import packed_bytes, tensor_bytes
from substrate.compiler.cuda.launches import Launch, Script
from substrate.compiler.cuda.operands import Buffer, Constants, Index, Operand, type_of
from substrate.compiler.plan import Plan
from substrate.graph.ops import Tensor

_TYPES = {"*u8": torch.uint8, "*i32": torch.int32, "*bf16": torch.bfloat16, "*fp32": torch.float32}


def buffer_bytes(plan: Plan, cache_pages: int) -> dict[Buffer, int]:
    limits = plan.limits
    dtype, width = limits.features or ("B", 0)
    return {
        "step": most_bytes(limits, plan.width, plan.width + MAX_BANS),
        "cache": cache_pages * plan.page_bytes,
        "features": limits.max_rows * width * np.dtype(dtype).itemsize,
        "sampled": limits.max_samples * SAMPLED_BYTES,
    }


class Resident:
    """Steps run one at a time and never pause, so they share its scratch."""

    def __init__(self, gpu: Gpu, script: Script, read: Read, cache_pages: int) -> None:
        self._plan = plan = script.plan
        self._weights, self._scratch = allocate(gpu, plan.weights_bytes), allocate(gpu, plan.scratch_bytes)
        self._buffers = {name: allocate(gpu, max(size, 16)) for name, size in buffer_bytes(plan, cache_pages).items()}
        for item, offset in plan.weights.items():
            pack(item, read, self._weights[offset : offset + packed_bytes(item)])
        # A decoder's logits stay on the GPU.
        self._results = self._buffers["sampled"] if plan.limits.decodes else self.output
        self.landing = gpu.pinned(max(len(self._results), 16))

        functions = functions_of(script)
        self._kernels = {entry: gpu.compile(functions[entry.name], entry) for entry in script.entries}
        self._arguments: dict[Operand, object] = {}  # a graph holds only their addresses
        self._graphs: dict[tuple[int, bool], Action] = {}
        for bucket, launches in script.buckets.items():
            calls = [(launch, self._bind(launch)) for launch in launches]
            for adapted in (False, True):
                self._graphs[bucket, adapted] = gpu.capture(
                    [x for each, x in calls if adapted or not each.for_adapters]
                )

    @property
    def output(self) -> torch.Tensor:
        return self._bytes_of(self._plan.output) if self._plan.output else self._scratch[:0]

    def send(self, spans: Sequence[Span], words: bytearray, bucket: int, result_bytes: int) -> None:
        """Returns at once. The results are in `landing` when the GPU has done all this."""
        self._copy(torch.frombuffer(words, dtype=torch.uint8), "step", 0)
        row = 0
        for span in spans:
            if (given := span.features) is not None:
                own = np.require(given, requirements="W").reshape(-1).view(np.uint8)
                self._copy(torch.from_numpy(own), "features", row * given.itemsize * math.prod(given.shape[1:]))
            row += len(span.tokens)
        self._graphs[bucket, any(span.adapter for span in spans)]()
        self.landing[:result_bytes].copy_(self._results[:result_bytes], non_blocking=True)

    def _copy(self, source: torch.Tensor, buffer: Buffer, offset: int) -> None:
        self._buffers[buffer][offset : offset + len(source)].copy_(source, non_blocking=True)

    def _bind(self, launch: Launch) -> Action:
        for operand in launch.operands:
            if operand not in self._arguments:
                self._arguments[operand] = self._argument(operand)
        return functools.partial(self._kernels[launch.entry][launch.grid], *map(self._arguments.get, launch.operands))

    def _argument(self, operand: Operand) -> object:
        match operand:
            case Index(value):
                return value
            case Constants(values):
                return torch.tensor(values, dtype=torch.float32, device=self._weights.device)
            case str():
                whole = self._buffers[operand]
            case Tensor():
                whole = self._bytes_of(operand)
            case _:
                whole = self._weights[self._plan.weights[operand] :][: packed_bytes(operand)]
        return whole.view(_TYPES[type_of(operand, self._plan.limits)])

    def _bytes_of(self, tensor: Tensor) -> torch.Tensor:
        return self._scratch[self._plan.scratch[tensor] :][: tensor_bytes(tensor, self._plan.limits)]
