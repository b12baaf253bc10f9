"""/v1/act"""

import contextlib
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.calls import CallParameters
from substrate.api.http.bodies import read_call
from substrate.api.http.context import GATE, models_for
from substrate.api.http.replies import json_response
from substrate.api.images import RawImage
from substrate.core.acting import MAX_DELAY, PLAYBACK, Actions, ActRequest
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.requests import Image, Usage
from substrate.core.tensors import Tensor, TensorSpec
from substrate.frontend.call import Call

MAX_CAMERAS = 64


class ActParameters(CallParameters, kw_only=True):
    task: str = ""  # some policies take none
    state: list[float | None]  # JSON has no NaN, and most encoders write null for it
    images: Annotated[dict[str, str | RawImage], Meta(max_length=MAX_CAMERAS)]
    seed: int | None = None
    noise: list[list[float]] | None = None
    robot: Annotated[str, Meta(max_length=200)] | None = None
    previous: list[list[float]] | None = None
    delay: Annotated[int, Meta(ge=0, le=MAX_DELAY)] | None = None

    def to_request(self) -> ActRequest:
        if self.seed is not None and self.noise is not None:
            raise RequestError("give a seed or the noise itself, not both", param="seed")
        cameras = {name: _image(name, each) for name, each in self.images.items()}
        state = [float("nan") if value is None else value for value in self.state]
        options = self.seed, self.noise, self.robot or None
        return ActRequest(
            self.model, self.task, state, cameras, *options, previous=self.previous or None, delay=self.delay or 0
        )


class ActReply(msgspec.Struct):
    """After `usage` comes how the policy's chunks are meant to be run."""

    model: str
    actions: Actions
    usage: Usage
    n_action_steps: int | None = None
    real_time_chunking: bool = False
    max_delay: int | None = None
    temporal_ensemble_coeff: float | None = None


async def act(http: web.Request, call: Call[Any]) -> web.Response:
    body, request = await read_call(http, call, ActParameters)
    actions = await http.app[GATE].result(call, request, call.read_budget(body.budget_ms))
    reply = ActReply(body.model, actions, call.usage)
    with contextlib.suppress(SubstrateError):  # the model may have been removed meanwhile
        interface = models_for(http).find(body.model).interface or {}
        reply = msgspec.structs.replace(reply, **{name: interface[name] for name in PLAYBACK if name in interface})
    return json_response(reply)


def _image(name: str, given: str | RawImage) -> Image | Tensor:
    if isinstance(given, str):
        return Image(given)
    return Tensor(TensorSpec(name, "UINT8", given.shape), memoryview(given.data)) if given.shape else Image(given.data)
