"""A step on the GPU, and a run of steps of decoding that a thread keeps going."""

import ctypes
from array import array
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from substrate.backends.contract import SampledToken, Span, TokenFeed
from substrate.backends.cuda.resident import Resident
from substrate.backends.packing import SAMPLED_BYTES, read_sampled
from substrate.compiler import layout
from substrate.compiler.cuda.formats import stride_of


class CudaStep:
    """Keeps alive all that its kernels may touch."""

    def __init__(self, resident: Resident, spans: Sequence[Span], words: bytearray) -> None:
        self.busy_ms, self.has_begun = 0.0, False
        self.on_progress: Callable[[], None] = lambda: None
        self._resident, self._plan, self._spans = resident, resident.plan, spans
        self._adapters = [getattr(span.adapter, "copies", None) for span in spans]
        self._step = step = layout.Step.from_buffer(words)
        outputs = self._plan.output_rows(step.row_count, step.span_count, step.request_count)
        self._shape = outputs, stride_of(self._plan.output) if self._plan.output else 0
        result_bytes = outputs * (SAMPLED_BYTES if self._plan.limits.decodes else 4 * self._shape[1])
        self._send, self._landing = resident.sender(spans, words, result_bytes)
        self._results: list[bytes] = []  # of each whole step
        self._hidden: NDArray[np.float32] | None = None

    def begin(self) -> None:
        self.has_begun, self._mark = True, self._resident.gpu.stopwatch()
        self._send()
        self._wait = self._mark()

    def finish(self, tell: Callable[[], object]) -> None:
        """Waits for its end, so it runs in a thread. `tell` has the event loop call `on_progress`."""
        self.busy_ms = self._wait()
        self._results.append(self._landing.tobytes())
        self._hidden = self._resident.hidden(self._step.row_count)

    def stop(self) -> None:
        """Nothing interrupts a graph."""

    def sampled(self, step: int = 0) -> list[SampledToken]:
        written = (layout.SampledToken * self._step.request_count).from_buffer_copy(self._results[step])
        return read_sampled(written, self._spans, self._plan.width)

    def output(self) -> NDArray[np.float32]:
        """A decoder's logits last only until its next step."""
        count = self._shape[0] * self._shape[1]
        rows = self._resident.output[: 4 * count].cpu().numpy() if self._plan.limits.decodes else self._results[0]
        return np.frombuffer(rows, np.float32).reshape(self._shape)[:, : self._plan.width].copy()

    def hidden(self) -> NDArray[np.float32] | None:
        return self._hidden

    def free(self) -> None:
        """It has no scratch of its own."""


class RepeatedCudaStep(CudaStep):
    """It follows the rules of compiler/kernels/repeat.h. Each step is sent before the event loop hears of the last."""

    def __init__(
        self, resident: Resident, spans: Sequence[Span], words: bytearray, feeds: Sequence[TokenFeed], repeats: int
    ) -> None:
        super().__init__(resident, spans, words)
        self._feeds, self._repeats, self._is_watched = feeds, repeats, any(feed.is_watched for feed in feeds)
        self._uniforms = np.array([feed.uniforms[:repeats] for feed in feeds], np.float32).T
        self._histories = [bytearray(array("i", feed.history)) for feed in feeds]

        def field(start: int, structure: type, name: str, kind: type = np.int32) -> NDArray[np.int32]:
            """Of each element of one of the step's lists."""
            offset, size = getattr(structure, name).offset, ctypes.sizeof(structure)
            return np.ndarray(len(spans), kind, words, start + offset, (size,))

        self._tokens = np.frombuffer(words, np.int32, len(spans), self._step.tokens)
        self._positions = field(self._step.spans, layout.Span, "position")
        self._uniform = field(self._step.requests, layout.SampleRequest, "uniform", np.float32)

    @property
    def steps(self) -> int:
        return len(self._results)

    def stop(self) -> None:
        self._repeats = 0

    def finish(self, tell: Callable[[], object]) -> None:
        while True:
            super().finish(tell)
            tokens = self._landing.view(np.int32)[:: SAMPLED_BYTES // 4]
            if self.steps > self._repeats or not all(map(_goes_on, self._feeds, self._histories, tokens.tolist())):
                return
            self._tokens[:], self._uniform[:] = tokens, self._uniforms[self.steps - 1]
            self._positions += 1
            self._send()
            self._wait = self._mark()
            if self._is_watched:
                tell()


def _goes_on(feed: TokenFeed, history: bytearray, token: int) -> bool:
    if token < 0 or token in feed.ends:
        return False
    if not feed.match:
        return True
    history += array("i", [token])
    return history.find(history[-4 * feed.match :], 0, -4) < 0
