"""Finds a policy's inputs among a robot's own keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from substrate.api.openpi import messages
from substrate.backends.arrays import as_tensor
from substrate.core.acting import MAX_DELAY, Actions, ActRequest
from substrate.core.errors import RequestError
from substrate.core.requests import Image
from substrate.core.tensors import Tensor
from substrate.ipc.parcels import remote
from substrate.tasks.act.cameras import short_name

_INPUTS = "prompt", "state", "previous", "delay"
_MAX_PREVIOUS = 2**16  # numbers


@dataclass(frozen=True, slots=True)
class Keys:
    _given: dict[str, str]  # the robot's key for each input that does not go by the policy's name; a state has several
    _cameras: list[str]
    _renames: dict[str, str]
    _needs_task: bool

    @classmethod
    def of(
        cls, query: Mapping[str, str], cameras: Sequence[str], renames: Mapping[str, str], needs_task: bool = True
    ) -> Self:
        if len(given := {_plain(name): key for name, key in query.items()}) < len(query):
            raise RequestError("the URL gives one input twice, under two of its names")
        if unknown := given.keys() - {*_INPUTS, *cameras}:
            known = ", ".join(["budget_ms", *_INPUTS, *cameras])
            raise RequestError(f"the URL has {min(unknown)[:200]!r}; it takes {known}")
        return cls(given, list(cameras), dict(renames), needs_task)

    def request(self, model: str, observation: Mapping[str, Any], robot: str) -> ActRequest:
        state = [
            messages.numbers(*self._find(observation, "state", key)) for key in self._given.get("state", "").split(",")
        ]
        if any(sum(size > 1 for size in part.shape) > 1 or part.size > 4096 for part in state):
            raise RequestError("the state must be one vector, without a history or a batch", param="state")
        cameras = {name: _image(*self._find(observation, name, self._given.get(name))) for name in self._cameras}
        task = messages.text(*self._find(observation, "prompt", self._given.get("prompt"))) if self._needs_task else ""
        return ActRequest(
            model,
            task,
            np.concatenate([x.ravel() for x in state], dtype=float).tolist(),
            cameras,
            robot=robot,
            renamed=True,
            previous=_previous(observation, self._given.get("previous", "previous")),
            delay=_delay(observation, self._given.get("delay", "delay")),
        )

    def _find(self, observation: Mapping[str, Any], name: str, key: str | None) -> tuple[Any, str]:
        def matches(own: str) -> bool:
            plain = _plain(own)
            return own.replace("/", ".") == key.replace("/", ".") if key else self._renames.get(plain, plain) == name

        if len(found := list(filter(matches, observation))) == 1:
            return observation[found[0]], found[0]
        keys = ", ".join(list(found or observation)[:50])
        fault = f"several keys for {name!r}" if found else f"no {key or name!r}"
        raise RequestError(f"the observation has {fault}; put {name}=KEY in the URL, with one of: {keys}", param=name)


@remote
def read_frame(keys: Keys, model: str, frame: bytes, robot: str, most_values: int) -> ActRequest:
    return keys.request(model, messages.decode(frame, most_values), robot)


def _plain(key: str) -> str:
    name = short_name(key.replace("/", "."))
    return "prompt" if name == "task" else name


def _previous(observation: Mapping[str, Any], key: str) -> Actions | None:
    """A robot's first observation has none."""
    if (value := observation.get(key)) is None or not (array := messages.numbers(value, key)).size:
        return None
    if array.ndim != 2 or array.size > _MAX_PREVIOUS:
        raise RequestError(f"{key!r} must be the rest of the last chunk, as [steps, action_size]", param="previous")
    actions: Actions = array.astype(float).tolist()
    return actions


def _delay(observation: Mapping[str, Any], key: str) -> int:
    if (value := observation.get(key)) is None:
        return 0
    if (array := messages.numbers(value, key)).size != 1 or not 0 <= array.item() <= MAX_DELAY or array.item() % 1:
        raise RequestError(f"{key!r} must be a whole number of ticks, from 0 up", param="delay")
    return int(array.item())


def _image(value: Any, key: str) -> Image | Tensor:
    if isinstance(value, bytes):
        return Image(value)
    array = messages.numbers(value, key)
    return as_tensor(key, array[0] if array.ndim == 4 and len(array) == 1 else array)
