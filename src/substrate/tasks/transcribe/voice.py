"""Silero's voice activity detector, in NumPy: the probability of speech in every 32 ms of a stream.

The weights in silero/ are the Silero Team's, unchanged from their package silero-vad 6.3, under the MIT licence there.
"""

from importlib.resources import files

import numpy as np
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

from substrate.tasks.transcribe.spectrogram import CHUNK, Floats, magnitudes

_CONTEXT = 64  # samples before a chunk that are heard with it
_SPAN, _STRIDE, _STATE = 256, 128, 128
_LEVEL_CHUNKS = 24  # the level is that of the loudest of the latest chunks
_USUAL_LEVEL, _FAINTEST_LEVEL = (0.03, 0.5), 1e-7  # as root mean squares


class _Weights:
    """Four convolutions over a chunk's four spectra, one LSTM cell from chunk to chunk, and a logistic output."""

    def __init__(self) -> None:
        weights = safetensors.numpy.load((files(__package__) / "silero/silero_vad_16k.safetensors").read_bytes())
        self.layers, length = [], 4
        for index, stride in enumerate((1, 2, 2, 1), 1):
            kernel, bias = weights[f"conv{index}.weight"], weights[f"conv{index}.bias"]
            self.layers.append((_as_matrix(kernel, length, stride), np.tile(bias, length := -(-length // stride))))
        # A sigmoid is (1 + tanh(x / 2)) / 2, so with three of the gates halved one tanh serves all four.
        halves = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), _STATE)
        self.from_input = weights["lstm_cell.weight_ih"].T * halves
        self.from_state = np.ascontiguousarray(weights["lstm_cell.weight_hh"].T * halves)
        self.gate_bias = (weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]) * halves
        self.gate_scale, self.gate_shift = halves, 1 - halves
        self.output, self.output_bias = weights["final_conv.weight"].ravel(), weights["final_conv.bias"]


def _as_matrix(kernel: Floats, length: int, stride: int) -> Floats:
    """A convolution of width 3 with a padding of 1, as one product over all of its few positions."""
    outputs, inputs, _ = kernel.shape
    centres = range(0, length, stride)
    matrix = np.zeros((length + 2, inputs, len(centres), outputs), np.float32)
    for index, centre in enumerate(centres):
        matrix[centre : centre + 3, :, index] = kernel.T
    return matrix[1:-1].reshape(length * inputs, -1)


_WEIGHTS = _Weights()


class VoiceDetector:
    """Follows one stream, whose samples may arrive in pieces of any size. It looks at none that come later.

    The network misses quiet speech, so each chunk is first brought to a usual level.
    """

    def __init__(self) -> None:
        self._silero = Silero()
        self._rest = np.zeros(_CONTEXT, np.float32)
        self._levels = np.zeros(_LEVEL_CHUNKS - 1, np.float32)

    def add(self, samples: Floats) -> Floats:
        """A probability for each chunk that these samples complete. They are at 16 kHz, from -1 to 1."""
        samples = np.concatenate([self._rest, samples], dtype=np.float32)
        self._rest = samples[(len(samples) - _CONTEXT) // CHUNK * CHUNK :].copy()
        if len(samples) < _CONTEXT + CHUNK:
            return np.zeros(0, np.float32)
        chunks = sliding_window_view(samples, _CONTEXT + CHUNK)[::CHUNK]
        levels = np.concatenate([self._levels, chunks.std(axis=1)])
        self._levels = levels[len(chunks) :]
        recent = np.maximum(sliding_window_view(levels, _LEVEL_CHUNKS).max(axis=1), _FAINTEST_LEVEL)
        return self._silero.hear(chunks * (recent.clip(*_USUAL_LEVEL) / recent)[:, None])

    def finish(self) -> Floats:
        """The probability of the last chunk, filled up with silence."""
        return self.add(np.zeros(_CONTEXT + CHUNK - len(self._rest), np.float32))


class Silero:
    """The network, with what it remembers of one stream."""

    def __init__(self) -> None:
        self._hidden, self._cell = np.zeros((2, _STATE), np.float32)

    def hear(self, chunks: Floats) -> Floats:
        """From [chunks, samples], where each chunk is led by the end of the one before, to a probability for each."""
        mirrored = np.concatenate([chunks, chunks[:, -2 : -2 - _CONTEXT : -1]], axis=1)
        x = magnitudes(sliding_window_view(mirrored, _SPAN, axis=1)[:, ::_STRIDE])
        for matrix, bias in _WEIGHTS.layers:
            x = np.maximum(x.reshape(len(chunks), -1) @ matrix + bias, 0)
        states = self._remember(x @ _WEIGHTS.from_input + _WEIGHTS.gate_bias)
        logits = np.maximum(states, 0) @ _WEIGHTS.output + _WEIGHTS.output_bias
        return np.asarray((1 + np.tanh(logits / 2)) / 2, np.float32)

    def _remember(self, inputs: Floats) -> Floats:
        """The LSTM. Its time goes into calls and not into arithmetic, so it works in place."""
        hidden, cell = self._hidden, self._cell
        states, gates = np.empty((len(inputs), _STATE), np.float32), np.empty(4 * _STATE, np.float32)
        admit, keep, candidate, show = gates.reshape(4, _STATE)
        for given, state in zip(inputs, states, strict=True):
            np.dot(hidden, _WEIGHTS.from_state, out=gates)
            gates += given
            np.tanh(gates, out=gates)
            gates *= _WEIGHTS.gate_scale
            gates += _WEIGHTS.gate_shift
            cell *= keep
            candidate *= admit
            cell += candidate
            hidden = np.tanh(cell, out=state)
            hidden *= show
        self._hidden = hidden.copy()
        return states
