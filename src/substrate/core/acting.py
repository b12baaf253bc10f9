"""A robot's request for its next chunk of actions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from substrate.core.requests import Image, Request
from substrate.core.tensors import Tensor

Actions = list[list[float]]  # for each step of the chunk, in the robot's units

MAX_DELAY = 2**31 - 1
# What each reply repeats of its policy's interface.
PLAYBACK = "n_action_steps", "real_time_chunking", "max_delay", "temporal_ensemble_coeff"


@dataclass(frozen=True)
class ActRequest(Request[Actions]):
    kind = "act"
    images_param = "images"

    task: str
    state: Sequence[float]
    cameras: Mapping[str, Image | Tensor]
    seed: int | None = None
    noise: Sequence[Sequence[float]] | None = None
    robot: str | None = None
    renamed: bool = False  # the cameras go by the network's own names, so the checkpoint's renaming is not needed
    previous: Sequence[Sequence[float]] | None = None  # the last chunk's actions, from this observation's tick on
    delay: int = 0  # how many of those will have run when the answer comes

    @property
    def camera_or_robot(self) -> str | None:
        return self.robot

    @property
    def images(self) -> list[Image]:
        return [each for each in self.cameras.values() if isinstance(each, Image)]

    def with_images(self, change: Callable[[Image], Image]) -> Self:
        return replace(
            self, cameras={name: change(x) if isinstance(x, Image) else x for name, x in self.cameras.items()}
        )
