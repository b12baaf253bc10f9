"""From a checkpoint to a model that is compiled for the GPU. Only this blueprint imports PyTorch and Triton."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch

from substrate.backends.contract import Loadable, Program
from substrate.backends.cuda import gpu
from substrate.backends.cuda.program import CudaAdapter, CudaProgram, fixed_bytes
from substrate.backends.cuda.room import CrossKVBuffers
from substrate.backends.cuda.weights import SLAB, Read
from substrate.compiler.cuda.build import build_script
from substrate.compiler.cuda.launches import SIZES, Script
from substrate.compiler.formats import PAGE_ROWS, WeightFormat
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.ipc.parcels import recipe, remote
from substrate.models.checkpoint import Checkpoint
from substrate.models.tensors import Tensors
from substrate.registry.blueprints.contract import Built, Footprint
from substrate.registry.blueprints.network import NetworkBlueprint
from substrate.tasks.contract import Model, Programs

_USEFUL_CACHE_TOKENS = 524_288  # a step's 64 streams, at 8,192 each
_SPARE_CROSS_KV = 16  # for probes, and for jobs that hold no pages
_WORKING_BYTES = 8 * 4 * SLAB  # while weights are rounded; and then for kernels and graphs


class CudaBlueprint(NetworkBlueprint):
    def __init__(self, checkpoint: Checkpoint, weights: WeightFormat, capability: int) -> None:
        super().__init__(checkpoint, weights, SIZES)
        self._capability, self._cross_kv_bytes = capability, self.plans[0].limits.cross_kv_bytes

    @cached_property
    def scripts(self) -> list[Script]:
        return list(map(Script, self.plans))

    def footprint(self, built: Built | None = None) -> Footprint:
        """Of the GPU's memory, in which a tokenizer takes none."""
        footprint = self.footprint_of(fixed_bytes, _USEFUL_CACHE_TOKENS)
        fixed = footprint.fixed_bytes + _SPARE_CROSS_KV * self._cross_kv_bytes + _WORKING_BYTES
        return replace(footprint, kept_bytes=0, fixed_bytes=fixed, is_rigid=True)

    def build(self, progress: Progress = silent) -> Built:
        self.read_task()
        version = self.find_version(progress)
        for script in self.scripts:
            build_script(script, self._capability, progress)
        return Built(version, {})

    def load(self, built: Built, cache_pages: int) -> Model:
        assert self.weights
        programs = recipe(
            open_programs, self.checkpoint.folder, self.weights, self._capability, built.version, cache_pages
        )
        return self.read_task()(built.version, Programs(self.plans, programs))

    def programs(self, version: str, cache_pages: int) -> list[CudaProgram]:
        count = _SPARE_CROSS_KV + 2 * cache_pages * PAGE_ROWS // self.plans[0].limits.context
        buffers = CrossKVBuffers(own := gpu.the_gpu(), count, self._cross_kv_bytes)
        return [CudaProgram(own, x, partial(self.open_weights, version), cache_pages, buffers) for x in self.scripts]

    def open_weights(self, version: str) -> Read:
        """There is no packed file: the GPU rounds them at each load."""
        try:
            if self.find_version() == version:
                tensors = Tensors(self.checkpoint, self.network.weights)
                return lambda weight, start, rows: torch.from_numpy(tensors.read(weight, start, rows))
        except OSError as error:
            raise SetupError(f"cannot read {self.checkpoint}: {error.strerror}") from error
        raise SetupError(f"{self.checkpoint} has changed since it was added; add it again")


@remote
def open_programs(folder: Path, weights: WeightFormat, capability: int, version: str, pages: int) -> Sequence[Program]:
    """The engine reads the checkpoint itself, since the GPU rounds the weights at each load."""
    return CudaBlueprint(Checkpoint(str(folder), folder), weights, capability).programs(version, pages)


@remote
def open_adapter(files: Mapping[str, Path]) -> Loadable:
    return CudaAdapter(gpu.the_gpu(), files)
