"""/v1/models"""

from aiohttp import web

from substrate.api.http.context import models_for
from substrate.api.http.replies import json_response
from substrate.registry.card import Card


async def list_models(http: web.Request) -> web.Response:
    return json_response({"object": "list", "data": list(map(_card, models_for(http).served.values()))})


async def get_model(http: web.Request) -> web.Response:
    return json_response(_card(models_for(http).find(http.match_info["name"])))


def _card(card: Card) -> object:
    return {
        "id": card.name,
        "object": "model",
        "created": int(card.since),
        "owned_by": "substrate",
        "kind": card.kind,
        "max_model_len": card.context or None,
        "defaults": card.defaults or {},
    } | dict(card.interface or {})
