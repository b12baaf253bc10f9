"""A detector, as the node sees it. A request is one step."""

import math
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from substrate.backends.onnx.messages import Feed
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.requests import Kind
from substrate.core.tensors import Tensor
from substrate.core.vision import Detection, DetectRequest
from substrate.engine.contract import Job
from substrate.engine.onnx import Example, OnnxRunner, finite_arrays
from substrate.engine.scheduler.jobs import Demand, EncoderTask
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.contract import Caller, pixel_tokens
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.pixels import PixelSettings, Side, pixel_specs
from substrate.tasks.media.resources import Lease, in_background


class _Size(msgspec.Struct):
    shortest_edge: Side = 800
    longest_edge: Side | None = None
    height: Side | None = None
    width: Side | None = None


class _Settings(PixelSettings):
    size: _Size | Side = 800
    max_size: Side = 1333  # beside a plain `size`, in early checkpoints


class _Config(msgspec.Struct):
    id2label: dict[str, str] = {}


class DetectorSettings:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.pixels = checkpoint.read_preprocessor("image_processor", _Settings)
        self.labels = checkpoint.read_as("config.json", _Config).id2label

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """As transformers rounds it."""
        size = _Size(size) if isinstance(size := self.pixels.size, int) else size
        if size.width and size.height:
            return size.width, size.height
        shorter, longer = sorted((width, height))
        exact = min(size.shortest_edge, (size.longest_edge or self.pixels.max_size) * shorter / longer)
        if round(exact) == shorter and exact >= 1 and longer <= 4096:
            return width, height
        shorter, longer = max(round(exact), 1), int(exact * longer / shorter)
        return (shorter, longer) if width < height else (longer, shorter)


class Detecting(Job):
    def __init__(self, encoder_task: EncoderTask, finish: Callable[[Sequence[Tensor]], None], lease: Lease) -> None:
        self.inputs: list[Tensor] = []
        self._demand: Demand | None = Demand(encoder_task=encoder_task)
        self._finish, self._lease = finish, lease

    def demand(self) -> Demand | None:
        return self._demand

    def feed(self) -> Feed:
        return Feed(self.inputs)

    def take(self, outputs: Sequence[Tensor]) -> None:
        self._demand = None
        self._finish(outputs)


class Detector:
    kind: Kind = "detect"
    context = 0

    def __init__(self, settings: DetectorSettings, version: str, program: OnnxProgram) -> None:
        self.version, self._settings = version, settings
        self.runners = (OnnxRunner(program, [_example(settings.size_for(640, 480))]),)

    async def open(self, request: DetectRequest, caller: Caller[list[Detection]]) -> list[Detecting]:
        picture = await in_background(Picture, request.image.source, "the image", "image")
        size, (runner,) = self._settings.size_for(*picture.size), self.runners
        example = _example(size)

        def finish(outputs: Sequence[Tensor]) -> None:
            objects = self._read(outputs, request.threshold, *picture.size)
            caller.usage.output_tokens = len(objects)
            caller.emit(objects)

        caller.usage.input_tokens = pixel_tokens(*size)
        job = Detecting(runner.encoder_task(example.size), finish, Lease(2 * len(picture.file) + 3 * example.size))
        caller.foresee([job])
        job.inputs = await in_background(self._settings.pixels.inputs, picture, size, bulky=picture.bulky)
        return [job]

    def _read(self, outputs: Sequence[Tensor], threshold: float, width: int, height: int) -> list[Detection]:
        probabilities, boxes = finite_arrays(outputs)
        classes = probabilities[:, :-1]  # the last is "nothing"
        scores, labels, centres, sizes = classes.max(axis=1), classes.argmax(axis=1), boxes[:, :2], boxes[:, 2:]
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2], dtype=float).clip(0, 1) * ([width, height] * 2)
        return [
            Detection(
                self._settings.labels.get(str(labels[i]), f"LABEL_{labels[i]}"),
                round(float(scores[i]), 6),
                tuple(corners[i].round(2).tolist()),
            )
            for i in np.argsort(-scores, kind="stable")
            if scores[i] > threshold
        ]


def _example(size: tuple[int, int]) -> Example:
    return Example(pixel_specs(*size), math.prod(size))
