"""What a robot and a policy agree on before the first observation, and that each observation is held to."""

import math
from dataclasses import dataclass
from typing import Any, Self

from substrate.api.lerobot.deployment import Deployment
from substrate.api.lerobot.messages import Feature, Floats, Observation, Opening, Rgb
from substrate.core.acting import Actions, ActRequest
from substrate.core.errors import RequestError
from substrate.registry.card import Card

ALIGNMENT = "chunk_alignment_v2"  # the client aligns and blends chunks itself, if its cursors are repeated to it
_STATE, _ENVIRONMENT, _IMAGES = "observation.state", "observation.environment_state", "observation.images."


@dataclass(frozen=True, slots=True)
class Contract:
    model: str
    version: str
    semantics: str
    modes: tuple[str, ...]
    chunk_size: int
    n_action_steps: int
    rtc_horizon: int
    trained_delay: int  # the longest, of a policy that was trained for real-time chunking
    interval_s: float
    features: tuple[Feature, ...]
    action: Feature

    @classmethod
    def of(cls, deployment: Deployment, card: Card) -> Self:
        """Raises if the operator's table does not fit the model."""

        def feature(name: str, shape: tuple[int, ...], dtype: str, kind: str, names: tuple[str, ...] = ()) -> Feature:
            semantics = deployment.feature_semantics.get(name, deployment.semantics)
            return Feature(name, shape, dtype, kind, names, semantics)

        def vector(name: str, key: str, names: tuple[str, ...], size: int) -> Feature:
            if len(names) != size:
                raise _incompatible(f"the deployment's {key} has {len(names)} names, and the policy takes {size}")
            return feature(name, (size,), "float32", "tensor", names)

        policy = card.interface
        assert policy
        shapes = dict(policy.get("camera_shapes", {})) | deployment.camera_shapes
        if wrong := set(shapes).symmetric_difference(policy["cameras"]):
            cameras = ", ".join(policy["cameras"])
            raise _incompatible(
                f"the deployment's camera_shapes is wrong about {min(wrong)!r}; the policy has {cameras}"
            )
        features = [feature(_IMAGES + camera, (*shapes[camera], 3), "uint8", "rgb") for camera in policy["cameras"]]
        if environment_size := policy.get("environment_state_size", 0):
            features.append(feature(_ENVIRONMENT, (environment_size,), "float32", "tensor"))
        if size := policy["state_size"] - environment_size:
            features.insert(0, vector(_STATE, "state_names", deployment.state_names or deployment.action_names, size))
        if policy.get("temporal_ensemble_coeff") is not None and not deployment.n_action_steps:
            advice = "give the deployment an n_action_steps to run its chunks without"
            raise RequestError(f"LeRobot's client cannot do this policy's ensembling; {advice}", code="unsupported")
        chunk_size = policy["chunk_size"]
        if (steps := deployment.n_action_steps or policy.get("n_action_steps", chunk_size)) > chunk_size:
            raise _incompatible(f"the deployment's n_action_steps is {steps}, and a chunk has {chunk_size} actions")
        trained_delay = policy.get("max_delay", 0) % chunk_size  # a guided one takes a whole chunk's
        rtc_mode = "rtc_trained" if trained_delay else "rtc_guided"
        return cls(
            card.name,
            card.version,
            deployment.semantics,
            ("chunk", rtc_mode) if policy.get("real_time_chunking") else ("chunk",),
            chunk_size,
            steps,
            policy.get("execution_horizon") or 0,
            trained_delay,
            1 / deployment.fps,
            tuple(features),
            vector("action", "action_names", deployment.action_names, policy["action_size"]),
        )

    @property
    def capabilities(self) -> dict[str, Any]:
        return {
            "modes": self.modes,
            "prediction_steps": self.chunk_size,
            "execution_steps": self.n_action_steps,
            "action_interval": self.interval_s,
            "features": self.features,
            "action_feature": self.action,
            "rtc_horizon": self.rtc_horizon,
            "training_max_delay": self.trained_delay,
            "language": False,
            "retains_session_state": False,
        }

    def check(self, opening: Opening) -> None:
        merges = ("append", "aligned") if opening.mode == "chunk" else ("append",)
        for what, is_supported in {
            f"that mode; it has {', '.join(self.modes)}": opening.mode in self.modes,
            "that encoding; it has raw, jpeg": opening.encoding in ("raw", "jpeg"),
            "those chunk_settings": opening.chunk_settings in [{"chunk_merge": each} for each in merges],
            "those required_capabilities": {*opening.required_capabilities} <= {ALIGNMENT},
        }.items():
            if not is_supported:
                raise RequestError(f"this deployment does not support {what}", code="unsupported")
        for name, agrees in {
            "expected_artifact": opening.expected_artifact in (None, self.version),
            "semantics": opening.semantics == self.semantics,
            "action_interval": math.isclose(opening.action_interval, self.interval_s, rel_tol=1e-6),
            "features": opening.features == self.features,
            "action_feature": opening.action_feature == self.action,
        }.items():
            if not agrees:
                raise _incompatible(f"the robot and the deployment differ in {name}")

    def request(self, seen: Observation, mode: str, robot: str) -> ActRequest:
        if wrong := {each.name for each in self.features}.symmetric_difference(seen.features):
            raise _incompatible(f"the feature {min(wrong)[:200]!r} is missing, or is not the deployment's")
        state, cameras = list[float](), {}
        for feature in self.features:
            if (given := seen.features[feature.name]).shape != feature.shape or given.dtype != feature.dtype:
                raise _incompatible(f"{feature.name} must be {feature.dtype} of the shape {list(feature.shape)}")
            if isinstance(given, Rgb):
                camera = feature.name.removeprefix(_IMAGES)
                cameras[camera] = given.image(camera)
            else:
                state += given.array("state").tolist()
        previous = None if mode == "chunk" else self._previous(seen.canonical_continuation)
        delay = min(seen.delay, len(previous or ()))  # the client's guess may reach past what it has left
        return ActRequest(
            self.model, seen.task, state, cameras, robot=robot, renamed=True, previous=previous, delay=delay
        )

    def answer(self, actions: Actions, mode: str) -> dict[str, Any]:
        """The client only sends `model_actions` back, and we guide by the robot's units, so they are in those too."""
        chunk = Floats.of(actions[: self.n_action_steps] if mode == "chunk" else actions)
        guides = None if mode == "chunk" else chunk
        return {"canonical_actions": chunk, "model_actions": guides, "execution_steps": chunk.shape[0]}

    def _previous(self, given: Floats | None) -> Actions | None:
        """As LeRobot's server does, it holds the last action up to the horizon."""
        if given is None:
            return None
        if given.shape[1:] != self.action.shape or given.shape[0] > self.chunk_size:
            message = f"the continuation must be up to {self.chunk_size} actions of {self.action.shape[0]} numbers"
            raise RequestError(message, param="previous")
        actions: Actions = given.array("previous").tolist()
        return actions + actions[-1:] * (min(self.rtc_horizon, self.chunk_size) - len(actions))


def _incompatible(message: str) -> RequestError:
    return RequestError(message, code="incompatible")
