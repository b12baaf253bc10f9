"""From a checkpoint to a model that is compiled for the GPU. Only this blueprint imports Triton and the back end.

The back end brings in PyTorch, which planning and compiling can do without, so it is imported where it is used.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from substrate.backends.contract import Loadable, Program
from substrate.backends.cuda.sizes import fixed_bytes
from substrate.compiler.cuda.build import build_script
from substrate.compiler.cuda.launches import SIZES, Script
from substrate.compiler.formats import FP8_CAPABILITY, NEEDS_FP8, PAGE_ROWS, WeightFormat, round_up
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.core.versions import ROUNDED_BY_A_GPU
from substrate.ipc.parcels import recipe, remote
from substrate.models.checkpoint import Checkpoint
from substrate.models.sources import open_checkpoint
from substrate.models.tensors import Tensors
from substrate.registry.blueprints.contract import Built, Footprint
from substrate.registry.blueprints.network import NetworkBlueprint
from substrate.tasks.contract import Model, Programs

if TYPE_CHECKING:
    from substrate.backends.cuda.program import CudaProgram
    from substrate.backends.cuda.weights import Read

# A cache is never given back, so it is sized for a full step of usual streams, and not of the longest.
_STREAM_TOKENS = 1024
_RECORDINGS = 32  # that a speech model works on at once; the cross-attention of each takes 9 to 250 MB
_SPARE_CROSS_KV = 16  # for probes, and for jobs that hold no pages
WORKING_BYTES = 256 * 2**20  # for eight slabs of float32 while weights are rounded; and then for kernels and graphs


class CudaBlueprint(NetworkBlueprint):
    def __init__(self, checkpoint: Checkpoint, weights: WeightFormat | None, capability: int) -> None:
        if weights == "fp8" and capability < FP8_CAPABILITY:
            message = f"{NEEDS_FP8}, and this one has {capability / 10:.1f}; use int8, int4 or bf16"
            raise SetupError(message, param="weights")
        super().__init__(checkpoint, weights, SIZES)
        self._capability, self._limits = capability, self.plans[0].limits

    @cached_property
    def scripts(self) -> list[Script]:
        return list(map(Script, self.plans))

    def footprint(self, built: Built | None = None) -> Footprint:
        """Of the GPU's memory, in which a tokenizer takes none."""
        limits = self._limits
        streams = _RECORDINGS if limits.cross_kv_bytes else limits.max_samples
        footprint = self.footprint_of(fixed_bytes, streams * min(round_up(limits.context, PAGE_ROWS), _STREAM_TOKENS))
        fixed = footprint.fixed_bytes + self._cross_kv_count(0) * limits.cross_kv_bytes + WORKING_BYTES
        return replace(footprint, kept_bytes=0, fixed_bytes=fixed, is_rigid=True)

    def find_version(self, progress: Progress = silent) -> str:
        """Only in bfloat16 does it hold the same weights as a processor."""
        return super().find_version(progress) + ROUNDED_BY_A_GPU * (self.weights != "bf16")

    def build(self, progress: Progress = silent) -> Built:
        self.read_task()
        version = self.find_version(progress)
        for script in self.scripts:
            build_script(script, self._capability, progress)
        return Built(version, {})

    def load(self, built: Built, cache_pages: int) -> Model:
        assert self.weights
        programs = recipe(
            open_programs, self.checkpoint.place, self.weights, self._capability, built.version, cache_pages
        )
        return self.read_task()(built.version, Programs(self.plans, programs))

    def programs(self, version: str, cache_pages: int) -> "list[CudaProgram]":
        from substrate.backends.cuda import gpu, program, room

        own, open_weights = gpu.the_gpu(), partial(self.open_weights, version)
        buffers = room.CrossKVBuffers(own, self._cross_kv_count(cache_pages), self._limits.cross_kv_bytes)
        return [program.CudaProgram(own, script, open_weights, cache_pages, buffers) for script in self.scripts]

    def open_weights(self, version: str) -> "Read":
        """There is no packed file: the GPU rounds them at each load."""
        from substrate.backends.cuda import gpu, room

        try:
            if self.find_version() == version:
                tensors = Tensors(self.checkpoint, self.network.weights)
                return partial(tensors.read_with, partial(room.widen, gpu.the_gpu()))
        except OSError as error:
            raise SetupError(f"cannot read {self.checkpoint}: {error.strerror}") from error
        raise SetupError(f"{self.checkpoint} has changed since it was added; add it again")

    def _stored_bits(self, bits: int) -> int:
        """Its kernels have no width between 4 and 8."""
        return 8 if 4 < bits < 8 else bits

    def _cross_kv_count(self, cache_pages: int) -> int:
        """A policy gets enough for a full step. A decoder gets two for each sequence that its cache holds, since a job
        that has lost its pages to a promise keeps its own."""
        limits = self._limits
        if not limits.decodes:
            return max(limits.max_rows // limits.context, _SPARE_CROSS_KV)
        return _SPARE_CROSS_KV + 2 * (cache_pages * PAGE_ROWS // round_up(limits.context, PAGE_ROWS))


@remote
def open_programs(place: Path, weights: WeightFormat, capability: int, version: str, pages: int) -> Sequence[Program]:
    """The engine reads the checkpoint itself, since the GPU rounds the weights at each load."""
    return CudaBlueprint(open_checkpoint(str(place)), weights, capability).programs(version, pages)


@remote
def open_adapter(files: Mapping[str, Path]) -> Loadable:
    from substrate.backends.cuda import gpu, program

    return program.CudaAdapter(gpu.the_gpu(), files)
