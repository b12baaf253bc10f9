"""A segmenter in the front end, which decodes the image, and enlarges the masks that are found in it."""

from collections.abc import AsyncIterator, Sequence

from substrate.backends.arrays import Carried, as_carried
from substrate.backends.onnx.messages import Signature
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.core.vision import Mask, SegmentRequest
from substrate.ipc.parcels import Recipe, pack, recipe
from substrate.tasks.contract import Caller, Model, Prepared, pixel_tokens
from substrate.tasks.media.pixels import PixelSettings
from substrate.tasks.resources import Lease, in_background
from substrate.tasks.segment import masks
from substrate.tasks.segment.job import Found, MaskMaker, Scene
from substrate.tasks.segment.prompts import read_prompts
from substrate.tasks.vision.model import open_picture

MAX_SIDE = 32_768  # enlarging a mask takes some kilobytes for each column


class Segmenter(Model):
    kind = "segment"
    Output = Found

    def __init__(self, settings: PixelSettings, version: str, programs: Recipe[Sequence[OnnxProgram]]) -> None:
        self.version, self._settings, self.in_engine = version, settings, recipe(MaskMaker, programs)

    def note_loaded(self, signatures: Sequence[Signature]) -> None:
        encoder, decoder = signatures
        self._side, self._feature_bytes = encoder.inputs[0].shape[1], 4 * sum(x.count for x in decoder.inputs[:-2])

    async def prepare(self, request: SegmentRequest, caller: Caller) -> Prepared:
        picture = await open_picture(request.image)
        if max(size := picture.size) > MAX_SIDE:
            message = f"the image has a side of {max(size):,} pixels; the limit for masks is {MAX_SIDE:,}"
            raise RequestError(message, code="invalid_image", param="image")
        steps, side = await in_background(read_prompts, request, *size, self._side), self._side
        lease, is_whole = Lease(2 * len(picture.file) + 3 * side**2 + self._feature_bytes), request.points_per_side > 0
        candidates: list[masks.Candidate] = []

        async def finish(outputs: list[Found], usage: Usage) -> AsyncIterator[list[Mask]]:
            lease.grow(sum(each.logits.nbytes for found in outputs for each in found.candidates))
            candidates.extend(each for found in outputs for each in found.candidates)
            if outputs[-1].is_last:
                kept = await in_background(masks.distinct, candidates) if is_whole else candidates
                usage.output_tokens = len(kept)
                yield [await in_background(masks.enlarged, each, *size) for each in kept]

        def prepared(pixels: Carried) -> Prepared:
            tokens = pixel_tokens(side, side) if steps else 0
            return Prepared(pack(Scene(pixels, steps, is_whole)), tokens, finish=finish, lease=lease)

        if not steps:
            return prepared([])
        await caller.foresee(prepared([]))
        return await in_background(prepared, as_carried(await self._settings.inputs(picture, (side, side))))
