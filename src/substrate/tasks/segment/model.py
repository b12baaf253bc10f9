"""A segmenter, as the node sees it. A request is one step of the image encoder, and then some of the mask decoder."""

from collections.abc import Sequence
from dataclasses import replace

from substrate.backends.onnx.messages import Feed
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.errors import RequestError
from substrate.core.requests import Kind, Usage
from substrate.core.tensors import Tensor
from substrate.core.vision import Mask, SegmentRequest
from substrate.engine.contract import Job
from substrate.engine.onnx import Example, OnnxRunner, finite_arrays
from substrate.engine.scheduler.jobs import Demand
from substrate.tasks.contract import Caller, pixel_tokens
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.pixels import PixelSettings, pixel_specs
from substrate.tasks.media.resources import Lease, in_background
from substrate.tasks.segment import masks
from substrate.tasks.segment.prompts import PROMPTS_PER_STEP, Prompts, read_prompts

MAX_SIDE = 32_768  # enlarging a mask takes some kilobytes for each column


class Segmenting(Job):
    def __init__(
        self, encoder: OnnxRunner, decoder: OnnxRunner, steps: list[Prompts], whole_scene: bool, lease: Lease
    ) -> None:
        self.pixels: list[Tensor] = []
        self._encoder, self._decoder, self._steps, self._whole_scene = encoder, decoder, steps, whole_scene
        self._features: Sequence[Tensor] = ()
        self._found: list[masks.Candidate] = []
        self._lease = lease

    def demand(self) -> Demand | None:
        if not self._steps:
            return None
        steps = self._steps[1:] if self._features else self._steps
        later = (self._decoder.encoder_task(max(each.count for each in steps), count=len(steps)),) if steps else ()
        encoder_task = (
            self._decoder.encoder_task(self._steps[0].count) if self._features else self._encoder.encoder_task(1)
        )
        return Demand(encoder_task=encoder_task, later=later)

    def feed(self) -> Feed:
        return Feed([*self._features, *self._steps[0].inputs] if self._features else self.pixels)

    def take(self, outputs: Sequence[Tensor]) -> None:
        if not self._features:
            self._lease.grow(sum(len(tensor.data) for tensor in outputs))
            self._features, self.pixels = outputs, []
            return
        ambiguous = self._steps.pop(0).ambiguous
        for logits, scores in zip(*finite_arrays(outputs), strict=True):
            found = masks.sure_of(logits, scores) if self._whole_scene else [masks.best_of(logits, scores, ambiguous)]
            self._lease.grow(sum(each.logits.nbytes for each in found))
            self._found += found

    async def masks(self, width: int, height: int, usage: Usage) -> list[Mask]:
        found = await in_background(masks.distinct, self._found) if self._whole_scene else self._found
        usage.output_tokens = len(found)
        return [await in_background(masks.enlarged, each, width, height) for each in found]


class Segmenter:
    kind: Kind = "segment"
    context = 0

    def __init__(self, settings: PixelSettings, version: str, encoder: OnnxProgram, decoder: OnnxProgram) -> None:
        self.version, self._settings, self._side = version, settings, encoder.signature.inputs[0].shape[1]
        *features, points, labels = decoder.signature.inputs
        prompts = [
            Example([*features, replace(points, shape=(count, 2, 2)), replace(labels, shape=(count, 2))], count)
            for count in (1, PROMPTS_PER_STEP)
        ]
        self.runners = (
            OnnxRunner(encoder, [Example(pixel_specs(self._side, self._side), 1)]),
            OnnxRunner(decoder, prompts),
        )

    async def open(self, request: SegmentRequest, caller: Caller[list[Mask]]) -> list[Segmenting]:
        picture = await in_background(Picture, request.image.source, "the image", "image")
        if max(picture.size) > MAX_SIDE:
            message = f"the image has a side of {max(picture.size):,} pixels; the limit for masks is {MAX_SIDE:,}"
            raise RequestError(message, code="invalid_image", param="image")
        steps = await in_background(read_prompts, request, *picture.size, self._side)
        if not steps:
            caller.emit([])
            return []
        lease = Lease(2 * len(picture.file) + 3 * self._side**2)
        job = Segmenting(*self.runners, steps, request.points_per_side > 0, lease)
        caller.usage.input_tokens = pixel_tokens(self._side, self._side)
        caller.foresee([job])
        job.pixels = await in_background(self._settings.inputs, picture, (self._side, self._side), bulky=picture.bulky)
        caller.end_with(lambda: job.masks(*picture.size, caller.usage))
        return [job]
