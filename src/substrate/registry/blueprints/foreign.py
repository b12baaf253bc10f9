"""From a source to a model that ONNX Runtime runs: a customer's own file, or a checkpoint that is converted."""

from collections.abc import Sequence
from pathlib import Path

from substrate.backends.onnx.files import Copy, OnnxFile, digest_of, files_of
from substrate.backends.onnx.memory import POOL_PAGE_BYTES
from substrate.backends.onnx.program import OnnxProgram, open_programs
from substrate.convert.conversion import InputSize, Part, convert
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.core.requests import Kind
from substrate.core.versions import version_of
from substrate.ipc.parcels import Recipe, recipe
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints.contract import Blueprint, Built, Footprint
from substrate.tasks.contract import Model
from substrate.tasks.media.pixels import PixelSettings
from substrate.tasks.segment.model import Segmenter
from substrate.tasks.tensors.model import TensorModel

_PROCESS_BYTES = 80 * 2**20  # Python, NumPy and ONNX Runtime
# What a program computes with before it borrows: enough for DETR-R50 and SAM 2.1 tiny, and for a small customer's file.
OWN_MIB = {"detector": 620, "image encoder": 1100, "mask decoder": 440, "model": 20}
OWN_MIB |= {"image classifier": 100, "object detector": 400, "depth estimator": 400, "voice": 300, "policy": 300}


class BorrowingFootprint(Footprint):
    """Of a model that computes in the pool that ONNX Runtime's processes share. Its pages are the size of that pool."""


def foreign_footprint(parts: Sequence[str], weights_bytes: int) -> Footprint:
    return BorrowingFootprint(0, weights_bytes + sum(_PROCESS_BYTES + OWN_MIB[part] * 2**20 for part in parts))


def check_printable(path: Path) -> None:
    if not (whole := str(path.absolute())).isprintable():
        raise SetupError(f"ONNX Runtime cannot open {whole!r}; give it a path of printable UTF-8")


class OnnxBlueprint(Blueprint):
    kind: Kind = "infer"

    def __init__(self, path: Path, threads: int, batch: bool) -> None:
        self._path, self._threads, self._batch = path, threads, batch
        check_printable(path)
        self._bytes = sum(each.stat().st_size for each in files_of(path))

    def footprint(self, built: Built | None = None) -> Footprint:
        return foreign_footprint(["model"], self._bytes)

    def build(self, progress: Progress = silent) -> Built:
        return Built(version_of(digest_of(self._path)), {"model": self._path})

    def load(self, built: Built, cache_pages: int) -> Model:
        copy = Copy(self._path)
        if self.build().version != built.version:
            raise SetupError(f"{self._path} changed while it was being read; add it once it is whole")
        files = [(OnnxFile.at(copy.path, self._path), OWN_MIB["model"] * 2**20)]
        programs = recipe(open_programs, files, self._threads, cache_pages * POOL_PAGE_BYTES, True)
        return TensorModel(built.version, programs, self._batch, copy)


class ConvertedBlueprint(Blueprint):
    """Of a checkpoint that is served as ONNX files, one for each of its `parts`."""

    def __init__(self, checkpoint: Checkpoint, kind: Kind, parts: tuple[Part, ...], threads: int) -> None:
        self.checkpoint, self.kind, self.parts, self._threads = checkpoint, kind, parts, threads
        self.input_size: InputSize | None = None

    def footprint(self, built: Built | None = None) -> Footprint:
        return foreign_footprint(self.parts, built.bytes if built else 0)

    def build(self, progress: Progress = silent) -> Built:
        files: dict[str, Path] = {x: convert(self.checkpoint, x, progress, self.input_size) for x in self.parts}
        return Built(version_of([self.checkpoint.settings_digest(), *map(digest_of, files.values())]), files)

    def programs(self, files: Sequence[OnnxFile], cache_pages: int) -> Recipe[Sequence[OnnxProgram]]:
        allowed = [(file, OWN_MIB[part] * 2**20) for file, part in zip(files, self.parts, strict=True)]
        return recipe(open_programs, allowed, self._threads, cache_pages * POOL_PAGE_BYTES, False)


class SegmenterBlueprint(ConvertedBlueprint):
    def __init__(self, checkpoint: Checkpoint, threads: int) -> None:
        super().__init__(checkpoint, "segment", ("image encoder", "mask decoder"), threads)
        self._settings = checkpoint.read_preprocessor("image_processor", PixelSettings)

    def load(self, built: Built, cache_pages: int) -> Model:
        files = [OnnxFile.at(built.files[part]) for part in self.parts]
        return Segmenter(self._settings, built.version, self.programs(files, cache_pages))
