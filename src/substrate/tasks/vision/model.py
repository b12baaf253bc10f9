"""An ONNX model of one image in the front end, which decodes the image. Each kind of work reads its own outputs."""

import math
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from substrate.backends.arrays import Carried, as_carried, as_tensor, from_carried
from substrate.backends.onnx.messages import Signature
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.errors import SubstrateError
from substrate.core.requests import Image, Usage
from substrate.core.tensors import DATATYPES, Tensor
from substrate.engine.onnx import finite_arrays
from substrate.ipc.parcels import Recipe, pack, recipe
from substrate.models.processors import Framing, ImageProcessor
from substrate.tasks.contract import Caller, Model, Prepared, pixel_tokens
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.pixels import byte_inputs, framing_of, pixel_values
from substrate.tasks.resources import Lease, in_background
from substrate.tasks.tensors.job import OnnxInputs
from substrate.tasks.vision.job import OnnxImageEncoder
from substrate.tasks.vision.signatures import inputs_for, outputs_for, takes_bytes

USUAL_IMAGE = 640, 480
_SMALL_VALUES = 2**18  # copying these takes less time than handing them to a thread and back would


@dataclass(frozen=True, slots=True)
class ImageOutputs:
    """What a model made of an image."""

    outputs: list[NDArray[Any]]
    size: tuple[int, int]  # the image's own width and height
    framing: Framing


class OnnxImageModel(Model):
    Output = Carried
    outputs: ClassVar[tuple[str, ...]]
    answer_bytes: ClassVar[int] = 0  # for each pixel of the image

    def __init__(self, processor: ImageProcessor, version: str, programs: Recipe[Sequence[OnnxProgram]]) -> None:
        self.version, self._processor, usual = version, processor, processor.framing(*USUAL_IMAGE).size
        self.in_engine = recipe(OnnxImageEncoder, programs, usual, bool(processor.fixed_size), self.outputs)
        self.files: object = None  # which last for as long as something refers to them

    def note_loaded(self, signatures: Sequence[Signature]) -> None:
        (self._signature,) = signatures

    async def prepare(self, request: Any, caller: Caller) -> Prepared:
        picture = await self.open(request)
        framing, size = framing_of(picture, self._processor), picture.size
        pixels, outputs = math.prod(framing.size), outputs_for(self._signature, self.outputs)
        lease = Lease(2 * len(picture.file) + 12 * pixels + self.answer_bytes * math.prod(size))

        async def finish(carried: list[Carried], usage: Usage) -> AsyncIterator[Any]:
            yield await self.read(request, ImageOutputs(finite_arrays(from_carried(*carried)), size, framing), usage)

        def prepared(tensors: Sequence[Tensor]) -> Prepared:
            inputs = pack(OnnxInputs(as_carried(tensors), pixels, outputs=outputs))
            return Prepared(inputs, pixel_tokens(*framing.size), finish=finish, lease=lease)

        await caller.foresee(prepared([]))
        tensors = await self._inputs(picture, framing)
        return prepared(tensors) if 3 * pixels < _SMALL_VALUES else await in_background(prepared, tensors)

    async def open(self, request: Any) -> Picture:
        return await open_picture(request.image)

    @abstractmethod
    async def read(self, request: Any, result: ImageOutputs, usage: Usage) -> Any:
        """The request's one event."""

    async def _inputs(self, picture: Picture, framing: Framing) -> list[Tensor]:
        processor = self._processor
        if takes_bytes(self._signature):
            means, deviations = ([x / 255 for x in each] for each in processor.levels)
            return byte_inputs(await picture.resized(framing.size, Resampling(processor.resample)), means, deviations)
        image, *masks = inputs_for(self._signature, *framing.size)
        values = (await pixel_values(picture, processor, framing))[None].astype(DATATYPES[image.datatype], copy=False)
        ones = (as_tensor(mask.name, np.ones(mask.shape, DATATYPES[mask.datatype])) for mask in masks)
        return [as_tensor(image.name, values), *ones]


async def open_picture(image: Image) -> Picture:
    return await in_background(Picture, image.source, "the image", "image")


def misshapen(result: ImageOutputs, wanted: str) -> SubstrateError:
    shapes = " and ".join(str(list(array.shape)) for array in result.outputs)
    return SubstrateError(f"the model's ONNX file gave {shapes}, and its config implies {wanted}")
