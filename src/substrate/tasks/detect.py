"""A detector in the front end, which decodes the image and reads the boxes. The engine runs it as any ONNX model."""

import math
from collections.abc import AsyncIterator, Sequence

import msgspec
import numpy as np

from substrate.backends.arrays import Carried, as_carried, from_carried
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.requests import Usage
from substrate.core.tensors import Tensor
from substrate.core.vision import Detection, DetectRequest
from substrate.engine.onnx import Example, finite_arrays
from substrate.ipc.parcels import Recipe, pack, recipe
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.contract import Caller, Model, Prepared, pixel_tokens
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.pixels import PixelSettings, Side, pixel_specs
from substrate.tasks.media.resources import Lease, in_background
from substrate.tasks.tensors.job import OnnxModel, Tensors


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


class Detector(Model):
    kind = "detect"
    Output = Carried

    def __init__(self, settings: DetectorSettings, version: str, programs: Recipe[Sequence[OnnxProgram]]) -> None:
        self.version, self._settings, usual = version, settings, settings.size_for(640, 480)
        self.in_engine = recipe(OnnxModel, programs, False, [Example(pixel_specs(*usual), math.prod(usual))])

    async def prepare(self, request: DetectRequest, caller: Caller) -> Prepared:
        picture = await in_background(Picture, request.image.source, "the image", "image")
        size, shown = self._settings.size_for(*picture.size), picture.size
        lease = Lease(2 * len(picture.file) + 3 * math.prod(size))

        async def finish(outputs: list[Carried], usage: Usage) -> AsyncIterator[list[Detection]]:
            usage.output_tokens = len(objects := self._read(from_carried(*outputs), request.threshold, *shown))
            yield objects

        def prepared(pixels: Sequence[Tensor]) -> Prepared:
            inputs = pack(Tensors(as_carried(pixels), math.prod(size)))
            return Prepared(inputs, pixel_tokens(*size), finish=finish, lease=lease)

        await caller.foresee(prepared([]))
        return await in_background(prepared, await self._settings.pixels.inputs(picture, size))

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
