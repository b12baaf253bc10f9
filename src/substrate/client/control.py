"""Feeds a robot's control loop from chunks of actions, one action a tick, and never makes it wait."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from substrate.client.media import Media, snapshot
from substrate.client.synchronous import Client
from substrate.core.acting import Actions
from substrate.core.errors import BudgetError

T = TypeVar("T")

_FIRST_BUDGET_S = 10.0  # until a chunk has shown how long one lasts
_RETRY_S = 0.1


@dataclass(frozen=True, slots=True)
class _Chunk:
    observed_s: float  # its first action is for this moment
    actions: Actions


class ControlLoop(Generic[T]):
    """Call `tick` `rate_hz` times a second, which must be the rate that the policy was trained at.

    `fallback` gives the robot's own action for a tick that has none from the service.
    """

    def __init__(self, client: Client, model: str, *, rate_hz: float, fallback: Callable[[], T]) -> None:
        if not (0 < rate_hz < math.inf and callable(fallback)):
            raise ValueError("rate_hz must be above 0, and fallback a function of no arguments")
        self.served = False  # whether the last tick's action came from the service
        self._client, self._model, self._rate_hz, self._fallback = client, model, rate_hz, fallback
        self._task, self._task_since_s = "", 0.0
        self._chunk: _Chunk | None = None
        self._asking: threading.Thread | None = None
        self._mistake: Exception | None = None
        self._retry_at_s = self._needed_s = 0.0

    def tick(self, *, task: str, state: Iterable[float], images: Mapping[str, Media]) -> list[float] | T:
        """The action for this moment. The observation is used only if it is time to ask for a chunk, so none is ever
        queued. A mistake of the caller's, such as a missing camera, is raised by a later tick."""
        if mistake := self._mistake:
            self._mistake = None
            raise mistake
        idle = not (self._asking and self._asking.is_alive())  # before the chunk is read, which its end replaces
        now_s, chunk = time.monotonic(), self._chunk
        if task != self._task:
            self._task, self._task_since_s = task, now_s
        left = (
            chunk.actions[round((now_s - chunk.observed_s) * self._rate_hz) :]
            if chunk and chunk.observed_s >= self._task_since_s
            else []
        )
        budget_s = self._budget_s(chunk)
        if idle and now_s >= self._retry_at_s and (len(left) - 1) / self._rate_hz <= budget_s:
            frames = {name: snapshot(image) for name, image in images.items()}  # a camera may reuse its buffer
            arguments = task, list(state), frames, now_s, budget_s
            self._asking = threading.Thread(target=self._ask, args=arguments, name="substrate-control", daemon=True)
            self._asking.start()
        self.served = bool(left)
        return list(left[0]) if left else self._fallback()

    def close(self) -> None:
        """Waits for the request in flight, for its budget at most."""
        if self._asking:
            self._asking.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _budget_s(self, chunk: _Chunk | None) -> float:
        """It asks this long before a chunk runs out: half way through, or sooner if the server has needed more."""
        lasts_s = len(chunk.actions) / self._rate_hz if chunk else math.inf
        return min(max(lasts_s / 2 if chunk else _FIRST_BUDGET_S, self._needed_s), lasts_s)

    def _ask(self, task: str, state: list[float], images: dict[str, Media], observed_s: float, budget_s: float) -> None:
        def fallback() -> Actions:
            """It runs while the SDK handles the error."""
            if isinstance(error := sys.exception(), BudgetError) and error.predicted_ms:
                self._needed_s = min(error.predicted_ms / 1000, 60)
            return []

        actions: Actions = []
        try:
            actions = self._client.act(self._model, task, state, images, budget_ms=1000 * budget_s, fallback=fallback)
        except Exception as mistake:
            self._mistake = mistake
        if actions:
            self._chunk, self._needed_s = _Chunk(observed_s, actions), 0.98 * self._needed_s
        else:
            self._retry_at_s = time.monotonic() + _RETRY_S
