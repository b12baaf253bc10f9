"""For a supervisor: should this process be restarted? For a load balancer: should it get requests?"""

from typing import Literal

from aiohttp import web
from msgspec import Struct

from substrate.api.http.context import GATE
from substrate.api.http.replies import json_response
from substrate.core.errors import UnavailableError


class Health(Struct):
    status: Literal["alive", "ready"]


async def alive(http: web.Request) -> web.Response:
    if fault := http.app[GATE].node.fault:
        raise UnavailableError(fault)
    return json_response(Health("alive"))


async def ready(http: web.Request) -> web.Response:
    if reason := http.app[GATE].dispatcher.unready:
        raise UnavailableError(reason, code="model_loading" if "loading its models" in reason else None)
    return json_response(Health("ready"))
