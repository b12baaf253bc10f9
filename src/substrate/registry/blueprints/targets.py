"""All that differs, in reading and loading a model, from one kind of device to another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from substrate.backends.contract import Loadable
from substrate.backends.cpu.program import CpuAdapter
from substrate.compiler.formats import WeightFormat
from substrate.compiler.patches import Packing, for_a_gpu, for_the_processor
from substrate.compiler.plan import Sizes
from substrate.core.errors import SetupError
from substrate.ipc.parcels import Recipe, recipe
from substrate.models import picks
from substrate.models.checkpoint import ADAPTER_CONFIG, Checkpoint
from substrate.registry.blueprints.act import ActBlueprint
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.blueprints.contract import Blueprint
from substrate.registry.blueprints.foreign import ConvertedBlueprint, SegmenterBlueprint
from substrate.registry.blueprints.vision import ReadyBlueprint, VisionBlueprint


class Target(Protocol):
    runs_compiled_bundles: bool
    packing: Packing  # of an adapter's weights

    def read(
        self, checkpoint: Checkpoint, weights: WeightFormat | None, threads: int, image_size: int | None
    ) -> Blueprint: ...

    def adapter(self, files: Mapping[str, Path]) -> Recipe[Loadable]: ...


def target_for(capability: int) -> Target:
    """`capability` is a GPU's, or 0 for the processor."""
    return _Gpu(capability) if capability else _Processor()


def read_checkpoint(
    checkpoint: Checkpoint,
    weights: WeightFormat | None,
    threads: int,
    instruction_set: str | None = None,
    sizes: Sizes | None = None,
    image_size: int | None = None,
) -> CompiledBlueprint | ConvertedBlueprint:
    """For the processor. Its config tells which back end serves it."""
    return _read_foreign(checkpoint, threads, image_size) or CompiledBlueprint(
        checkpoint, weights, instruction_set, sizes
    )


def _read_foreign(checkpoint: Checkpoint, threads: int, image_size: int | None) -> ConvertedBlueprint | None:
    """None if it is for our own compiler."""
    if checkpoint.has(ADAPTER_CONFIG) and not checkpoint.has("config.json"):
        advice = "add it to a server that has its base, with `substrate models add --base` or `base` in a --config file"
        raise SetupError(f"{checkpoint} is an adapter; {advice}")
    if not checkpoint.has("config.json") and checkpoint.folder.is_dir():
        names = [path.name for path in checkpoint.folder.iterdir()]
        if files := [*picks.model_files(names, ".gguf"), *picks.model_files(names, ".onnx")]:
            raise SetupError(f"{checkpoint} has no config.json; name one of its files: {', '.join(files[:20])}")
    if (config := checkpoint.read_json("config.json")).get("model_type") in ("sam2", "sam2_video"):
        return SegmenterBlueprint(checkpoint, threads)
    if config.get("type") == "act":
        return ActBlueprint(checkpoint, threads)
    if not (kind := picks.vision_kind(config)):
        return None
    if name := checkpoint.ready_onnx():
        return ReadyBlueprint(checkpoint, kind, threads, image_size, name)
    return None if config.get("model_type") == "vit" else VisionBlueprint(checkpoint, kind, threads, image_size)


class _Processor(Target):
    def __init__(self) -> None:
        self.runs_compiled_bundles, self.packing = True, for_the_processor

    def read(
        self, checkpoint: Checkpoint, weights: WeightFormat | None, threads: int, image_size: int | None
    ) -> Blueprint:
        return read_checkpoint(checkpoint, weights, threads, image_size=image_size)

    def adapter(self, files: Mapping[str, Path]) -> Recipe[Loadable]:
        return recipe(CpuAdapter, files)


class _Gpu(Target):
    """Its imports wait until they are needed, since they bring in Triton."""

    def __init__(self, capability: int) -> None:
        self.runs_compiled_bundles, self.packing, self._capability = False, for_a_gpu, capability

    def read(
        self, checkpoint: Checkpoint, weights: WeightFormat | None, threads: int, image_size: int | None
    ) -> Blueprint:
        from substrate.registry.blueprints.cuda import CudaBlueprint

        return _read_foreign(checkpoint, threads, image_size) or CudaBlueprint(checkpoint, weights, self._capability)

    def adapter(self, files: Mapping[str, Path]) -> Recipe[Loadable]:
        from substrate.registry.blueprints.cuda import open_adapter

        return recipe(open_adapter, files)
