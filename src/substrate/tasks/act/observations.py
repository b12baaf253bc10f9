"""Checks an observation against the checkpoint, and gives actions the robot's units. Nothing is ever guessed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.core.acting import Actions, ActRequest
from substrate.core.errors import RequestError, SetupError, SubstrateError
from substrate.models.policies import ACTION, ENVIRONMENT, STATE, PolicyConfig
from substrate.tasks.act.cameras import CameraImage, short_name
from substrate.tasks.act.chunking import Floats
from substrate.tasks.act.processing import Processing

LARGEST = 1e12  # of a normalised value: the squares of many such stay finite in float32
_STILL = 1e-7  # the spread of a joint that never moved in the training data


class ObservationReader:
    """What all policies do alike. A request's state is the robot's, and then the environment's if there is one."""

    def __init__(
        self, config: PolicyConfig, processing: Processing, cameras: list[str], states: Mapping[str, int]
    ) -> None:
        self.cameras, self.state_size = list(map(short_name, cameras)), sum(states.values())
        self.action_size, self.chunk_size = config.size_of(ACTION), config.chunk_size
        self.renames = {short_name(old): short_name(new) for old, new in processing.renames.items()}
        self.camera_units = [processing.units(camera, 3) for camera in cameras]
        self._states = [(processing.units(name, size), size) for name, size in states.items()]
        self._action = processing.units(ACTION, self.action_size)
        self._relative = np.flatnonzero(processing.relative_joints(self.action_size))
        if self._relative.max(initial=-1) >= states.get(STATE, 0):
            raise SetupError(f"{processing.owner}: its actions are relative to a state that has fewer values")
        # Other statistics give other actions, so they are part of the model's version.
        units = *(each for each, _ in self._states), self._action, *self.camera_units
        self.digest = b"".join(np.float64(x).tobytes() for each in units for x in (each.middle, each.spread))
        self.interface: dict[str, Any] = {
            "policy_type": processing.policy_type,
            "cameras": self.cameras,
            "camera_shapes": {short_name(name): list(config.input_features[name].shape[1:]) for name in cameras},
            "state_size": self.state_size,
            "environment_state_size": states.get(ENVIRONMENT, 0),
            "action_size": self.action_size,
            "chunk_size": config.chunk_size,
            "n_action_steps": min(config.n_action_steps, config.chunk_size),
            "needs_task": False,
            "real_time_chunking": False,
            "temporal_ensemble_coeff": None,
        }

    def actions(self, normalised: Floats, state: Sequence[float]) -> Actions:
        actions = self._action.restored(normalised[:, : self.action_size]) + self._origin(state)
        if not np.abs(actions).max() <= np.finfo(np.float32).max:
            raise SubstrateError("the policy's actions are not finite; its weights or statistics may be damaged")
        chunk: Actions = actions.astype(np.float32).tolist()
        return chunk

    def frames(self, request: ActRequest) -> list[CameraImage]:
        """In the checkpoint's order."""
        names = [name if request.renamed else self.renames.get(name, name) for name in map(short_name, request.cameras)]
        known = f"the policy's cameras are {', '.join(self.cameras) or 'none'}"
        for name in self.cameras:
            if (count := names.count(name)) != 1:
                fault = "is given twice" if count else "is missing"
                raise RequestError(f"camera {name!r} {fault}; {known}", param=f"images.{name}")
        if unknown := set(names).difference(self.cameras):
            raise RequestError(f"there is no camera {min(unknown)[:200]!r}; {known}", param="images")
        given = dict(zip(names, request.cameras.values(), strict=True))
        return [CameraImage(name, given[name]) for name in self.cameras]

    def states(self, state: Sequence[float]) -> list[Floats]:
        """Normalised."""
        if len(state) != self.state_size:
            own = self.interface["environment_state_size"]
            takes = f"{self.state_size}" + f", of which the last {own} are the environment's" * bool(own)
            raise RequestError(f"the state has {len(state)} values, and the policy takes {takes}", param="state")
        values, parts = iter(state), []
        with np.errstate(all="ignore"):
            for units, size in self._states:
                parts.append(units.normalised(np.fromiter(values, np.float64, size)))
        if not (usable := np.abs(np.concatenate([[], *parts])) < LARGEST).all():
            message = f"value {usable.argmin()} of the state is not finite, or is absurdly far from the training data"
            raise RequestError(message, param="state")
        return parts

    def previous(self, request: ActRequest) -> Floats:
        """The actions that the chunk continues, as the network would have given them."""
        rows = [] if request.previous is None else request.previous
        if len(rows) and not self.interface["real_time_chunking"]:
            raise RequestError("this policy has no real-time chunking, so leave out previous", param="previous")
        if len(rows) > self.chunk_size or any(len(row) != self.action_size for row in rows):
            message = f"previous must be up to {self.chunk_size} actions of {self.action_size} numbers each"
            raise RequestError(message, param="previous")
        if not 0 <= request.delay <= len(rows):
            raise RequestError(f"delay must be from 0 to the {len(rows)} actions of previous", param="delay")
        given = np.array(rows, np.float64).reshape(-1, self.action_size)
        with np.errstate(all="ignore"):  # a still joint's rounding error would grow large enough to move the others
            normalised = self._action.normalised(given - self._origin(request.state))
            normalised = np.where(np.abs(self._action.spread) < _STILL, np.float32(self._action.level), normalised)
        if not (np.isfinite(given) & (np.abs(normalised) < LARGEST)).all():
            message = "previous has a value that is not finite, or is absurdly far from the training data"
            raise RequestError(message, param="previous")
        return normalised

    def _origin(self, state: Sequence[float]) -> NDArray[np.float64]:
        """What the network's actions are counted from."""
        origin = np.zeros(self.action_size)
        origin[self._relative] = np.array(state)[self._relative]
        return origin
