"""Finds a policy's inputs among a robot's own keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from substrate.api.openpi import messages
from substrate.backends.arrays import as_tensor
from substrate.core.acting import ActRequest
from substrate.core.errors import RequestError
from substrate.core.requests import Image
from substrate.core.tensors import Tensor
from substrate.ipc.parcels import remote
from substrate.tasks.act.cameras import short_name


@dataclass(frozen=True, slots=True)
class Keys:
    _given: dict[str, str]  # the robot's key for each input that does not go by the policy's name; a state has several
    _cameras: list[str]
    _renames: dict[str, str]

    @classmethod
    def of(cls, query: Mapping[str, str], cameras: Sequence[str], renames: Mapping[str, str]) -> Self:
        if len(given := {_plain(name): key for name, key in query.items()}) < len(query):
            raise RequestError("the URL gives one input twice, under two of its names")
        if unknown := given.keys() - {"prompt", "state", *cameras}:
            known = ", ".join(["budget_ms", "prompt", "state", *cameras])
            raise RequestError(f"the URL has {min(unknown)[:200]!r}; it takes {known}")
        return cls(given, list(cameras), dict(renames))

    def request(self, model: str, observation: Mapping[str, Any], robot: str) -> ActRequest:
        state = [
            messages.numbers(*self._find(observation, "state", key)) for key in self._given.get("state", "").split(",")
        ]
        if any(sum(size > 1 for size in part.shape) > 1 or part.size > 4096 for part in state):
            raise RequestError("the state must be one vector, without a history or a batch", param="state")
        cameras = {name: _image(*self._find(observation, name, self._given.get(name))) for name in self._cameras}
        task = messages.text(*self._find(observation, "prompt", self._given.get("prompt")))
        return ActRequest(
            model,
            task,
            np.concatenate([x.ravel() for x in state], dtype=float).tolist(),
            cameras,
            robot=robot,
            renamed=True,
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


def _image(value: Any, key: str) -> Image | Tensor:
    if isinstance(value, bytes):
        return Image(value)
    array = messages.numbers(value, key)
    return as_tensor(key, array[0] if array.ndim == 4 and len(array) == 1 else array)
