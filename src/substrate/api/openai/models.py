"""/v1/models"""

from aiohttp import web

from substrate.api.exchange import GATE, json_response
from substrate.node.node import Resident
from substrate.tasks.act.model import Policy


async def list_models(request: web.Request) -> web.Response:
    return json_response(
        {"object": "list", "data": [_card(each) for each in request.app[GATE].node.residents.values()]}
    )


async def get_model(request: web.Request) -> web.Response:
    return json_response(_card(request.app[GATE].node.find(request.match_info["name"])))


def _card(resident: Resident) -> object:
    return {
        "id": resident.name,
        "object": "model",
        "created": int(resident.since),
        "owned_by": "substrate",
        "kind": resident.model.kind,
        "max_model_len": resident.model.context or None,
    } | (resident.model.interface if isinstance(resident.model, Policy) else {})
