"""A voice in the engine. Each sentence is one step, which is due before the sound that has been sent runs out."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from substrate.backends.arrays import as_tensor
from substrate.backends.onnx.messages import Feed, Signature
from substrate.backends.onnx.program import OnnxProgram
from substrate.core.clock import now_ms
from substrate.core.errors import SetupError
from substrate.core.tensors import Tensor
from substrate.engine.contract import EngineModel, Job
from substrate.engine.onnx import OnnxRunner, finite_arrays
from substrate.engine.request import EngineRequest
from substrate.engine.scheduler.jobs import Demand
from substrate.ipc.parcels import Recipe, remote
from substrate.models.voices import VoiceConfig

TOKEN_MS = 20  # of sound, which counts as one output token
_ID_MS = 25.0  # of sound, at a length scale of 1. Voices are a little slower, so a pace from this is on the safe side
# A sentence is due so long before it is played, for its way to the caller and in case a short one precedes a long one.
_LEAD_MS = 2000.0
_FULL_SCALE = 32767
_LEAST_PEAK = 0.01  # anything quieter is noise, and is not brought to full scale


@dataclass(frozen=True, slots=True)
class Script:
    sentences: list[list[int]]  # the ids of their phonemes
    speaker: int | None  # of a voice that has several
    speed: float = 1.0  # at which it will be played


class Speaking(Job):
    def __init__(self, script: Script, config: VoiceConfig, runner: OnnxRunner, request: EngineRequest) -> None:
        self._script, self._config, self._runner, self._request = script, config, runner, request
        self._sentences = deque(script.sentences)
        self._usual_ids = round(fmean(map(len, script.sentences[1:] or [[]])))  # of the later sentences
        self._sound_ends_ms = 0.0
        self._due_ms: float | None = None

    @property
    def pace_ms(self) -> float | None:
        return self._usual_ids * _ID_MS * self._config.inference.length_scale / self._script.speed or None

    def demand(self) -> Demand | None:
        if not self._sentences:
            return None
        task, usual = self._runner.encoder_task(len(self._sentences[0])), self._runner.encoder_task(self._usual_ids)
        return Demand(encoder_task=task, each_output=usual, due_ms=self._due_ms)

    def feed(self) -> Feed:
        ids, scales, speaker = self._sentences[0], self._config.inference, self._script.speaker
        tensors = [
            as_tensor("input", np.array([ids], np.int64)),
            as_tensor("input_lengths", np.array([len(ids)], np.int64)),
            as_tensor("scales", np.array([scales.noise_scale, scales.length_scale, scales.noise_w], np.float32)),
        ]
        return Feed(tensors if speaker is None else [*tensors, as_tensor("sid", np.array([speaker], np.int64))])

    def take(self, outputs: Sequence[Tensor]) -> None:
        samples, now = _at_full_scale(finite_arrays(outputs[:1])[0].ravel()), now_ms()
        self._sentences.popleft()
        lasts_ms = 1000 * len(samples) / self._config.audio.sample_rate / self._script.speed
        self._sound_ends_ms = max(self._sound_ends_ms, now) + lasts_ms
        self._due_ms = self._sound_ends_ms - min(_LEAD_MS, (self._sound_ends_ms - now) / 2)
        self._request.usage.output_tokens += round(lasts_ms / TOKEN_MS)
        self._request.emit(samples, size=samples.nbytes)


def _at_full_scale(sound: NDArray[np.float32]) -> NDArray[np.int16]:
    peak = max(float(np.abs(sound).max(initial=0)), _LEAST_PEAK)
    return (sound * (_FULL_SCALE / peak)).astype(np.int16)


class _VoiceRunner(OnnxRunner):
    """A voice's time depends on the values of its inputs, so it is measured on real phonemes."""

    def __init__(self, program: OnnxProgram, config: VoiceConfig, samples: list[Script]) -> None:
        super().__init__(program, ())
        self._config, self._samples = config, samples

    def probes(self) -> list[Job]:
        return [Speaking(script, self._config, self, EngineRequest()) for script in self._samples]

    def usual_probe(self) -> Job:
        return self.probes()[0]


@remote
class Synthesizer(EngineModel):
    Inputs = Script

    def __init__(self, programs: Recipe[Sequence[OnnxProgram]], config: VoiceConfig, samples: list[Script]) -> None:
        """It is measured on the `samples`, of one sentence each, the shortest first."""
        (program,) = programs.make()
        _check(program.signature, config)
        self._runner, self._config = _VoiceRunner(program, config, samples), config
        self.runners, self.signatures = (self._runner,), (program.signature,)

    def jobs(self, inputs: Script, request: EngineRequest) -> list[Speaking]:
        return [Speaking(inputs, self._config, self._runner, request)]


def _check(signature: Signature, config: VoiceConfig) -> None:
    wanted = {"input": "INT64", "input_lengths": "INT64", "scales": "FP32"}
    wanted |= {"sid": "INT64"} if config.num_speakers > 1 else {}
    if {x.name: x.datatype for x in signature.inputs} != wanted or signature.outputs[0].datatype != "FP32":
        raise SetupError(
            f"by its .onnx.json, this voice should take {', '.join(wanted)} and give FP32; its file takes "
            f"{', '.join(map(str, signature.inputs))} and gives {signature.outputs[0]}"
        )
