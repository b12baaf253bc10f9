"""All that a program has on the GPU: its weights, its buffers, and a captured graph for each shape of step."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from substrate.backends.contract import Span
from substrate.backends.cuda.gpu import Action, Gpu
from substrate.backends.cuda.room import allocate
from substrate.backends.cuda.sizes import buffer_bytes
from substrate.backends.cuda.tuning import tune
from substrate.backends.cuda.weights import Read, pack
from substrate.backends.packing import pack_step
from substrate.compiler.cuda.build import functions_of
from substrate.compiler.cuda.formats import packed_bytes, stride_of, tensor_bytes
from substrate.compiler.cuda.launches import EntryPoint, Launch, Need, Script, Tiling
from substrate.compiler.cuda.operands import Buffer, Constants, Index, Operand, type_of
from substrate.graph.ops import Tensor

_TYPES = {"*u8": torch.uint8, "*i32": torch.int32, "*bf16": torch.bfloat16, "*fp32": torch.float32}
_TYPES["*fp8e4nv"] = torch.float8_e4m3fn
# Each bucket has a graph for each of these, and a step takes the first that has all that it needs.
_VARIANTS: list[set[Need]] = [{"streams"}, {"prompts"}, {"streams", "prompts"}, {"streams", "prompts", "adapters"}]


class Resident:
    """Steps run one at a time and never pause, so they share its scratch."""

    def __init__(self, gpu: Gpu, script: Script, read: Read, cache_pages: int) -> None:
        self.gpu, self.plan, plan = gpu, script.plan, script.plan
        self._weights, self._scratch = allocate(gpu, plan.weights_bytes), allocate(gpu, plan.scratch_bytes)
        self._buffers = {name: allocate(gpu, max(size, 16)) for name, size in buffer_bytes(plan, cache_pages).items()}
        for item, offset in plan.weights.items():
            pack(item, read, self._weights[offset : offset + packed_bytes(item)])
        # A decoder's logits stay on the GPU.
        self._results = self._buffers["sampled"] if plan.limits.decodes else self.output
        self._landing = gpu.pinned(max(len(self._results), 16))
        self._hidden = self._bytes_of(plan.hidden) if plan.hidden else self._scratch[:0]
        self._hidden_landing = gpu.pinned(max(len(self._hidden), 16))

        self._functions = functions_of(script)
        self._kernels: dict[EntryPoint, Any] = {}
        self._arguments: dict[Operand, object] = {}  # a graph holds only their addresses
        choices = tune(gpu, script, self._bind, self._fill)
        self._buffers["step"].zero_()  # a step of no rows
        self._graphs = {
            bucket: self._capture(launches, choices.get(bucket, {})) for bucket, launches in script.buckets.items()
        }

    @property
    def output(self) -> torch.Tensor:
        return self._bytes_of(self.plan.output) if self.plan.output else self._scratch[:0]

    def hidden(self, rows: int) -> NDArray[np.float32] | None:
        """A copy of the second output, once the GPU has done a step of so many rows."""
        if not (tensor := self.plan.hidden):
            return None
        landed = self._hidden_landing[: 4 * rows * stride_of(tensor)].numpy().view(np.float32)
        return landed.reshape(rows, stride_of(tensor))[:, : tensor.width].copy()

    def sender(self, spans: Sequence[Span], words: bytearray, result_bytes: int) -> tuple[Action, NDArray[np.uint8]]:
        """What starts a step, with `words` as they then are; and where its results are, once the GPU has done it."""
        copies, row = [self._copier(words, "step", 0)], 0
        needs: set[Need] = set()
        for span in spans:
            if (given := span.features) is not None:
                offset = row * given.itemsize * math.prod(given.shape[1:])
                copies.append(self._copier(np.require(given, requirements="W"), "features", offset))
            row += len(span.tokens)
            needs.add("streams" if len(span.tokens) == 1 and self.plan.limits.decodes else "prompts")
            if span.adapter:
                needs.add("adapters")
        rows = max(row, sum(len(span.requests) for span in spans))
        graphs = next(graphs for bucket, graphs in self._graphs.items() if bucket >= rows)
        replay = next(graph for variant, graph in zip(_VARIANTS, graphs, strict=True) if needs <= variant)
        landing, results = self._landing[:result_bytes], self._results[:result_bytes]
        hidden_bytes = 4 * row * stride_of(self.plan.hidden) if self.plan.hidden else 0

        def send() -> None:
            for copy in copies:
                copy()
            replay()
            landing.copy_(results, non_blocking=True)
            if hidden_bytes:
                self._hidden_landing[:hidden_bytes].copy_(self._hidden[:hidden_bytes], non_blocking=True)

        return send, landing.numpy()

    def _copier(self, data: Any, buffer: Buffer, offset: int) -> Callable[[], object]:
        source = torch.frombuffer(data, dtype=torch.uint8)
        return functools.partial(self._buffers[buffer][offset : offset + len(source)].copy_, source, non_blocking=True)

    def _fill(self, rows: int) -> None:
        """With prompts that share the first page, which nobody has yet."""
        limits = self.plan.limits
        length = min(rows, limits.context)
        span = Span([row % limits.tokens for row in range(length)], 0, [0] * length * len(limits.windows))
        words = pack_step([span] * (rows // length), limits, self.plan.width, lambda _: (0, 0), movable=True)
        self._copier(words, "step", 0)()

    def _capture(self, launches: list[Launch], chosen: dict[Tiling, Tiling]) -> list[Action]:
        """A graph for each variant. Those that have the same launches are one."""
        calls = [(launch.need, self._bind(launch, chosen.get(launch.tiling, launch.tiling))) for launch in launches]
        variants = (variant if self.plan.limits.decodes else {*variant, "prompts"} for variant in _VARIANTS)
        own = [tuple(call for need, call in calls if not need or need in variant) for variant in variants]
        graphs = {each: self.gpu.capture(each) for each in dict.fromkeys(own)}
        return [graphs[each] for each in own]

    def _bind(self, launch: Launch, tiling: Tiling) -> Action:
        for operand in launch.operands:
            if operand not in self._arguments:
                self._arguments[operand] = self._argument(operand)
        if (entry := tiling.entry) not in self._kernels:
            self._kernels[entry] = self.gpu.compile(self._functions[entry.name], entry)
        return functools.partial(self._kernels[entry][tiling.grid], *map(self._arguments.get, launch.operands), None)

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
                whole = self._weights[self.plan.weights[operand] :][: packed_bytes(operand)]
        return whole.view(_TYPES[type_of(operand, self.plan.limits)])

    def _bytes_of(self, tensor: Tensor) -> torch.Tensor:
        return self._scratch[self.plan.scratch[tensor] :][: tensor_bytes(tensor, self.plan.limits)]
