"""All that differs, in reading and loading a model, from one kind of device to another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from substrate.backends.contract import Loadable
from substrate.backends.cpu.adapter import CpuAdapter
from substrate.compiler.formats import WeightFormat
from substrate.compiler.patches import Packing, for_a_gpu, for_the_processor
from substrate.ipc.parcels import Recipe, recipe
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints.checkpoints import read_checkpoint, read_foreign
from substrate.registry.blueprints.contract import Blueprint


class Target(Protocol):
    runs_compiled_bundles: bool
    packing: Packing  # of an adapter's weights

    def read(self, checkpoint: Checkpoint, weights: WeightFormat, threads: int) -> Blueprint: ...

    def adapter(self, files: Mapping[str, Path]) -> Recipe[Loadable]: ...


def target_for(capability: int) -> Target:
    """`capability` is a GPU's, or 0 for the processor."""
    return _Gpu(capability) if capability else _Processor()


class _Processor(Target):
    def __init__(self) -> None:
        self.runs_compiled_bundles, self.packing = True, for_the_processor

    def read(self, checkpoint: Checkpoint, weights: WeightFormat, threads: int) -> Blueprint:
        return read_checkpoint(checkpoint, weights, threads)

    def adapter(self, files: Mapping[str, Path]) -> Recipe[Loadable]:
        return recipe(CpuAdapter, files)


class _Gpu(Target):
    """Its imports wait until they are needed, since they bring in PyTorch."""

    def __init__(self, capability: int) -> None:
        self.runs_compiled_bundles, self.packing, self._capability = False, for_a_gpu, capability

    def read(self, checkpoint: Checkpoint, weights: WeightFormat, threads: int) -> Blueprint:
        from substrate.registry.blueprints.cuda import CudaBlueprint

        return read_foreign(checkpoint, threads) or CudaBlueprint(checkpoint, weights, self._capability)

    def adapter(self, files: Mapping[str, Path]) -> Recipe[Loadable]:
        from substrate.registry.blueprints.cuda import open_adapter

        return recipe(open_adapter, files)
