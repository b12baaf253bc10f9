"""/v1/models"""

from typing import Any

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from substrate.api.http.context import models_for
from substrate.api.http.replies import json_response
from substrate.core.requests import Kind
from substrate.registry.card import Card


class Model(Struct, tag_field="object", tag="model"):
    """Only a robot's policy has cameras and sizes."""

    id: str
    created: int
    owned_by: str
    kind: Kind
    max_model_len: int | None
    defaults: dict[str, Any]
    cameras: list[str] | UnsetType = UNSET
    state_size: int | UnsetType = UNSET
    action_size: int | UnsetType = UNSET
    chunk_size: int | UnsetType = UNSET


class Models(Struct, tag_field="object", tag="list"):
    data: list[Model]


async def list_models(http: web.Request) -> web.Response:
    return json_response(Models(list(map(_model, models_for(http).served.values()))))


async def get_model(http: web.Request) -> web.Response:
    return json_response(_model(models_for(http).find(http.match_info["name"])))


def _model(card: Card) -> Model:
    """A later release on another node of the Grid may say more of a policy than this one knows."""
    policy = {name: value for name, value in (card.interface or {}).items() if name in Model.__struct_fields__}
    defaults = dict(card.defaults or {})
    return Model(card.name, int(card.since), "substrate", card.kind, card.context or None, defaults, **policy)
