"""/v1/audio/speech"""

from typing import Any

from aiohttp import web

from substrate.api.calls import CallParameters
from substrate.frontend.call import Call


class SpeechParameters(CallParameters, kw_only=True):
    input: str


async def create(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    raise NotImplementedError
