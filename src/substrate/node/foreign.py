"""From a source to a model that ONNX Runtime runs: a customer's own file, or a checkpoint that is converted."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from substrate.backends.onnx.child import digest_of, files_of
from substrate.backends.onnx.program import OnnxProgram
from substrate.convert.conversion import Part, convert
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.core.requests import Kind
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.contract import Model
from substrate.tasks.detect import Detector, DetectorSettings
from substrate.tasks.media.pixels import PixelSettings
from substrate.tasks.segment.model import Segmenter
from substrate.tasks.tensors import TensorModel

CONVERTED: dict[str, Kind] = {"detr": "detect", "sam2": "segment", "sam2_video": "segment"}
_PARTS: dict[Kind, tuple[Part, ...]] = {"detect": ("detector",), "segment": ("image encoder", "mask decoder")}
# Beside the weights: as measured for DETR-R50 and SAM 2.1 tiny. For a customer's file, only the process is known.
_WORKING_BYTES: dict[Kind, int] = {"detect": 700 * 2**20, "segment": 1400 * 2**20, "infer": 100 * 2**20}


@dataclass(frozen=True)
class ForeignBlueprint:
    source: str
    kind: Kind
    files: Sequence[Path]  # one for each program
    threads: int
    make_model: Callable[..., Model]  # from its version and its programs

    context, page_bytes, page_range = 0, 1, (0, 0)

    @staticmethod
    def of_file(source: str, threads: int) -> "ForeignBlueprint":
        if not (path := Path(source).expanduser()).is_file():
            raise SetupError(f"there is no file {source}")
        if not str(path.absolute()).isprintable():
            raise SetupError(f"ONNX Runtime cannot open {str(path.absolute())!r}; give it a path of printable UTF-8")
        return ForeignBlueprint(source, "infer", [path], threads, TensorModel)

    @staticmethod
    def of_checkpoint(checkpoint: Checkpoint, kind: Kind, threads: int, progress: Progress) -> "ForeignBlueprint":
        make_model: Callable[..., Model] = (
            partial(Detector, DetectorSettings(checkpoint))
            if kind == "detect"
            else partial(Segmenter, checkpoint.read_preprocessor("image_processor", PixelSettings))
        )
        files = [convert(checkpoint, part, progress) for part in _PARTS[kind]]
        return ForeignBlueprint(checkpoint.source, kind, files, threads, make_model)

    @property
    def fixed_bytes(self) -> int:
        return _WORKING_BYTES[self.kind] + sum(each.stat().st_size for file in self.files for each in files_of(file))

    def load(self, cache_pages: int, progress: Progress = silent) -> Model:
        programs = [OnnxProgram(file, self.threads, examine=self.kind == "infer") for file in self.files]
        version = hashlib.sha256("".join(map(digest_of, self.files)).encode()).hexdigest()[:12]
        return self.make_model(version, *programs)
