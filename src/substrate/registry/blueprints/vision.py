"""From a checkpoint to a classifier of images, a detector or an estimator of depth that ONNX Runtime runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from substrate.backends.onnx.files import Copy, OnnxFile, digest_of, files_of
from substrate.convert.conversion import Part
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.core.requests import Kind
from substrate.core.versions import version_of
from substrate.models.checkpoint import Checkpoint
from substrate.models.processors import read_processor
from substrate.registry.blueprints.contract import Built
from substrate.registry.blueprints.foreign import ConvertedBlueprint, check_printable
from substrate.tasks.classify.images import OnnxImageClassifier
from substrate.tasks.classify.scores import Scorer
from substrate.tasks.contract import Model
from substrate.tasks.depth import DepthEstimator
from substrate.tasks.detect import Detector, DetectorConfig
from substrate.tasks.vision.model import USUAL_IMAGE, OnnxImageModel

_PARTS: dict[Kind, Part] = {"classify": "image classifier", "detect": "object detector", "depth": "depth estimator"}


class VisionBlueprint(ConvertedBlueprint):
    """If its processor makes every image one size, it is converted for that size alone."""

    def __init__(self, checkpoint: Checkpoint, kind: Kind, threads: int, image_size: int | None) -> None:
        is_detr = checkpoint.read_json("config.json").get("model_type") == "detr"
        super().__init__(checkpoint, kind, ("detector" if is_detr else _PARTS[kind],), threads)
        processor, self._image_size = read_processor(checkpoint), image_size
        if kind != "classify" and not processor.name.endswith("Detr" if kind == "detect" else "DPT"):
            raise SetupError(f"{checkpoint}: its image_processor_type is {processor.name}'s, which cannot read {kind}")
        self._make_model: Callable[..., OnnxImageModel] = partial(DepthEstimator, processor)
        if kind == "classify":
            self._make_model = partial(OnnxImageClassifier, Scorer(checkpoint), processor)
        elif kind == "detect":
            config = DetectorConfig.of(checkpoint)
            if image_size:
                config.check_image_size(image_size)
                processor = processor.at_size(image_size)
            self._make_model = partial(Detector, config, processor)
        if not is_detr:
            self.input_size = *processor.framing(*USUAL_IMAGE).size, bool(processor.fixed_size)

    def build(self, progress: Progress = silent) -> Built:
        return self.at_its_size(super().build(progress))

    def at_its_size(self, built: Built) -> Built:
        """Another size gives other answers, so it is another version."""
        return replace(built, version=version_of([built.version, str(self._image_size)])) if self._image_size else built

    def load(self, built: Built, cache_pages: int) -> Model:
        return self._make_model(built.version, self.programs([OnnxFile.at(built.files[self.parts[0]])], cache_pages))


class ReadyBlueprint(VisionBlueprint):
    """Of a checkpoint that brings its own ONNX file."""

    def __init__(self, checkpoint: Checkpoint, kind: Kind, threads: int, image_size: int | None, name: str) -> None:
        super().__init__(checkpoint, kind, threads, image_size)
        self._name = name

    def build(self, progress: Progress = silent) -> Built:
        check_printable(path := self.checkpoint.fetch_onnx(self._name, progress))
        version = version_of([self.checkpoint.settings_digest(), digest_of(path)])
        return self.at_its_size(Built(version, ready_files(self.checkpoint, self._name)))

    def load(self, built: Built, cache_pages: int) -> Model:
        copy = Copy(path := built.files[self._name])
        if self.build() != built:
            raise SetupError(f"{self.checkpoint} changed while it was being read; add it once it is whole")
        model = self._make_model(built.version, self.programs([OnnxFile.at(copy.path, path)], cache_pages))
        model.files = copy
        return model


def ready_files(checkpoint: Checkpoint, name: str) -> dict[str, Path]:
    """Its ONNX file of that name and the weights that this names, by their names in its folder."""
    return {str(path.relative_to(checkpoint.folder)): path for path in files_of(checkpoint.fetch_onnx(name))}
