"""A segmenter in the engine. A request is one step of the image encoder, and then some of the mask decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from substrate.backends.arrays import Carried, from_carried
from substrate.backends.onnx.messages import Feed
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.tensors import Tensor
from substrate.engine.contract import EngineModel, Job
from substrate.engine.onnx import Example, OnnxRunner, finite_arrays
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Demand
from substrate.ipc.parcels import Recipe, remote
from substrate.tasks.segment import masks
from substrate.tasks.segment.prompts import PROMPTS_PER_STEP, PromptBatch


@dataclass(frozen=True, slots=True)
class Scene:
    pixels: Carried
    steps: list[PromptBatch]
    is_whole: bool  # every mask in it is wanted, and not one for each prompt


@dataclass(frozen=True, slots=True)
class Found:
    candidates: list[masks.Candidate]
    is_last: bool


class Segmenting(Job):
    def __init__(self, encoder: OnnxRunner, decoder: OnnxRunner, scene: Scene, request: EngineRequest) -> None:
        self._encoder, self._decoder, self._request = encoder, decoder, request
        self._pixels, self._steps, self._is_whole_scene = from_carried(scene.pixels), scene.steps, scene.is_whole
        self._features: Sequence[Tensor] = ()

    def demand(self) -> Demand | None:
        if not self._steps:
            return None
        steps = self._steps[1:] if self._features else self._steps
        later = (self._decoder.encoder_task(max(each.count for each in steps), count=len(steps)),) if steps else ()
        task = self._decoder.encoder_task(self._steps[0].count) if self._features else self._encoder.encoder_task(1)
        return Demand(encoder_task=task, later=later)

    def feed(self) -> Feed:
        return Feed([*self._features, *self._steps[0].inputs] if self._features else self._pixels)

    def take(self, outputs: Sequence[Tensor]) -> None:
        if not self._features:
            self._features, self._pixels = outputs, []
            return
        ambiguous, found = self._steps.pop(0).ambiguous, []
        for logits, scores in zip(*finite_arrays(outputs), strict=True):
            found += (
                masks.sure_of(logits, scores) if self._is_whole_scene else [masks.best_of(logits, scores, ambiguous)]
            )
        self._request.emit(Found(found, is_last=not self._steps))


@remote
class MaskMaker(EngineModel):
    Inputs = Scene

    def __init__(self, programs: Recipe[Sequence[OnnxProgram]]) -> None:
        encoder, decoder = programs.make()
        self.signatures = encoder.signature, decoder.signature
        *features, points, labels = decoder.signature.inputs
        prompts = [
            Example([*features, replace(points, shape=(count, 2, 2)), replace(labels, shape=(count, 2))], count)
            for count in (1, PROMPTS_PER_STEP)
        ]
        self._encoder = OnnxRunner(encoder, [Example(encoder.signature.inputs, 1)])
        self._decoder = OnnxRunner(decoder, prompts)
        self.runners = self._encoder, self._decoder

    def jobs(self, inputs: Scene, request: EngineRequest) -> list[Segmenting]:
        if not inputs.steps:
            request.emit(Found([], is_last=True))
        return [Segmenting(self._encoder, self._decoder, inputs, request)]
