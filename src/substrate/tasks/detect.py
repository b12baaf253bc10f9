"""A detector in the front end, which reads the boxes as the checkpoint's processor in transformers does."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from substrate.backends.onnx.program import OnnxProgram
from substrate.core.errors import SetupError
from substrate.core.requests import Usage
from substrate.core.vision import Detection, DetectRequest
from substrate.ipc.parcels import Recipe
from substrate.models.checkpoint import Checkpoint
from substrate.models.processors import ImageProcessor, Side
from substrate.tasks.vision.model import ImageOutputs, OnnxImageModel, misshapen
from substrate.tasks.vision.signatures import takes_bytes

# Their last class is "nothing", and a softmax makes the classes compete. Other detectors score each class apart.
_WITH_SOFTMAX = "detr", "table-transformer"
_MOST_BOXES = {"ConditionalDetr": 100, "DeformableDetr": 100}  # by processor; others keep as many as there are queries


class _Backbone(msgspec.Struct):
    patch_size: Any = 1
    num_windows: Side = 1


class DetectorConfig(msgspec.Struct):
    model_type: str = ""
    id2label: dict[str, str] = {}
    feat_strides: list[Side] = []
    backbone_config: _Backbone | None = None

    @staticmethod
    def of(checkpoint: Checkpoint) -> "DetectorConfig":
        return checkpoint.read_as("config.json", DetectorConfig)

    def check_image_size(self, side: int) -> None:
        """Its maps of features must halve evenly, and its windows must be whole."""
        backbone = self.backbone_config or _Backbone()
        window = backbone.num_windows * (backbone.patch_size if isinstance(backbone.patch_size, int) else 1)
        if side % (stride := max(1, window, *self.feat_strides)):
            raise SetupError(f"this detector's image_size must be a multiple of {stride}", param="image_size")


class Detector(OnnxImageModel):
    kind = "detect"
    outputs = "logits", "pred_boxes"

    def __init__(
        self, config: DetectorConfig, processor: ImageProcessor, version: str, programs: Recipe[Sequence[OnnxProgram]]
    ) -> None:
        super().__init__(processor, version, programs)
        self._config = config

    async def read(self, request: DetectRequest, result: ImageOutputs, usage: Usage) -> list[Detection]:
        logits, boxes = (array[0] if array.ndim == 3 else array for array in result.outputs)
        if logits.ndim != 2 or logits.size < 2 or boxes.shape != (len(logits), 4):
            raise misshapen(result, "[1, queries, classes] and [1, queries, 4]")
        scores, queries, labels = self._best(logits.astype(np.float32), request.threshold)
        centres, sizes, framing = boxes[queries, :2].astype(float), boxes[queries, 2:].astype(float), result.framing
        in_input = np.hstack([centres - sizes / 2, centres + sizes / 2]) * (framing.size * 2)
        corners = ((in_input - framing.corner * 2) / (framing.resized * 2)).clip(0, 1) * (result.size * 2)
        usage.output_tokens = len(scores)
        return [
            Detection(self._config.id2label.get(str(label), f"LABEL_{label}"), round(score, 6), tuple(box))
            for label, score, box in zip(labels.tolist(), scores.tolist(), corners.round(2).tolist(), strict=True)
        ]

    def _best(self, logits: NDArray[np.float32], threshold: float) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Scores, with their queries and classes, the surest first."""
        if self._config.model_type in _WITH_SOFTMAX:
            total = np.logaddexp.reduce(logits, axis=1, keepdims=True)
            scores = (logits if takes_bytes(self._signature) else np.exp(logits - total))[:, :-1]
            queries = np.flatnonzero(scores.max(axis=1) > threshold)
            labels = scores[queries].argmax(axis=1)
        else:
            scores = 1 / (1 + np.exp(-logits.clip(-80, 80)))
            queries, labels = np.nonzero(scores > threshold)
        most = _MOST_BOXES.get(self._processor.name, len(logits))
        best = np.argsort(-scores[queries, labels], kind="stable")[:most]
        return scores[queries[best], labels[best]], queries[best], labels[best]
