"""A classifier of images in the front end: a compiled ViT, or any that ONNX Runtime runs."""

from collections.abc import AsyncIterator, Sequence

import numpy as np
from numpy.typing import NDArray

from substrate.backends.onnx.messages import Signature
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.classification import Classification, ClassifyRequest
from substrate.core.embedding import Vectors
from substrate.core.errors import RequestError, SetupError
from substrate.core.requests import Usage
from substrate.ipc.parcels import Recipe, pack, recipe
from substrate.models.architectures import vit
from substrate.models.checkpoint import Checkpoint
from substrate.models.processors import ImageProcessor, read_processor
from substrate.tasks.classify.scores import Scorer
from substrate.tasks.contract import Caller, Model, Prepared, Programs, pixel_tokens
from substrate.tasks.media.patches import in_squares
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.pixels import framing_of, pixel_values
from substrate.tasks.resources import Lease, in_background
from substrate.tasks.vision.job import PatchEncoder, PatchRows
from substrate.tasks.vision.model import ImageOutputs, OnnxImageModel, misshapen, open_picture
from substrate.tasks.vision.signatures import outputs_for


class OnnxImageClassifier(OnnxImageModel):
    kind = "classify"
    outputs = ("logits",)

    def __init__(
        self, scorer: Scorer, processor: ImageProcessor, version: str, programs: Recipe[Sequence[OnnxProgram]]
    ) -> None:
        super().__init__(processor, version, programs)
        self._scorer = scorer

    def note_loaded(self, signatures: Sequence[Signature]) -> None:
        super().note_loaded(signatures)
        (name,), count = outputs_for(self._signature, self.outputs), len(self._scorer.labels)
        logits = next(spec for spec in self._signature.outputs if spec.name == name)
        if len(logits.shape) == 2 and logits.shape[1] not in (-1, count):
            raise SetupError(f"its ONNX file gives {logits}, but config.json has {count} labels")

    async def open(self, request: ClassifyRequest) -> Picture:
        return await _picture_in(request)

    async def read(self, request: ClassifyRequest, result: ImageOutputs, usage: Usage) -> list[Classification]:
        if result.outputs[0].size != len(self._scorer.labels):
            raise misshapen(result, f"[1, {len(self._scorer.labels)}]")
        return await self._scorer.classify(result.outputs[0].reshape(1, -1), request.top_k)


class PatchReader:
    """Cuts an image into ViT's rows."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.processor, self._side = (
            read_processor(checkpoint),
            checkpoint.read_as("config.json", vit.Config).patch_size,
        )

    def rows(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """From [3, height, width]."""
        height, width = (side // self._side * self._side for side in values.shape[1:])
        patches = in_squares(values[:, :height, :width].transpose(1, 2, 0), self._side, 1)
        rows = np.zeros((1 + len(patches), patches.shape[1] + vit.FLAGS), np.float32)
        rows[1:, : -vit.FLAGS], rows[1:, -2], rows[0, -1] = patches, 1, 1
        return rows


class CompiledImageClassifier(Model):
    kind = "classify"
    Output = Vectors

    def __init__(self, reader: PatchReader, scorer: Scorer, version: str, programs: Programs) -> None:
        self.version, self._reader, self._scorer = version, reader, scorer
        self.in_engine = recipe(PatchEncoder, programs.recipe)

    async def prepare(self, request: ClassifyRequest, caller: Caller) -> Prepared:
        framing = framing_of(picture := await _picture_in(request), processor := self._reader.processor)
        lease = Lease(2 * len(picture.file) + 12 * framing.size[0] * framing.size[1])

        async def finish(outputs: list[Vectors], _: Usage) -> AsyncIterator[list[Classification]]:
            yield await self._scorer.classify(np.frombuffer(outputs[0].values, "<f4")[None], request.top_k)

        def prepared(rows: NDArray[np.float32]) -> Prepared:
            return Prepared(pack(PatchRows(rows)), pixel_tokens(*framing.size), finish=finish, lease=lease)

        await caller.foresee(prepared(np.zeros((0, 0), np.float32)))
        values = await pixel_values(picture, processor, framing)
        return await in_background(lambda: prepared(self._reader.rows(values)))


async def _picture_in(request: ClassifyRequest) -> Picture:
    if request.inputs or not request.image:
        raise RequestError(f"{request.model} labels images; give image, and no input", param="input")
    return await open_picture(request.image)
