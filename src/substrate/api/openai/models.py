"""/v1/models"""

from datetime import UTC, datetime
from typing import Any, Literal

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from substrate.api.http.context import models_for
from substrate.api.http.replies import is_anthropic, json_response
from substrate.core.requests import Kind
from substrate.registry.card import Card


class Model(Struct, tag_field="object", tag="model"):
    """Only a robot's policy has cameras and sizes, and only Anthropic's clients get `type` and what follows it."""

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
    environment_state_size: int | UnsetType = UNSET
    policy_type: str | UnsetType = UNSET
    camera_shapes: dict[str, list[int]] | UnsetType = UNSET
    needs_task: bool | UnsetType = UNSET
    n_action_steps: int | UnsetType = UNSET
    real_time_chunking: bool | UnsetType = UNSET
    execution_horizon: int | UnsetType = UNSET
    max_delay: int | UnsetType = UNSET
    temporal_ensemble_coeff: float | UnsetType | None = UNSET
    type: Literal["model"] | UnsetType = UNSET
    display_name: str | UnsetType = UNSET
    created_at: datetime | UnsetType = UNSET
    lifecycle: Literal["active"] | UnsetType = UNSET
    max_input_tokens: int | UnsetType | None = UNSET


class Models(Struct, tag_field="object", tag="list"):
    data: list[Model]
    has_more: bool | UnsetType = UNSET


async def list_models(http: web.Request) -> web.Response:
    models = [_model(http, card) for card in models_for(http).served.values()]
    return json_response(Models(models, False if is_anthropic(http) else UNSET))


async def get_model(http: web.Request) -> web.Response:
    return json_response(_model(http, models_for(http).find(http.match_info["name"])))


def _model(http: web.Request, card: Card) -> Model:
    """A later release on another node of the Grid may say more of a policy than this one knows."""
    policy = {name: value for name, value in (card.interface or {}).items() if name in Model.__struct_fields__}
    defaults = dict(card.defaults or {})
    model = Model(card.name, int(card.since), "substrate", card.kind, card.context or None, defaults, **policy)
    if is_anthropic(http):
        model.type, model.display_name, model.lifecycle = "model", card.name, "active"
        model.created_at, model.max_input_tokens = datetime.fromtimestamp(model.created, UTC), model.max_model_len
    return model
