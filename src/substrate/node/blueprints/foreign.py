"""From a source to a model that ONNX Runtime runs: a customer's own file, or a checkpoint that is converted."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from substrate.backends.onnx.child import digest_of, files_of
from substrate.backends.onnx.program import OnnxProgram
from substrate.convert.conversion import Part, convert
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.core.requests import Kind
from substrate.models.checkpoint import Checkpoint
from substrate.node.blueprints.contract import Blueprint, Built, Footprint, version_of
from substrate.tasks.contract import Model
from substrate.tasks.detect import Detector, DetectorSettings
from substrate.tasks.media.pixels import PixelSettings
from substrate.tasks.segment.model import Segmenter
from substrate.tasks.tensors import TensorModel

CONVERTED: dict[str, Kind] = {"detr": "detect", "sam2": "segment", "sam2_video": "segment"}
_PARTS: dict[Kind, tuple[Part, ...]] = {"detect": ("detector",), "segment": ("image encoder", "mask decoder")}
# Beside the weights: as measured for DETR-R50 and SAM 2.1 tiny. For a customer's file, only the process is known.
_WORKING_BYTES: dict[Kind, int] = {"detect": 700 * 2**20, "segment": 1400 * 2**20, "infer": 100 * 2**20}


class OnnxBlueprint(Blueprint):
    kind: Kind = "infer"

    def __init__(self, path: Path, threads: int, batch: bool) -> None:
        self._path, self._threads, self._batch = path, threads, batch
        if not self._path.is_file():
            raise SetupError(f"there is no file {path}")
        if not (whole := str(self._path.absolute())).isprintable():
            raise SetupError(f"ONNX Runtime cannot open {whole!r}; give it a path of printable UTF-8")

    def footprint(self, built: Built | None = None) -> Footprint:
        return Footprint(0, _WORKING_BYTES[self.kind] + sum(each.stat().st_size for each in files_of(self._path)))

    def build(self, progress: Progress = silent) -> Built:
        return Built(version_of(digest_of(self._path)), {"model": self._path})

    def load(self, built: Built, cache_pages: int) -> Model:
        return TensorModel(built.version, OnnxProgram(self._path, self._threads), self._batch)


class ConvertedBlueprint(Blueprint):
    def __init__(self, checkpoint: Checkpoint, kind: Kind, threads: int) -> None:
        self.checkpoint, self.kind, self._threads = checkpoint, kind, threads
        self._make_model: Callable[..., Model] = (
            partial(Detector, DetectorSettings(checkpoint))
            if kind == "detect"
            else partial(Segmenter, checkpoint.read_preprocessor("image_processor", PixelSettings))
        )

    def footprint(self, built: Built | None = None) -> Footprint:
        return Footprint(0, _WORKING_BYTES[self.kind] + (built.bytes if built else 0))

    def build(self, progress: Progress = silent) -> Built:
        files: dict[str, Path] = {part: convert(self.checkpoint, part, progress) for part in _PARTS[self.kind]}
        return Built(version_of([self.checkpoint.settings_digest(), *map(digest_of, files.values())]), files)

    def load(self, built: Built, cache_pages: int) -> Model:
        programs = (OnnxProgram(built.files[part], self._threads, examine=False) for part in _PARTS[self.kind])
        return self._make_model(built.version, *programs)
