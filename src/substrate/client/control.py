"""Feeds a robot's control loop from chunks of actions, one action a tick, and never makes it wait."""

import math
import operator
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from substrate.client.calls import ActOptions, Chunk
from substrate.client.media import Media, snapshot
from substrate.client.synchronous import Client
from substrate.core.acting import Actions
from substrate.core.errors import BudgetError, RequestError, SubstrateError

T = TypeVar("T")

_FIRST_BUDGET_S = 10.0  # until a chunk has shown how long one lasts
_RETRY_S = 0.1
_LATENCIES = 5  # the longest of the last so many is expected of the next


@dataclass(frozen=True, slots=True)
class _Answer:
    observed_s: float  # its first action is for this moment
    chunk: Chunk

    @property
    def steps(self) -> int:
        """How many of its actions may run. The first is always past when it comes, so one alone would be of no use."""
        whole, chunk = len(self.chunk), self.chunk
        return whole if chunk.temporal_ensemble_coeff is not None else min(max(chunk.n_action_steps or whole, 2), whole)


class ControlLoop(Generic[T]):
    """Call `tick` `rate_hz` times a second, which must be the rate that the policy was trained at.

    `fallback` gives the robot's own action for a tick that has none from the service. With `real_time_chunking`, each
    chunk continues the last, if the policy can do that.
    """

    def __init__(
        self, client: Client, model: str, *, rate_hz: float, fallback: Callable[[], T], real_time_chunking: bool = True
    ) -> None:
        if not (0 < rate_hz < math.inf and callable(fallback)):
            raise ValueError("rate_hz must be above 0, and fallback a function of no arguments")
        self.served = False  # whether the last tick's action came from the service
        self.reason: str | None = None  # if not, why
        self._client, self._model, self._rate_hz, self._fallback = client, model, rate_hz, fallback
        self._continues = real_time_chunking
        self._task: str | None = ""
        self._asking: threading.Thread | None = None
        # The asking thread replaces these whole, so a tick needs no lock.
        self._answers: tuple[_Answer, ...] = ()  # the newest last; several only if they are ensembled
        self._latencies_s: tuple[float, ...] = ()
        self._failure: str | None = None  # of the last request
        self._mistake: Exception | None = None
        self._task_since_s = self._retry_at_s = self._needed_s = 0.0

    @property
    def max_rate_hz(self) -> float | None:
        """The highest rate at which a chunk would last twice the time that one now needs. None before the first."""
        answers, needs_s = self._answers, max(self._needed_s, *self._latencies_s, 1e-6)
        return answers[-1].steps / (2 * needs_s) if answers else None

    def tick(self, *, task: str | None = None, state: Iterable[float], images: Mapping[str, Media]) -> list[float] | T:
        """The action for this moment. The observation is used only if it is time to ask for a chunk, so none is ever
        queued. A mistake of the caller's, such as a missing camera, is raised by a later tick."""
        if mistake := self._mistake:
            self._mistake = None
            raise mistake
        idle = not (self._asking and self._asking.is_alive())  # before the answers are read, which its end replaces
        now_s, answers = time.monotonic(), self._answers
        if task != self._task:
            self._task, self._task_since_s = task, now_s
        live = [(each, step) for each in answers if (step := self._step_of(each, now_s)) is not None]
        budget_s = self._budget_s(answers[-1] if answers else None)
        if idle and now_s >= self._retry_at_s and (not live or self._is_time_to_ask(*live[-1], budget_s)):
            frames = {name: snapshot(image) for name, image in images.items()}  # a camera may reuse its buffer
            arguments = task, list(state), frames, self._continuation(*live[-1]) if live else {}, now_s, budget_s
            self._asking = threading.Thread(target=self._ask, args=arguments, name="substrate-control", daemon=True)
            self._asking.start()
        self.served, self.reason = bool(live), None if live else self._why(answers)
        if not live:
            return self._fallback()
        return _ensembled([each.chunk[step] for each, step in live], live[-1][0].chunk.temporal_ensemble_coeff or 0)

    def close(self) -> None:
        """Waits for the request in flight, for its budget at most."""
        if self._asking:
            self._asking.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step_of(self, answer: _Answer, now_s: float) -> int | None:
        """Which of its actions is due, if any is."""
        step = round((now_s - answer.observed_s) * self._rate_hz)
        return step if step < answer.steps and answer.observed_s >= self._task_since_s else None

    def _budget_s(self, newest: _Answer | None) -> float:
        """It asks this long before a chunk runs out: half way through, or sooner if the server has needed more."""
        lasts_s = newest.steps / self._rate_hz if newest else math.inf
        return min(max(lasts_s / 2 if newest else _FIRST_BUDGET_S, self._needed_s), lasts_s)

    def _is_time_to_ask(self, newest: _Answer, step: int, budget_s: float) -> bool:
        if newest.chunk.temporal_ensemble_coeff is not None:
            return step > 0
        return (newest.steps - step - 1) / self._rate_hz <= budget_s

    def _continuation(self, newest: _Answer, step: int) -> ActOptions:
        if not (self._continues and newest.chunk.real_time_chunking):
            return {}
        delay = min(math.ceil(max(self._latencies_s) * self._rate_hz), newest.steps - step, newest.chunk.max_delay)
        return {"previous": newest.chunk[step:], "delay": delay}

    def _why(self, answers: tuple[_Answer, ...]) -> str:
        has_come = answers and answers[-1].observed_s >= self._task_since_s
        reason = self._failure or ("the next chunk is late" if has_come else "the task's first chunk has not come yet")
        if (most_hz := self.max_rate_hz) and most_hz < self._rate_hz:
            return f"{reason}; the policy could hold {most_hz:.3g} Hz, and not {self._rate_hz:.3g}"
        return reason

    def _ask(
        self,
        task: str | None,
        state: list[float],
        images: dict[str, Media],
        options: ActOptions,
        observed_s: float,
        budget_s: float,
    ) -> None:
        def fallback() -> Actions:
            """It runs while the SDK handles the error."""
            if isinstance(error := sys.exception(), BudgetError) and error.predicted_ms:
                self._needed_s = min(error.predicted_ms / 1000, 60)
            self._failure = (
                error.message if isinstance(error, SubstrateError) else f"no answer came in {budget_s:.3g} s"
            )
            return []

        actions: Actions = []
        try:
            budget_ms = 1000 * budget_s
            actions = self._client.act(
                self._model, task, state, images, budget_ms=budget_ms, fallback=fallback, **options
            )
        except Exception as mistake:
            if options and isinstance(mistake, RequestError) and mistake.param in ("previous", "delay"):
                self._answers[-1].chunk.real_time_chunking = False  # the model was swapped for one that takes less
            else:
                self._mistake = mistake
        if actions:
            self._take(_Answer(observed_s, actions if isinstance(actions, Chunk) else Chunk(actions)))
        else:
            self._retry_at_s = time.monotonic() + _RETRY_S

    def _take(self, answer: _Answer) -> None:
        now_s, coefficient = time.monotonic(), answer.chunk.temporal_ensemble_coeff
        self._latencies_s = (*self._latencies_s, now_s - answer.observed_s)[-_LATENCIES:]
        alike = (each for each in self._answers if each.chunk.temporal_ensemble_coeff == coefficient is not None)
        self._answers = (*(each for each in alike if self._step_of(each, now_s) is not None), answer)
        self._needed_s, self._failure = 0.98 * self._needed_s, None


def _ensembled(predictions: Actions, coefficient: float) -> list[float]:
    """ACT's mean of what several chunks predict for one tick, in which the nth oldest weighs exp(-coefficient × n)."""
    heaviest = len(predictions) - 1 if coefficient < 0 else 0  # it weighs 1, so that nothing overflows
    total = sum(weights := [math.exp(-coefficient * (n - heaviest)) for n in range(len(predictions))])
    return [sum(map(operator.mul, weights, values)) / total for values in zip(*predictions, strict=True)]
